"""Retries and the deadline, on a grid whose nodes come and go as each test says."""

import itertools
import json
import shutil
from types import SimpleNamespace

import pytest
from flwr.app import Error, Message
from flwr.common.constant import ErrorCode

import fedsim
from fedsim import protocol
from fedsim.errors import RunError
from server.errors import AbsentError
from server.transport import messenger
from server.transport.local_grid import LocalGrid
from tests.helpers import outcome


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch):
    monkeypatch.setattr(messenger, "_POLL_SECONDS", 0.001)


def impatient(federation, policy="stop"):
    """A simulation takes these only from the federation's file, which serves deployments too."""
    settings = f'[settings.absence]\ndeadline = 0.05\npolicy = "{policy}"\n'
    (federation / "federation.toml").write_text(settings)
    return federation


def change_nodes(monkeypatch, change):
    listed = LocalGrid.get_nodes
    monkeypatch.setattr(LocalGrid, "get_nodes", lambda grid: change(list(listed(grid))))


def change_replies(monkeypatch, change):
    """`change` gets each request and its reply, after the site has done the work."""
    make = LocalGrid.__init__

    def init(grid, client, nodes):
        make(grid, lambda request, context: change(request, client(request, context)), nodes)

    monkeypatch.setattr(LocalGrid, "__init__", init)


@pytest.mark.parametrize("code", [ErrorCode.NODE_UNAVAILABLE, ErrorCode.CLIENT_APP_CRASHED])
def test_losing_each_round_once_changes_nothing(
    simulate, federation, workspace, unbroken, monkeypatch, code
):
    lose, lost = itertools.cycle([True, False]), []

    def change(request, reply):
        if request.metadata.message_type == "train.round" and next(lose):
            lost.append(request)
            return Message(Error(code), reply_to=request)
        return reply

    change_replies(monkeypatch, change)
    assert outcome(simulate(federation), workspace) == unbroken.outcome
    assert len(lost) == 9


def test_a_reply_is_asked_for_again_however_often_it_is_lost(
    simulate, federation, workspace, unbroken, monkeypatch
):
    codes = [ErrorCode.MESSAGE_UNAVAILABLE, ErrorCode.REPLY_MESSAGE_UNAVAILABLE] * 3

    def change(request, reply):
        lose = codes and request.metadata.message_type == "train.round"
        return Message(Error(codes.pop()), reply_to=request) if lose else reply

    change_replies(monkeypatch, change)
    assert outcome(simulate(federation), workspace) == unbroken.outcome
    assert not codes


def test_a_node_that_has_joined_anew_is_asked_again(
    simulate, federation, workspace, unbroken, monkeypatch
):
    pull, state = LocalGrid.pull_messages, SimpleNamespace(since="first", pulls=0, forgotten=[])

    def forgetful(grid, ids):
        state.pulls += 1
        if state.pulls == 3:
            state.since, state.forgotten = "second", ids
        return pull(grid, [sent for sent in ids if sent not in state.forgotten])

    def stamp(nodes):
        for node in nodes:
            node.last_activated_at = state.since
        return nodes

    monkeypatch.setattr(LocalGrid, "pull_messages", forgetful)
    change_nodes(monkeypatch, stamp)
    assert outcome(simulate(federation), workspace) == unbroken.outcome
    assert state.forgotten


def test_an_absent_site_is_named_and_the_run_waits_for_it(
    simulate, federation, workspace, unbroken
):
    with pytest.MonkeyPatch.context() as patch:
        change_nodes(patch, lambda nodes: [node for node in nodes if node.name != "east"])
        with pytest.raises(AbsentError, match="No answer from east within"):
            simulate(impatient(federation))
    report = fedsim.simulate(resume=True, device="cpu", settings={"absence.deadline": 900.0})
    assert outcome(report, workspace) == unbroken.outcome


def test_a_resumed_run_may_go_on_without_a_site(simulate, federation, monkeypatch):
    change_nodes(monkeypatch, lambda nodes: [node for node in nodes if node.name != "east"])
    with pytest.raises(AbsentError):
        simulate(impatient(federation))
    report = fedsim.simulate(resume=True, device="cpu", settings={"absence.policy": "skip"})
    assert report["order"] == ["north", "central"]
    assert [gap["site"] for gap in report["gaps"]] == ["east"]


@pytest.mark.parametrize(
    ("last_round", "order"), [(2, ["north", "central"]), (3, ["north", "east", "central"])]
)
def test_a_site_that_leaves_stays_in_the_model_only_if_it_had_finished(
    simulate, federation, monkeypatch, last_round, order
):
    gone = []

    def watch(request, reply):
        asked = json.loads(request.content["header"]["json"])
        if (asked.get("stage"), asked.get("round")) == (2, last_round):
            gone.append("east")
        return reply

    with monkeypatch.context() as patch:
        change_replies(patch, watch)
        change_nodes(patch, lambda nodes: [node for node in nodes if node.name not in gone])
        report = simulate(impatient(federation, "skip"))
    assert (report["status"], report["order"]) == ("finished", order)
    assert report["gaps"] == [{"site": "east", "stage": 2, "taught": "east" in order}]
    if "east" in order:
        scored = [stage["sites"]["east"]["accuracy"] is not None for stage in report["stages"]]
        assert scored == [True, False, False]
    else:
        shutil.rmtree(federation / "east")
        assert report["stages"][-1] == simulate(federation)["stages"][-1]


def test_nodes_without_names_are_asked_who_they_are(
    simulate, federation, workspace, unbroken, monkeypatch
):
    change_nodes(monkeypatch, lambda nodes: [type(n)(node_id=n.node_id) for n in nodes])
    assert outcome(simulate(federation), workspace) == unbroken.outcome


def test_a_node_without_a_name_cannot_stand_in_for_a_registered_site(
    simulate, federation, monkeypatch
):
    change_nodes(
        monkeypatch,
        lambda nodes: [type(n)(node_id=n.node_id) if n.name == "east" else n for n in nodes],
    )
    with pytest.raises(AbsentError, match="from east"):
        simulate(impatient(federation))


def test_a_reply_that_is_too_large_is_refused(simulate, federation, monkeypatch):
    def pad(_request, reply):
        reply.content["header"]["json"] += " " * protocol.MAX_HEADER_BYTES
        return reply

    change_replies(monkeypatch, pad)
    with pytest.raises(RunError, match="'central' was refused: its header has"):
        simulate(federation)
