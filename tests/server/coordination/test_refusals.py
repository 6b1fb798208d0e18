"""A site that replies with nonsense is refused by name, and the run can go on once it is mended."""

import pytest
import torch
from flwr.app import Error, Message, RecordDict

import fedsim
from fedsim.errors import InputError, RunError
from server.reporting.reports import build_report
from server.store.workspace import Workspace
from server.transport.local_grid import LocalGrid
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
    """Change what the site `east` replies at `step`: in its last round, or in its own stage."""
    honest = getattr(Site, step)

    def answer(site, request, tensors):
        reply = honest(site, request, tensors)
        now = getattr(request, "stage", 2) == 2 and getattr(request, "round", 3) == 3
        return change(*reply) if site._spec.name == "east" and now else reply

    patch.setattr(Site, step, answer)


BAD_REPLIES = [
    ("train", tensor("adapter.B", lambda t: t * torch.nan), "not finite"),
    ("train", tensor("head.means", lambda t: t + torch.inf), "not finite"),
    ("train", tensor("adapter.A", lambda t: t[:1]), "has shape"),
    ("train", tensor("adapter.A", lambda t: t.half()), "float16"),
    ("train", tensor("adapter.A", lambda t: t + 1e9), "blown up"),
    ("train", tensor("prototypes", torch.zeros_like), "prototypes"),
    ("train", tensor("router.scatter", torch.neg), "router statistics"),
    ("train", tensor("image", lambda _: torch.ones(3)), "not asked for"),
    ("train", lambda header, _: (header, {}), "lacks the tensors"),
    ("train", field("cases", lambda _: 0), "cases is not valid"),
    ("train", field("cases", lambda n: n + 1), "training cases"),
    ("train", field("figures", lambda _: {"loss": float("nan")}), "figures is not valid"),
    ("calibrate", field("log_loss", lambda rows: rows[1:]), "one column for each class"),
    ("calibrate", field("cases", lambda ns: [n + 1 for n in ns]), "validation cases"),
    ("evaluate", field("confusion", lambda _: {}), "test cases"),
    ("evaluate", field("rankings", lambda _: {}), "histograms"),
    ("evaluate", field("draws", lambda _: {}), "draws of patients"),
    ("evaluate", field("routed", lambda r: {"elsewhere": sum(r.values())}), "does not know"),
]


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
    spoil(monkeypatch, "describe", other)
    with pytest.raises(InputError, match="backbone weights at east"):
        simulate(federation)


def test_an_unexpected_error_is_shown_but_not_stored(simulate, federation, workspace, monkeypatch):
    def crash(*_):
        raise ZeroDivisionError("at patient MARKER")

    spoil(monkeypatch, "train", crash)
    with pytest.raises(RunError, match="'east' met an unexpected error") as failure:
        simulate(federation)
    assert "MARKER" in failure.value.__notes__[0]
    assert b"MARKER" not in (workspace / "fedsim.db").read_bytes()
