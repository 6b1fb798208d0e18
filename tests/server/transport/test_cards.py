"""Embedded sites on several cards. The cards are made up, and each computes on the CPU."""

import threading
from collections import defaultdict

import pytest
import torch
from flwr.app import Message, RecordDict

import fedsim
from fedsim.errors import InputError
from server.transport.local_grid import run_locally
from sites.client import site
from tests.helpers import outcome


def test_cards_work_side_by_side_and_give_the_result_of_one(
    tiny, federation, workspace, unbroken, monkeypatch
):
    made_up = dict.fromkeys(["cuda:0", "cuda:1"], torch.device("cpu"))
    monkeypatch.setattr(site, "choose_device", made_up.__getitem__)
    evaluate, meeting = site.Site.evaluate, threading.Barrier(2, timeout=60)
    free, dealt = defaultdict(threading.Lock), set()

    def watched(self, request, tensors):
        name, card = self._spec.name, self._host.device
        dealt.add((name, card, self._backbone))
        assert free[card].acquire(blocking=False)
        if name in ("central", "east"):  # The first on each card. Neither gets past it alone.
            meeting.wait()
        reply = evaluate(self, request, tensors)
        free[card].release()
        return reply

    monkeypatch.setattr(site.Site, "evaluate", watched)
    report = fedsim.simulate(federation, settings=tiny, device="cuda:0,cuda:1")
    cards = {(name, card) for name, card, _ in dealt}
    assert cards == {("central", "cuda:0"), ("east", "cuda:1"), ("north", "cuda:0")}
    assert len({backbone for *_, backbone in dealt}) == 2
    assert outcome(report, workspace) == unbroken.outcome


def test_an_interruption_leaves_no_site_at_work():
    ended, stopped = [], threading.Event()

    def client(message, context):
        if context.node_config["device"] == "cuda:0":
            raise KeyboardInterrupt
        stopped.wait(0.2)
        ended.append(stopped.is_set())
        return Message(RecordDict(), reply_to=message)

    def server(grid, _context):
        grid.send_and_receive(Message(RecordDict(), node, "query") for node in grid.get_node_ids())

    nodes = {str(number): {"device": f"cuda:{min(number, 1)}"} for number in range(50)}
    before = threading.active_count()
    with pytest.raises(KeyboardInterrupt):
        run_locally(server, client, nodes)
    stopped.set()
    assert threading.active_count() <= before
    assert len(ended) < 49
    assert not any(ended)


@pytest.mark.parametrize(
    ("device", "words"), [("cpu,gpu", "no device 'gpu'"), ("cpu,auto", "list")]
)
def test_a_bad_list_is_refused(tiny, federation, device, words):
    with pytest.raises(InputError, match=words):
        fedsim.simulate(federation, settings=tiny, device=device)
