import json

import numpy as np
import pytest
import torch

from fedsim import protocol
from fedsim.errors import RunError
from server.coordination.tallying.sums import SecureSums
from server.errors import AbsentError
from server.transport.messenger import Messenger
from sites.client import app
from sites.privacy.summing import SumError, Summer
from tests.helpers import artefact, for_method

FEDAVG = {"method": "fedavg", "train.epochs": 1}


def test_a_joint_round_gives_the_mean_of_replies_that_the_server_never_saw(
    simulate, federation, workspace, monkeypatch
):
    plain = artefact(workspace, simulate(federation, FEDAVG)["run"], "model")
    honest, parts = SecureSums.ask, []

    def watching(*given):
        replies, totals = honest(*given)
        parts.extend(reply for reply in replies.values() if "adapter.A" in totals)
        return replies, totals

    monkeypatch.setattr(SecureSums, "ask", watching)
    run = simulate(federation, FEDAVG | {"privacy.exact_counts": False})["run"]
    for name, tensor in artefact(workspace, run, "model").items():
        if not name.startswith("grid"):
            torch.testing.assert_close(tensor, plain[name], atol=1e-6, rtol=1e-5)
    assert [([*reply.tensors], reply.header.figures) for reply in parts] == [
        ([protocol.WORDS], {})
    ] * 3
    assert all(reply.tensors[protocol.WORDS].abs().median() > 2**60 for reply in parts)


def staying_away(monkeypatch, kind):
    """East answers the first request of this kind too late."""
    honest, late = Messenger.ask, []

    def ask(messenger, sites, request, *rest):
        replies = honest(messenger, sites, request, *rest)
        if request.kind == kind and not late:
            late.append(request)
            raise AbsentError(["east"])
        return replies

    monkeypatch.setattr(Messenger, "ask", ask)
    return late


@pytest.mark.slow
def test_a_site_that_drops_out_costs_a_repeat_and_its_part_is_never_opened(
    deploy, tiny, monkeypatch
):
    hospitals = deploy(for_method(tiny, "fedavg") | FEDAVG | {"absence.policy": "skip"})
    late, opening = staying_away(monkeypatch, protocol.Train.kind), []

    def watching(message, context):
        if message.metadata.message_type == protocol.Unmask.kind:
            opening.append(json.loads(message.content["header"]["json"])["summing"])
        return app.app(message, context)

    hospitals.client = watching
    assert [gap["site"] for gap in hospitals.run()["gaps"]] == ["east"]
    assert {tuple(sorted(each["keys"])) for each in opening} == {("central", "north")}
    assert late[0].summing.attempt not in [each["attempt"] for each in opening]
    rounds = hospitals.sent("north", "train.round")
    assert [entry.spent.repeated for entry in rounds] == [False, True]
    assert rounds[0].sha256 != rounds[1].sha256


@pytest.mark.slow
def test_a_site_that_drops_out_while_a_sum_is_opened_is_waited_for(deploy, tiny, monkeypatch):
    hospitals = deploy(for_method(tiny, "fedavg") | FEDAVG | {"absence.policy": "skip"})
    staying_away(monkeypatch, protocol.Unmask.kind)
    with pytest.raises(RunError, match="east left during a step whose secure sum"):
        hospitals.run()
    staying_away(monkeypatch, protocol.Consent.kind)
    with pytest.raises(RunError, match="east left during a step whose secure sum"):
        hospitals.resume()
    assert hospitals.resume()["gaps"] == []


def test_a_site_helps_to_open_a_step_for_one_set_of_sites_only(tmp_path):
    def summer(site):
        return Summer(tmp_path, "run", site)

    def summing(sites, attempt):
        keys = {site: summer(site).public_key for site in sites}
        return protocol.Summing(keys=keys, attempt=attempt * 64)

    three, two, numbers = summing("abc", "1"), summing("ab", "2"), {"x": np.ones(2)}
    for each in (three, two):
        summer("a").masked(each, "step", numbers)
    summer("a").seed(two)
    for ask in (
        lambda: summer("a").seed(three),
        lambda: summer("a").masked(summing("a", "3"), "step", numbers),
        lambda: summer("a").masked(two, "another step", numbers),
        lambda: summer("b").seed(two),
    ):
        with pytest.raises(SumError):
            ask()
