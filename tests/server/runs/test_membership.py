import io
import json
import shutil

import pytest
import torch
from sqlalchemy import update

import fedsim
from server.embedded import read_statistics
from server.planning.change import heirs_of, joining, withdrawing
from server.store.tables import Turn
from server.store.workspace import Workspace
from sites.client.site import Site
from tests.helpers import artefact, outcome, write_site
from tests.server.reporting.test_export import manifest_of

SITES = {
    "a": {"red": 10, "green": 10},
    "b": {"green": 10, "blue": 10},
    "c": {"red": 10, "grey": 10},
}


def write(folder, names):
    for name in names:
        write_site(folder / name, SITES[name], border=100 * list(SITES).index(name))
    return folder


def substance(report, workspace):
    """A run's model and report, without where it came from."""
    told, model = outcome(report, workspace)
    return {key: told[key] for key in told.keys() - {"parent", "change", "lineage"}}, model


@pytest.fixture(scope="module")
def listed(export_run, tiny_clip):
    """Runs with all three sites, and without b."""
    settings = {"train.epochs": 2, "zero_shot.model": str(tiny_clip)}
    return {
        names: export_run(lambda folder, n=names: write(folder, n), settings, schedule="listed")
        for names in ("abc", "ac")
    }


@pytest.fixture
def adopt(listed, tmp_path, workspace):
    """Copy one of those runs, with its data and cache, and give the flags that find them."""

    def copy(names):
        for part in ("workspace", "data", "cache"):
            shutil.copytree(getattr(listed[names], part), tmp_path / part)
        return "--data", "data", "--cache", "cache"

    return copy


@pytest.fixture
def change(command):
    def run(*arguments):
        result = command(*arguments, "--json")
        assert result.code == 0, result.err
        return json.loads(result.out)

    return run


@pytest.fixture
def trainers(monkeypatch):
    trained, train = [], Site.train

    def spy(site, *message):
        trained.append(site._spec.name)
        return train(site, *message)

    monkeypatch.setattr(Site, "train", spy)
    return trained


def test_withdrawing_the_last_site_and_joining_it_again_gives_the_listed_run(
    listed, adopt, change, trainers, tmp_path, workspace
):
    whole, places = listed["abc"], adopt("abc")
    shutil.move(tmp_path / "data/c", tmp_path / "c")
    # The members have since destroyed their training images, and their features.
    for site in "ab":
        for case in manifest_of(whole, site).select("train"):
            (tmp_path / "data" / site / case.file).unlink()
    shutil.rmtree(tmp_path / "cache/features")
    pair = change("withdraw", "c", *places)
    assert (pair["classes"], pair["change"]["traces"]) == (["green", "red", "blue"], {})
    Workspace(workspace).delete(whole.report["run"])

    joined = change("join", tmp_path / "c")
    assert set(trainers) == {"c"}
    assert (joined["parent"], joined["classes"][-1]) == (pair["run"], "grey")
    assert substance(joined, workspace) == substance(whole.report, whole.workspace)


def test_a_newcomer_comes_last_whatever_its_date(simulate, change, federation, workspace):
    shutil.move(federation / "north", "north")
    simulate(federation, method="simplecil")
    shutil.move("north", federation)
    joined = change("join", "north")
    (federation / "federation.toml").write_text('order = ["east", "central", "north"]')
    from_the_start = simulate(federation, method="simplecil", schedule="listed")
    assert substance(joined, workspace) == substance(from_the_start, workspace)


def test_a_withdrawn_sites_tensors_go_and_retraining_leaves_no_trace(
    listed, adopt, command, change, trainers, tmp_path, workspace
):
    whole, never, places = listed["abc"], listed["ac"], adopt("abc")
    shutil.rmtree(tmp_path / "data/b")
    result = command("withdraw", "b", "--no-retrain", *places)
    assert "what was learnt at c inherited from it" in result.out
    assert f"runs delete {whole.report['run']}" in result.err
    assert (result.code, trainers) == (0, [])
    run = Workspace(workspace).find(None)
    ours, clean = artefact(workspace, run), artefact(never.workspace, never.report["run"])
    assert ours.keys() == clean.keys()
    for name in ours:
        if name.startswith(("router.", "site.0.", "zero_shot.", "head.0.centre")):
            assert torch.equal(ours[name], clean[name]), name
    before = artefact(whole.workspace, whole.report["run"])
    assert torch.equal(ours["site.1.adapter.B"], before["site.2.adapter.B"])
    assert not torch.equal(ours["site.1.adapter.B"], clean["site.1.adapter.B"])
    theirs = read_statistics(Workspace(whole.workspace), whole.report["run"])["stage-2"]
    left = [path.read_bytes() for path in tmp_path.glob(f"cache/runs/{run}/statistics/*")]
    assert (len(left), theirs in left) == (4, False)

    assert "has withdrawn already" in command("withdraw", "b", "--no-retrain").err
    for parent in (run, whole.report["run"]):
        retrained = change("withdraw", "b", parent, *places)
        assert substance(retrained, workspace) == substance(never.report, never.workspace)
        assert retrained["change"]["traces"] == {}
    assert set(trainers) == {"c"}


def test_a_site_can_withdraw_though_the_scoring_names_what_only_it_has(
    simulate, command, change, tmp_path
):
    write_site(write(tmp_path / "data", "a") / "b", SITES["b"], sex="f")
    scoring = {"positive": ["blue", "red"], "subgroups": ["sex"]}
    parent = simulate("data", scoring, method="simplecil", schedule="listed")["run"]
    assert "the setting subgroups loses sex" in command("withdraw", "b").err
    for site, left in (("b", [["red"], []]), ("a", [["blue"], ["sex"]])):
        settings = change("withdraw", site, parent)["settings"]
        assert [settings[name] for name in scoring] == left


def test_an_interrupted_join_is_resumed_like_any_run(
    listed, adopt, command, change, monkeypatch, workspace
):
    change("withdraw", "c", *adopt("abc"))
    train = Site.train

    def stop(site, request, tensors):
        if request.round == 2:
            raise KeyboardInterrupt
        return train(site, request, tensors)

    with monkeypatch.context() as patch:
        patch.setattr(Site, "train", stop)
        assert "To resume" in command("join", "c").err
    whole = listed["abc"]
    assert substance(change("run", "--resume"), workspace) == substance(
        whole.report, whole.workspace
    )


def test_mistakes_leave_no_run_behind(adopt, command, tmp_path, workspace):
    places = adopt("ac")
    write(tmp_path / "data", "b")
    (tmp_path / "data/b/images/003.png").write_text("no picture")
    write(tmp_path / "other", "b")
    for words, message in (
        (["join", "a"], "has a site called 'a' already"),
        (["join", "data/a"], "has a site called 'a' already"),
        (["join", "nobody"], "Choose from: b."),
        (["join", "b"], "003.png"),
        (["join", "other/b"], "cannot be the site 'b'"),
        (["withdraw", "b"], "has no site 'b'"),
    ):
        result = command(*words, *places)
        assert (result.code, result.err.count(message)) == (2, 1), result.err
        assert len(Workspace(workspace).run_ids()) == len(list(workspace.glob("runs/*"))) == 1


def test_a_model_that_sites_share_is_not_taken_apart(adopt, command, workspace, listed):
    adopt("ac")
    store, report = Workspace(workspace), listed["ac"].report
    store.update(report["run"], settings={"method": "dcrm-vit", "schedule": "listed"})
    assert "cannot be taken out" in command("withdraw", "a", "--no-retrain").err
    with store.writing() as session:
        session.execute(update(Turn).values(stage=1, joint=True))
    for verb in ("join", "withdraw"):
        result = command(verb, "a")
        assert (result.code, "schedule joint" in result.err) == (2, True)


def test_traces_pass_to_newcomers_and_end_only_when_every_heir_has_retrained():
    def leave(site, order, traces, retrain):
        return withdrawing(site, heirs_of(site, list(order), traces), traces, retrain=retrain)

    traces = joining("e", leave("b", "abcd", {}, False).traces).traces
    assert traces == {"b": ["c", "d", "e"]}
    assert leave("d", "acde", traces, True).traces == {"b": ["c", "e"]}
    assert leave("c", "acde", traces, False).traces == {"b": ["d", "e"], "c": ["d", "e"]}
    assert leave("c", "acde", traces, True).traces == {}
    assert leave("b", "acde", traces, True).trained == ["c", "d", "e"]


def test_a_run_is_deleted_only_after_a_yes(listed, adopt, command, monkeypatch, tmp_path):
    adopt("ac")
    store, run = Workspace(tmp_path / "workspace"), listed["ac"].report["run"]
    store.update(run, options={"cache": str(tmp_path / "cache")})
    secret = listed["ac"].report["sites"]["c"]["fingerprint"].encode()
    assert secret in (store.folder / "fedsim.db").read_bytes()
    for answer in ("", "n\n"):
        monkeypatch.setattr("sys.stdin", io.StringIO(answer))
        assert command("runs", "delete", run).code == 2
    with store.claim(run):
        assert "going on in another process" in command("runs", "delete", run, "--yes").err
    assert "no run in" in command("runs", "--workspace", "other", "delete", run, "--yes").err
    assert store.run_ids() == [run]
    monkeypatch.setattr("sys.stdin", io.StringIO("y\n"))
    assert command("runs", "delete", run).code == 0
    assert (store.run_ids(), list(tmp_path.glob(f"*/runs/{run}"))) == ([], [])
    assert secret not in (store.folder / "fedsim.db").read_bytes()


def test_a_site_joins_a_run_that_an_earlier_version_made(adopt, command, tmp_path, monkeypatch):
    places = adopt("ac")
    monkeypatch.setattr(fedsim, "__version__", "99.0")
    assert command("join", write(tmp_path / "new", "b") / "b", *places).code == 0
    assert json.loads(command("report", "--json").out)["order"] == ["a", "c", "b"]
