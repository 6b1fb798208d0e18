"""A site that replies with nonsense is refused by name, and the run can go on once it is mended."""

import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord, Error, Message, RecordDict

import fedsim
from fedsim.errors import InputError, RunError
from fedsim.protocol import Calibrate, Describe, Evaluate, Train
from server.reporting.reports import build_report
from server.store.workspace import Workspace
from server.transport.local_grid import LocalGrid
from sites.client import outbox
from sites.client.site import Site
from tests.helpers import outcome


def tensor(name, change):
    return lambda header, tensors: (header, tensors | {name: change(tensors.get(name))})


def field(name, change):
    return lambda header, tensors: (
        header.model_copy(update={name: change(getattr(header, name))}),
        tensors,
    )


def spoil(patch, step, change):
    """Change what the site `east` replies at `step`: in its last round, or in its own stage.

    It goes round its outbox, which would hold much of this back.
    """
    honest = outbox.send

    def send(host, reply, request, asked):
        now = getattr(request, "stage", 2) == 2 and getattr(request, "round", 3) == 3
        if not (host.site.name == "east" and isinstance(request, step) and now):
            return honest(host, reply, request, asked)
        header, tensors = change(reply.header, reply.tensors)
        text = ConfigRecord({"json": header.model_dump_json()})
        return Message(
            RecordDict({"header": text, "tensors": ArrayRecord(tensors)}), reply_to=asked
        )

    patch.setattr(outbox, "send", send)


BAD_REPLIES = [
    (Train, tensor("adapter.B", lambda t: t * torch.nan), "not finite"),
    (Train, tensor("head.final.means", lambda t: t + torch.inf), "not finite"),
    (Train, tensor("adapter.A", lambda t: t[:1]), "has shape"),
    (Train, tensor("adapter.A", lambda t: t.half()), "float16"),
    (Train, tensor("adapter.A", lambda t: t + 1e9), "blown up"),
    (Train, tensor("prototypes", torch.zeros_like), "prototypes"),
    (Train, tensor("router.scatter", torch.neg), "router statistics"),
    (Train, tensor("image", lambda _: torch.ones(3)), "not asked for"),
    (Train, lambda header, _: (header, {}), "lacks the tensors"),
    (Train, field("cases", lambda _: 0), "cases is not valid"),
    (Train, field("cases", lambda n: n + 1), "training cases"),
    (Train, field("figures", lambda _: {"loss": float("nan")}), "figures is not valid"),
    (Calibrate, field("log_loss", lambda rows: rows[1:]), "one column for each class"),
    (Calibrate, field("cases", lambda ns: [n + 1 for n in ns]), "validation cases"),
    (Calibrate, field("leanings", lambda rows: rows[1:]), "a leaning for each candidate"),
    (Evaluate, field("confusion", lambda _: {}), "test cases"),
    (Evaluate, field("rankings", lambda _: {}), "histograms"),
    (Evaluate, field("class_patients", lambda n: dict.fromkeys(n, 999)), "patients of each class"),
    (Evaluate, field("draws", lambda _: {}), "draws of patients"),
    (Evaluate, field("routed", lambda r: {"elsewhere": sum(r.values())}), "does not know"),
]


@pytest.mark.slow
def test_bad_replies_are_refused_and_the_last_good_state_survives(
    simulate, federation, workspace, unbroken
):
    for attempt, (step, change, reason) in enumerate(BAD_REPLIES):
        with pytest.MonkeyPatch.context() as patch:
            spoil(patch, step, change)
            with pytest.raises(RunError, match=f"site 'east' was refused.*{reason}"):
                simulate(federation, resume=attempt > 0)
        report = build_report(Workspace(workspace))
        assert (report["status"], len(report["stages"])) == ("failed", 1)
        assert "'east'" in report["error"]
    assert outcome(fedsim.simulate(resume=True, device="cpu"), workspace) == unbroken.outcome


@pytest.mark.parametrize(
    ("content", "message"),
    [(RecordDict(), "'central' was refused: it is empty"), (Error(8), "'central' did not answer")],
)
def test_a_reply_without_content(simulate, federation, monkeypatch, content, message):
    def client(request, _context):
        return Message(content, reply_to=request)

    make = LocalGrid.__init__
    monkeypatch.setattr(LocalGrid, "__init__", lambda grid, _, nodes: make(grid, client, nodes))
    with pytest.raises(RunError, match=message):
        simulate(federation)


def test_a_site_with_other_weights_is_refused(simulate, federation, monkeypatch):
    other = field("software", lambda software: software.model_copy(update={"weights": "0" * 64}))
    spoil(monkeypatch, Describe, other)
    with pytest.raises(InputError, match="backbone weights at east"):
        simulate(federation)


def test_an_unexpected_error_is_shown_but_not_stored(simulate, federation, workspace, monkeypatch):
    def crash(site, request, tensors, honest=Site.train):
        if request.stage == 2:
            raise ZeroDivisionError("at patient MARKER")
        return honest(site, request, tensors)

    monkeypatch.setattr(Site, "train", crash)
    with pytest.raises(RunError, match="'east' met an unexpected error") as failure:
        simulate(federation)
    assert "MARKER" in failure.value.__notes__[0]
    assert b"MARKER" not in (workspace / "fedsim.db").read_bytes()
