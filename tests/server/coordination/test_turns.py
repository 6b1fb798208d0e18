"""A stored list of turns in which a site comes back."""

import itertools
import json
import re
from base64 import b64decode
from statistics import fmean
from types import SimpleNamespace

import pytest
import torch

import fedsim
from fedsim.tensors import snapshot
from server.planning.lineage import heirs_of, withdrawing
from server.store.journal import Journal
from server.store.tables import Turn
from server.store.workspace import Workspace
from server.transport import messenger
from server.transport.local_grid import LocalGrid
from sites.client.site import Site
from tests.helpers import artefact, for_method, outcome, write_federation
from tests.server.runs.test_resume import stop_at_commit

TURNS = ["north", "east", "north", "central"]


def store_turns(start, workspace, turns):
    """Let `start` run until the sites are on record, and put these turns in place of theirs."""
    with pytest.MonkeyPatch.context() as patch:
        stop_at_commit(patch, 1, after=True)
        with pytest.raises(KeyboardInterrupt):
            start()
    store = Workspace(workspace)
    run = store.find(None)
    with store.writing() as session:
        session.query(Turn).filter_by(run_id=run).delete()
        session.add_all(Turn(run_id=run, stage=n, site=site) for n, site in enumerate(turns, 1))


@pytest.fixture
def run_turns(simulate, federation, workspace):
    def run(turns=TURNS, **settings):
        store_turns(lambda: simulate(federation, settings), workspace, turns)
        return fedsim.simulate(resume=True, device="cpu")

    return run


@pytest.fixture
def received(monkeypatch):
    """By stage, the tensors that its first round began with."""
    first, train = {}, Site.train

    def spy(site, request, tensors):
        first.setdefault(request.stage, snapshot(tensors))
        return train(site, request, tensors)

    monkeypatch.setattr(Site, "train", spy)
    return first


@pytest.fixture(scope="module", params=["routed", "finetune"])
def returned(request, tmp_path_factory, tiny):
    """A finished run of north, east, north."""
    folder = tmp_path_factory.mktemp("returned")
    data, workspace = write_federation(folder / "trio"), folder / "workspace"
    (data / "central").rename(folder / "central")
    settings = for_method(tiny, request.param) | {"method": request.param, "train.epochs": 2}
    places = {"device": "cpu", "cache": folder / "cache"}

    def start(workspace):
        return fedsim.simulate(data, settings=settings, workspace=workspace, **places)

    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("FEDSIM_DATABASE_URL", raising=False)
        store_turns(lambda: start(workspace), workspace, TURNS[:3])
        report = fedsim.simulate(resume=True, workspace=workspace, **places)
    return SimpleNamespace(report=report, workspace=workspace, data=data, start=start)


def test_a_run_with_a_return_resumes_from_any_step_to_the_same_result(returned, workspace):
    store_turns(lambda: returned.start(workspace), workspace, TURNS[:3])
    for commits in (8, 1, 1, 1):  # Up to the second turn of north, then each of its steps.
        with pytest.MonkeyPatch.context() as patch:
            stop_at_commit(patch, commits, after=True)
            with pytest.raises(KeyboardInterrupt):
                fedsim.simulate(resume=True, device="cpu")
    resumed = fedsim.simulate(resume=True, device="cpu")
    assert outcome(resumed, workspace) == outcome(returned.report, returned.workspace)


def test_the_model_has_each_site_once_as_its_latest_turn_left_it(returned, command):
    report, run = returned.report, returned.report["run"]
    assert (report["order"], report["turns"]) == (["north", "east"], TURNS[:3])
    assert [stage["site"] for stage in report["stages"]] == TURNS[:3]
    assert [stage["new_classes"] for stage in report["stages"]] == [["green", "red"], ["blue"], []]
    model, first, east, again = (
        artefact(returned.workspace, run, name)
        for name in ("model", "stage-1", "stage-2", "stage-3")
    )
    assert not torch.equal(first["adapter.B"], again["adapter.B"])
    routed = report["method"] == "routed"
    adapters = {"site.0.": again, "site.1.": east} if routed else {"": again}
    assert {name for name in model if "adapter.B" in name} == {f"{p}adapter.B" for p in adapters}
    for prefix, stage in adapters.items():
        assert torch.equal(model[f"{prefix}adapter.B"], stage["adapter.B"])
    each = report["stages"][0]["training"]["trainable_parameters"]
    assert report["summary"]["trainable_parameters"] == len(adapters) * each

    assert command("export", "--to", "model", "--workspace", returned.workspace).code == 0
    exported = fedsim.load_model("model", device="cpu")
    assert exported.classes == ["green", "red", "blue"]
    assert len(exported.predict(returned.data / "north/images")) == 22
    for words in (["report"], ["runs"]):
        assert command(*words, "--workspace", returned.workspace).code == 0


@pytest.mark.slow
@pytest.mark.parametrize("method", ["routed", "ranpac", "simplecil"])
def test_no_case_counts_twice_in_a_sum(run_turns, simulate, federation, workspace, method):
    """Sums of frozen features do not depend on training, so a return must leave them alone."""
    settings = {"method": method} | ({"head.adapted": False} if method == "routed" else {})
    once = artefact(workspace, simulate(federation, settings)["run"])
    twice = artefact(workspace, run_turns(**settings)["run"])
    summed = [name for name in once if not name.startswith(("site.", "grid.", "familiar."))]
    assert once.keys() == twice.keys()
    assert {"head.0.weight", "weights", "prototypes"} & {*summed}
    for name in summed:
        torch.testing.assert_close(twice[name], once[name], rtol=1e-4, atol=1e-5, msg=name)


def test_scores_are_followed_from_a_sites_first_turn(run_turns):
    report = run_turns(method="finetune", **{"train.learning_rate": 0.05})
    north, east, central = (
        [stage["sites"][name]["accuracy"] for stage in report["stages"]] for name in report["order"]
    )
    cases = [report["sites"][name]["splits"]["test"] for name in report["order"]]
    assert len({*north, *east}) > 1
    expected = {
        "forgetting": fmean([max(north[:3]) - north[3], max(east[1:3]) - east[3]], cases[:2]),
        "backward_transfer": fmean([north[3] - north[0], east[3] - east[1]], cases[:2]),
        "before_joining": fmean([east[0], central[2]], cases[1:]),
    }
    assert {key: report["summary"][key] for key in expected} == pytest.approx(expected)
    histories = [site["history"] for site in report["details"]["sites"].values()]
    assert [(each["turn"], each["state"]) for each in histories] == [
        (1, "compared"),
        (2, "compared"),
        (4, "latest"),
    ]


@pytest.mark.slow
@pytest.mark.parametrize(("method", "part"), [("finetune", ""), ("dcrm-vit", "model.")])
def test_a_carried_model_goes_on_from_the_turn_before(run_turns, workspace, received, method, part):
    run = run_turns(method=method, **{"train.epochs": 1})["run"]
    left = artefact(workspace, run, "stage-3")
    readout = [name for name in received[4] if name.startswith("readout.")]
    assert readout
    assert all(torch.equal(received[4][name], left[part + name]) for name in readout)


def test_the_reports_prototypes_are_those_of_the_model(run_turns, workspace):
    report = run_turns()
    model, shown = artefact(workspace, report["run"]), report["prototypes"]
    assert [site for site, _ in shown["labels"]] == 2 * ["north"] + 2 * ["east"] + 3 * ["central"]
    unit = torch.nn.functional.normalize(
        torch.cat([model[f"site.{n}.prototypes"] for n in range(3)])
    )
    torch.testing.assert_close(torch.tensor(shown["similarity"]), unit @ unit.T, atol=1e-4, rtol=0)


def test_both_reports_show_every_turn_and_when_each_site_joined(run_turns, command, tmp_path):
    run_turns(method="simplecil")
    printed = command("report").out
    rows = re.findall(r"^(\d) ([a-z]+) +\d+ +(.*)", printed, re.MULTILINE)
    brackets = [(int(turn), name, scores.count("(")) for turn, name, scores in rows]
    assert brackets == [(1, "north", 0), (2, "east", 1), (4, "central", 3)]
    assert command("report", "--html", "--to", "out.html").code == 0
    page = (tmp_path / "out.html").read_text(encoding="utf-8")
    curves = b64decode(re.search('base64,([^"]+)', page)[1]).decode()
    assert "north (turn 3)" in curves
    assert all("More than one turn: north." in text for text in (printed, page))


@pytest.mark.slow
def test_withdrawing_keeps_the_turns_before_the_sites_first_and_redoes_the_rest(
    run_turns, command, federation, workspace
):
    parent = run_turns()["run"]
    without = json.loads(command("withdraw", "east", "--json").out)
    assert without["change"]["trained"] == ["north", "central"]
    first, copied = (Workspace(workspace).load(run).rounds[0] for run in (parent, without["run"]))
    assert copied.seconds == first.seconds
    (federation / "east").rename("east")
    never = run_turns(["north", "north", "central"])
    assert outcome(without, workspace)[1] == outcome(never, workspace)[1]
    assert json.loads(command("join", "east", "--json").out)["turns"] == [*never["turns"], "east"]


def test_a_trace_lasts_in_a_first_turn_though_the_second_is_done_again():
    heirs = heirs_of("c", list("aca"), {"b": ["a", "c"]})
    assert withdrawing("c", heirs, {"b": ["a", "c"]}, retrain=True, kept="a").traces == {"b": ["a"]}


def test_a_site_that_stays_away_from_its_second_turn_keeps_its_first(
    run_turns, federation, workspace, unbroken, monkeypatch
):
    absence = '[settings.absence]\ndeadline = 0.05\npolicy = "skip"\n'
    (federation / "federation.toml").write_text(absence)
    commits, commit, listed = itertools.count(1), Journal.commit, LocalGrid.get_nodes

    def leave_in_mid_turn(*arguments):
        commit(*arguments)
        if next(commits) == 1 + 2 * (3 + 2) + 1:
            monkeypatch.setattr(
                LocalGrid, "get_nodes", lambda grid: [n for n in listed(grid) if n.name != "north"]
            )

    monkeypatch.setattr(messenger, "_POLL_SECONDS", 0.001)
    monkeypatch.setattr(Journal, "commit", leave_in_mid_turn)
    report = run_turns()
    assert report["gaps"] == [{"site": "north", "stage": 3, "taught": True}]
    assert [stage["site"] for stage in report["stages"]] == ["north", "east", "central"]
    ours, theirs = (
        artefact(folder, made["run"], "stage-3")
        for folder, made in ((workspace, report), (unbroken.workspace, unbroken.report))
    )
    assert torch.equal(ours["adapter.B"], theirs["adapter.B"])
