import itertools
import json
import shutil
import signal
import sys

import numpy as np
import pytest

import fedsim
from fedsim.errors import InputError, RunError
from server.embedded import Embedded
from server.reporting.reports import build_report
from server.store.journal import Journal
from server.store.workspace import Workspace
from sites.imaging import opening
from tests.helpers import outcome, set_flags, start_python

COMMITS = 1 + 3 * (3 + 2)


def stop_at_commit(monkeypatch, number, *, after=False):
    commit, count = Journal.commit, itertools.count(1)

    def interrupted(*arguments):
        hit = next(count) == number
        if after or not hit:
            commit(*arguments)
        if hit:
            raise KeyboardInterrupt

    monkeypatch.setattr(Journal, "commit", interrupted)


@pytest.fixture
def stopped(simulate, federation, monkeypatch):
    """A run that was stopped in its second stage, after the first round."""
    stop_at_commit(monkeypatch, 8)
    with pytest.raises(KeyboardInterrupt):
        simulate(federation)


@pytest.mark.slow
def test_stopping_before_and_after_every_commit_changes_nothing(
    simulate, federation, workspace, unbroken
):
    for step, after in itertools.product(range(COMMITS), (False, True)):
        with pytest.MonkeyPatch.context() as patch:
            stop_at_commit(patch, 1, after=after)
            with pytest.raises(KeyboardInterrupt):
                simulate(federation, resume=bool(step or after))
        assert build_report(Workspace(workspace))["status"] == "interrupted"
    assert outcome(simulate(federation, resume=True), workspace) == unbroken.outcome


def test_a_stop_between_writing_a_file_and_recording_it(stopped, workspace, unbroken):
    write = Journal._write

    def write_and_stop(journal, name, _content):
        write(journal, name, b"never committed")
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Journal, "_write", write_and_stop)
        with pytest.raises(KeyboardInterrupt):
            fedsim.simulate(resume=True)
    assert outcome(fedsim.simulate(resume=True, device="cpu"), workspace) == unbroken.outcome
    assert len(list(workspace.rglob("*.safetensors"))) == 1
    assert len(list(workspace.parent.glob("cache/runs/*/statistics/*"))) == 3


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize(("name", "code"), [("SIGKILL", -9), ("SIGINT", 130)])
def test_a_signalled_process_resumes_to_the_same_result(
    federation, tiny, workspace, unbroken, name, code
):
    flags = ["--data", federation, "--device", "cpu", *set_flags(tiny)]
    with start_python("-m", "server.run", *flags) as process:
        assert any("east: round 2" in line for line in process.stderr)
        process.send_signal(getattr(signal, name))
        rest = process.stderr.read()
    assert process.returncode == code
    assert "Traceback" not in rest
    assert ("--resume" in rest) == (name == "SIGINT")
    assert build_report(Workspace(workspace))["status"] == "interrupted"
    assert outcome(fedsim.simulate(resume=True, device="cpu"), workspace) == unbroken.outcome


@pytest.mark.slow
def test_two_runs_share_a_new_workspace_and_cache(federation, tiny, workspace, unbroken):
    flags = [
        "-m",
        "server.run",
        "--data",
        federation,
        "--device",
        "cpu",
        "--json",
        *set_flags(tiny),
    ]
    processes = [start_python(*flags) for _ in range(2)]
    reports = [json.loads(process.communicate()[0]) for process in processes]
    assert len(Workspace(workspace).run_ids()) == 2
    assert all(outcome(report, workspace) == unbroken.outcome for report in reports)


def test_a_stage_starts_again_if_the_sites_state_is_lost(stopped, tmp_path, workspace, unbroken):
    shutil.rmtree(tmp_path / "cache")
    assert outcome(fedsim.simulate(resume=True, device="cpu"), workspace) == unbroken.outcome


@pytest.mark.parametrize("deleted", [True, False])
def test_a_finished_stages_images_are_never_read_again(
    stopped, federation, tmp_path, workspace, unbroken, monkeypatch, deleted
):
    taught, decoded, read = set(), set(), opening.read_picture
    for manifest in (tmp_path / "cache").rglob("manifest.json"):
        for case in json.loads(manifest.read_text())["cases"]:
            if case["acquired"] == "2015-01-01" and case["split"] == "train":
                taught.add(federation / "north" / case["file"])
    for file in taught if deleted else ():
        file.unlink()
    shutil.rmtree(tmp_path / "cache/features")
    monkeypatch.setattr(opening, "read_picture", lambda *a: decoded.add(a[0]) or read(*a))
    assert outcome(fedsim.simulate(resume=True, device="cpu"), workspace) == unbroken.outcome
    assert taught
    assert decoded == {*federation.rglob("*.png")} - taught


def test_the_data_may_move(stopped, federation, workspace, unbroken):
    moved = federation.rename(federation.with_name("moved"))
    with pytest.raises(InputError, match="not a folder"):
        fedsim.simulate(resume=True)
    assert outcome(fedsim.simulate(moved, resume=True, device="cpu"), workspace) == unbroken.outcome


def test_changed_data_is_refused(stopped, federation, tmp_path, workspace):
    shutil.rmtree(tmp_path / "cache")
    shutil.copy(federation / "east/images/000.png", federation / "east/images/001.png")
    with pytest.raises(InputError, match="'east' no longer has the data"):
        fedsim.simulate(resume=True)
    assert len(build_report(Workspace(workspace))["stages"]) == 1


def test_a_corrected_label_is_not_ignored(stopped, federation):
    table = federation / "east/labels.csv"
    table.write_text(table.read_text().replace(",green,", ",blue,", 1))
    with pytest.raises(InputError, match="'east' no longer has the data") as refusal:
        fedsim.simulate(resume=True)
    assert "images/000.png" in refusal.value.__notes__[0]


@pytest.mark.parametrize(
    "change",
    [{"seed": 5}, {"settings": {"train.epochs": 9}}, {"preset": "paper"}, {"demo": "lesions"}],
)
def test_a_resumed_run_keeps_its_settings(stopped, change):
    with pytest.raises(InputError, match="keeps its own settings"):
        fedsim.simulate(resume=True, **change)


def test_one_process_at_a_time_drives_a_run(stopped, workspace):
    store = Workspace(workspace)
    run = store.find(None)
    with store.claim(run):
        store.update(run, status="running")
        assert build_report(store)["status"] == "running"
        with pytest.raises(InputError, match="another process"):
            fedsim.simulate(resume=run)


def test_a_damaged_artefact_is_named(stopped, tmp_path):
    next(tmp_path.glob("cache/runs/*/statistics/stage-1-*")).write_bytes(b"rot")
    with pytest.raises(RunError, match=r"stage-1-.*damaged"):
        fedsim.simulate(resume=True)


def test_a_run_stopped_before_its_sites_were_found(
    simulate, federation, workspace, unbroken, command
):
    def stop(_options):
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Embedded, "open", stop)
        with pytest.raises(KeyboardInterrupt):
            simulate(federation, seed=np.int64(0))
    assert "--resume" in command("report").out
    assert "interrupted" in command("runs").out
    assert outcome(fedsim.simulate(resume=True, device="cpu"), workspace) == unbroken.outcome
