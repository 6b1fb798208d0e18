"""A list of turns in which a site comes back."""

import itertools
import json
import re
from statistics import fmean

import pytest
import torch

from fedsim.tensors import snapshot
from server.planning.change import heirs_of, withdrawing
from server.store.journal import Journal
from server.store.workspace import Workspace
from server.transport import messenger
from server.transport.local_grid import LocalGrid
from sites.client.site import Site
from tests.helpers import artefact, outcome
from tests.server.runs.clinic import add

TURNS = ["north", "east", "north", "central"]


@pytest.fixture
def run_turns(simulate, federation):
    """North has cases of 2015 and of 2020, east of 2019, and central of 2022."""
    add(federation / "north", {"red": 10, "green": 10}, "2020")
    return lambda **settings: simulate(federation, settings | {"schedule.period": "year"})


@pytest.fixture
def received(monkeypatch):
    """By stage, the tensors that its first round began with."""
    first, train = {}, Site.train

    def spy(site, request, tensors):
        first.setdefault(request.stage, snapshot(tensors))
        return train(site, request, tensors)

    monkeypatch.setattr(Site, "train", spy)
    return first


@pytest.mark.parametrize("method", ["routed", "finetune"])
def test_a_returning_site_goes_on_from_its_own_adapter_or_from_the_carried_one(
    run_turns, workspace, received, method
):
    report = run_turns(method=method)
    assert (report["order"], report["turns"]) == (["north", "east", "central"], TURNS)
    first, east, again = (artefact(workspace, report["run"], f"stage-{n}") for n in (1, 2, 3))
    assert torch.equal(
        received[3]["adapter.B"], (first if method == "routed" else east)["adapter.B"]
    )
    each = report["stages"][0]["training"]["trainable_parameters"]
    assert report["summary"]["trainable_parameters"] == (3 if method == "routed" else 1) * each
    if method == "routed":
        old, new = (report["stages"][n]["cases"] for n in (0, 2))
        mean = (old * first["adapter.B"] + new * again["adapter.B"]) / (old + new)
        torch.testing.assert_close(artefact(workspace, report["run"])["site.0.adapter.B"], mean)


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


def test_the_report_shows_every_turn_and_when_each_site_joined(run_turns, command):
    run_turns(method="simplecil")
    printed = command("report").out
    rows = re.findall(r"^(\d) ([a-z]+) +\d+ +(.*)", printed, re.MULTILINE)
    brackets = [(int(turn), name, scores.count("(")) for turn, name, scores in rows]
    assert brackets == [(1, "north", 0), (2, "east", 1), (4, "central", 3)]
    assert re.search(r"3 north \(2020, \d+\)", " ".join(printed.split()))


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
    never = run_turns()
    assert outcome(without, workspace)[1] == outcome(never, workspace)[1]
    assert json.loads(command("join", "east", "--json").out)["turns"] == [*never["turns"], "east"]


def test_a_trace_lasts_in_a_first_turn_though_the_second_is_done_again():
    heirs = heirs_of("c", list("aca"), {"b": ["a", "c"]})
    assert withdrawing("c", heirs, {"b": ["a", "c"]}, retrain=True, kept="a").traces == {"b": ["a"]}


def test_a_site_that_stays_away_from_its_second_turn_keeps_its_first(
    run_turns, federation, workspace, monkeypatch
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
    model, first = (artefact(workspace, report["run"], name) for name in ("model", "stage-1"))
    assert torch.equal(model["site.0.adapter.B"], first["adapter.B"])
