"""A simulation's exact statistics lie in the cache, and can be made again without it."""

import json
import shutil

import pytest

import fedsim
from fedsim.errors import InputError
from fedsim.tensors import from_bytes
from server.embedded import Embedded, read_statistics
from server.planning.change import Change, renewing
from server.planning.options import Options
from server.progress import Listener
from server.runs import launch, membership
from server.store import Journal, Workspace
from tests.helpers import outcome
from tests.server.runs.test_membership import substance, write
from tests.server.runs.test_resume import stop_at_commit

QUICK = {"train.epochs": 1}


@pytest.fixture
def pair(simulate, tmp_path):
    return simulate(write(tmp_path / "data", "ab"), QUICK, schedule="listed")["run"]


def files_of(workspace, run):
    return sorted(p.name.split("-")[0] for p in workspace.glob(f"runs/{run}/*.safetensors"))


def test_no_file_of_a_workspace_holds_a_scatter_matrix_or_a_reply(classifier):
    sent = read_statistics(Workspace(classifier.workspace), classifier.report["run"])
    assert [name.split("-")[0] for name in sent] == ["alignment"] * 2 + ["stage"] * 2
    scatters = [t for each in sent.values() for k, t in from_bytes(each).items() if "scatter" in k]
    assert len(scatters) >= 4
    secrets = [*sent.values(), *(t.flatten()[:8].numpy().tobytes() for t in scatters)]
    assert all(any(secret in each for each in sent.values()) for secret in secrets)
    for content in (p.read_bytes() for p in classifier.workspace.rglob("*") if p.is_file()):
        assert not any(secret in content for secret in secrets)
    assert files_of(classifier.workspace, "*") == ["model"]


def test_they_outlast_clearing_but_not_erasing_or_deleting(pair, command, tmp_path, workspace):
    assert command("cache", "--clear").code == 0
    assert [*read_statistics(Workspace(workspace), pair)] == ["stage-1", "stage-2"]
    child = json.loads(command("withdraw", "b", "--json").out)["run"]
    assert list(tmp_path.glob(f"cache/runs/{child}/statistics/*"))
    assert command("runs", "delete", child, "--yes").code == 0
    assert not (tmp_path / "cache/runs" / child).exists()
    assert command("cache", "--erase-patient-data").code == 0
    with pytest.raises(InputError, match="Give --cache"):
        read_statistics(Workspace(workspace), pair)
    assert [command(*words).code for words in (["report"], ["export", "--to", "model"])] == [0, 0]
    assert fedsim.load_model("model", device="cpu").predict("data/a/images/000.png")


def test_join_and_withdraw_make_them_again_with_the_same_result(pair, command, tmp_path, workspace):
    changes = ("join", write(tmp_path / "new", "c") / "c"), ("withdraw", "b")
    expected = [json.loads(command(*words, pair, "--json").out) for words in changes]
    shutil.move("cache", "elsewhere")
    for words, report, trained in zip(changes, expected, ("abc", "a"), strict=True):
        result = command(*words, pair, "--json")
        assert "train again from the images" in result.err
        again = json.loads(result.out)
        assert substance(again, workspace) == substance(report, workspace)
        assert again["change"]["trained"] == list(trained)
    (tmp_path / "data/a/images/000.png").unlink()
    refused = command("withdraw", "b", pair)
    assert (refused.code, "give --cache the folder" in refused.err) == (2, True)
    assert len(Workspace(workspace).run_ids()) == 5


def test_a_resume_without_them_loses_nothing_that_the_right_cache_can_save(
    simulate, federation, command, workspace, unbroken
):
    with pytest.MonkeyPatch.context() as patch:
        stop_at_commit(patch, 8)
        with pytest.raises(KeyboardInterrupt):
            simulate(federation)
    shutil.move("cache", "elsewhere")
    manifests = [json.loads(p.read_text()) for p in workspace.parent.rglob("manifest.json")]
    cases = (case for manifest in manifests for case in manifest["cases"])
    old = next(c for c in cases if (c["acquired"], c["split"]) == ("2015-01-01", "train"))
    (federation / "north" / old["file"]).unlink()
    refused = command("run", "--resume")
    assert (refused.code, "give --cache the folder" in refused.err) == (2, True)
    result = command("run", "--resume", "--cache", "elsewhere", "--device", "cpu", "--json")
    assert "train again" not in result.err
    assert outcome(json.loads(result.out), workspace) == unbroken.outcome


def test_a_run_with_them_in_its_workspace_has_children_without(simulate, command, workspace):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("server.embedded.runtime.vault", lambda *_: None)
        old = simulate(write(workspace.parent / "data", "ab"), QUICK, schedule="listed")["run"]
    child = json.loads(command("withdraw", "b", "--json").out)
    assert child["change"]["trained"] == []
    assert files_of(workspace, old) == ["model", "stage", "stage"]
    assert files_of(workspace, child["run"]) == ["model"]


def test_a_deployed_child_of_a_simulation_has_them_in_its_workspace(pair, workspace):
    class Remote:
        def __init__(self, options):
            self.only = lambda _names: self
            self.roster = Embedded.open(options).roster

        def run(self, store, run_id, *_):
            assert Journal(store, run_id).statistics() == {"stage-1": True}

    launcher = launch.Launcher(Workspace(workspace), "auto", Listener(), Remote)
    places = Options(superlink="127.0.0.1:1")
    child = membership.withdraw(pair, "b", places, launcher, retrain=True)
    assert files_of(workspace, child) == ["stage"]


def test_a_trace_ends_when_every_stage_that_bore_it_is_made_again():
    change = Change(action="withdraw", site="b", trained=[], traces={"b": ["c", "d"]})
    assert renewing(change, ["a", "c"], {"d"}).traces == change.traces
    assert renewing(change, ["c", "d"], {"a"}).traces == {}
