import json

import pytest

from server.store.workspace import Workspace
from tests.helpers import set_flags, start_python, write_site


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--shedule", "listed"], "--schedule"),
        (["--schedule", "chronologic"], "'chronological'"),
        (["--method", "routd"], "Did you mean 'routed'"),
        (["--preset", "papre"], "Did you mean 'paper'"),
        (["--seed", "-1"], "seed is -1"),
        (["--device", "gpu"], "no device 'gpu'"),
        (["--demo", "lesions"], "not both"),
        (["--data", "nowhere"], "nowhere is not a folder"),
        (["--config", "nowhere.toml"], "Cannot read nowhere.toml"),
        (["--set", "train.epochs"], "KEY=VALUE"),
        (["--set", "train.epocs=2"], "Did you mean 'train.epochs'"),
        (["--set", "train.epochs=two"], "train.epochs is 'two'"),
        (["--set", "backbone.top_blocks=4"], "only 3 blocks"),
        (["--set", "router.block=4"], "only 3 blocks"),
        (["--set", "backbone.name=vit_smal"], "neither a folder nor a timm model"),
        (["--workspace", "trio/north/labels.csv"], "is a file"),
        (["--workspace", "trio/north/labels.csv/runs"], "Cannot write to the workspace"),
        (["--cache", "trio/north/labels.csv"], "Cannot make the cache folder"),
        (["--resume"], "There is no run"),
        (["stray"], "Unexpected argument 'stray'"),
    ],
)
def test_a_mistake_gets_one_message_and_exit_code_2(
    command, federation, tiny, workspace, flags, message
):
    result = command("run", "--data", federation, *set_flags(tiny), *flags)
    assert (result.code, result.out) == (2, "")
    assert result.err.count("Error:") == result.err.count(message) == 1
    assert "Traceback" not in result.err
    assert Workspace(workspace).run_ids() == []


def test_every_bad_file_at_every_site_is_named_at_once(command, federation, tiny):
    (federation / "east/images/003.png").unlink()
    (federation / "north/images/004.png").write_text("no picture")
    result = command("run", "--data", federation, *set_flags(tiny))
    assert result.code == 2
    assert "003.png" in result.err
    assert "004.png" in result.err


def test_flags_overrule_the_settings_file_which_overrules_the_federation(
    command, federation, tiny, tmp_path
):
    (federation / "federation.toml").write_text(
        "[settings]\nseed = 1\nadapter.max_rank = 5\nadapter.min_rank = 1\nfusion.schedule = 'step'"
    )
    (tmp_path / "own.toml").write_text("seed = 2\n[adapter]\nmax_rank = 6\nmin_rank = 2")
    flags = ["--config", "own.toml", "--seed", 3, "--set", "adapter.max_rank=7", "--json"]
    result = command("run", "--data", federation, *set_flags(tiny), *flags)
    settings = json.loads(result.out)["settings"]
    assert (settings["seed"], settings["fusion"]["schedule"]) == (3, "step")
    assert (settings["adapter"]["min_rank"], settings["adapter"]["max_rank"]) == (2, 7)


def test_report_and_runs_show_what_the_run_returned(command, unbroken):
    where = ["--workspace", unbroken.workspace]
    assert json.loads(command("report", "--json", *where).out) == unbroken.report
    assert (
        json.loads(command("runs", "--json", *where).out)[0]["summary"]
        == unbroken.report["summary"]
    )
    lines = [" ".join(line.split()) for line in command("report", *where).out.splitlines()]
    assert "Sites so far 22 100.0 100.0 100.0 100.0" in lines
    assert "Always the largest class 54.5 33.3" in lines
    assert lines[-1].endswith(f"dashboard --workspace {unbroken.workspace}")
    assert f"{unbroken.report['run']} finished routed 0 3/3 - - - 100.0" in " ".join(
        command("runs", *where).out.split()
    )
    assert command("report", "other", *where).code == 2


def test_names_are_printed_as_they_are_however_narrow_the_terminal(
    command, tmp_path, tiny, monkeypatch
):
    name = "[bold]Hôpital with a very long name indeed"
    write_site(tmp_path / "data" / name, {"red": 10, "[/x]:smile:": 2})
    monkeypatch.setenv("COLUMNS", "30")
    result = command("run", "--data", tmp_path / "data", *set_flags(tiny))
    assert f"1 {name} " in result.out
    assert "withheld [/x]:smile:" in result.out
    assert "…" not in result.out


@pytest.mark.parametrize("word", ["--help", "runs", "report"])
def test_reading_commands_import_nothing_heavy(unbroken, word):
    where = [] if word == "--help" else ["--workspace", unbroken.workspace]
    out, log = start_python("-X", "importtime", "-m", "fedsim", word, *where).communicate()
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "run" in out.lower()
    assert "typer" in imported
    assert not imported & {"torch", "flwr", "pydicom", "nibabel", "PIL", "pandas"}
    assert word != "--help" or not imported & {"server", "sites", "dashboard", "pydantic"}


def test_help_shows_a_default_plainly():
    out, _ = start_python("-m", "fedsim", "run", "--help").communicate()
    assert " [default: auto]" in out
