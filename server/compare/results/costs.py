"""What each row costs, and which rows do what the others may not."""

from collections.abc import Sequence
from statistics import median_low

from fedsim.methods.registry import KEEPING, method_type
from fedsim.settings.sections import Settings
from fedsim.tensors import from_bytes
from server.reporting.reports import Report
from server.store import MODEL, Journal, Workspace

COSTS = ("trainable_parameters", "stored_parameters", "bytes_sent", "seconds")
_KEEPS, _POOLS, _TOLD = (
    "keeps images or their features",
    "pools the sites' images",
    "is told each test image's site",
)
MARKS = {_KEEPS: "†", _POOLS: "‡", _TOLD: "§"}


def mark_of(settings: Settings) -> str | None:
    kind = method_type(settings.method, settings.task)
    holds = {_KEEPS: settings.method in KEEPING, _POOLS: kind.pools, _TOLD: kind.told_site}
    return next((mark for mark in MARKS if holds[mark]), None)


def explained(rows: Sequence[Report]) -> list[str]:
    """The marks that these rows have."""
    return [
        f"{sign} {mark.capitalize()}{', and runs only in a simulation' * (mark != _TOLD)}."
        for mark, sign in MARKS.items()
        if any(row["mark"] == mark for row in rows)
    ]


def complete(report: Report, workspace: Workspace, *, trains: bool) -> None:
    """Count the final model's numbers. A method that trains without saying how much has no 0."""
    model = from_bytes(Journal(workspace, report["run"]).read(MODEL))
    report["summary"]["stored_parameters"] = sum(tensor.numel() for tensor in model.values())
    if trains and not report["summary"]["trainable_parameters"]:
        report["summary"] |= dict.fromkeys(("trainable_parameters", "active_parameters"))


def costs_of(reports: Sequence[Report]) -> Report:
    """Lower medians. So of two runs or more, the one that filled the feature cache is left out."""
    each = [report["summary"] | {"seconds": round(sum(report["seconds"]), 3)} for report in reports]
    known = {name: [own[name] for own in each if own[name] is not None] for name in COSTS}
    return {name: median_low(values) if values else None for name, values in known.items()}
