"""Which run this is, and how far it has come."""

from collections.abc import Sequence

from dashboard.blocks import Blocks, Byline, Command, Note, Notice
from dashboard.reading import has_returns, is_joint, joined, turn_names
from dashboard.wording import BY_IMAGE, WORSE, listed, method_title
from fedsim.privacy.guarantee import in_short
from server.errors import can_resume
from server.planning.lineage import origin
from server.reporting.caveats import on_method, on_split
from server.reporting.reports import Report
from server.reporting.wording import command_line, fold_name, is_estimated, is_guarded
from server.store import Workspace

_ENDINGS = {
    "running": "This run had not finished when the report was made.",
    "failed": "This run failed.",
    "interrupted": "This run was stopped before it finished.",
}


def no_runs(workspace: Workspace) -> Blocks:
    yield Notice("info", f"There are no results yet in {workspace.folder}.")
    yield Note("To see a demonstration with seven invented hospitals, run this in a terminal:")
    yield Command(command_line(workspace, "run"))
    yield Note("Or use your own images, with one sub-folder for each hospital:")
    yield Command(command_line(workspace, "run", "--data", "FOLDER"))
    yield Note("This page will follow the run by itself.")


def refused(run_id: str) -> Blocks:
    yield Notice(
        "warning",
        f"Run {run_id} is gone, and had no results. Its input was refused, or someone deleted it. "
        "A refusal and its remedy are in the terminal that started it. This page will tell "
        "of the next run.",
    )


def byline(report: Report) -> Byline:
    facts = [report["federation"], f"run {report['run']}"]
    if report["settings"]:
        facts += [f"method {method_title(report['method'])}", f"seed {report['seed']}"]
    facts.append(fold_name(report))
    return Byline(
        [*filter(None, facts)], report["synthetic"], report["split_by_image"], report["worse"]
    )


def provenance(report: Report, hospital: str | None = None) -> dict[str, str]:
    """What a downloaded table must say of itself."""
    scores = report["sites"].get(hospital, report)
    split = BY_IMAGE if scores["split_by_image"] else "split by patient"
    estimates = ", estimated scores" * is_estimated(report)
    privacy = {"Privacy": in_short(report["privacy"]) + estimates} if is_guarded(report) else {}
    warning = {"Warning": WORSE} if report["worse"] else {}
    return {"Run": report["run"], "Split": split} | privacy | warning


def identity(report: Report) -> Blocks:
    yield byline(report)
    if statement := report["privacy"]["statement"]:
        yield Note(statement)
    if history := origin(report):
        yield Notice("warning" if report["worse"] else "info", " ".join(history))


def passed_over(runs: Sequence[str]) -> Blocks:
    """Those that were made from the run on the screen, and are worse than it."""
    if runs:
        yield Notice(
            "info",
            f"A later update made the model worse at some hospital, in run {listed(runs)}. That "
            "one is never shown by default. You can choose it under 'Run'.",
        )


def caveats(report: Report) -> Blocks:
    if report["stages"] and (counts := report["privacy"]["counts"]):
        yield Notice("info", counts)
    grave = [*on_method(report), *on_split(report)]
    for caveat in grave:
        yield Notice("warning", caveat)
    if others := [caveat for caveat in report["caveats"] if caveat not in grave]:
        yield Note(" ".join(others))
    for gap in report["gaps"]:
        loss = (
            "has no scores from then on, so the figures for all hospitals leave it out"
            if gap["taught"]
            else "taught the model nothing"
        )
        yield Notice("warning", f"{gap['site']} did not answer in turn {gap['stage']}, and {loss}.")


def progress(report: Report, latest_round: tuple[int, int] | None) -> Blocks:
    text = f"Running. {_so_far(report)}"
    if latest_round and report["order"] and latest_round[0] > len(report["stages"]):
        stage, number = latest_round
        who = "They have" if is_joint(report) else f"{turn_names(report)[stage - 1]} has"
        text += f" {who} done round {number} of training."
    yield Notice("info", f"{text} This page updates by itself.")


def ending(report: Report, workspace: Workspace) -> Blocks:
    yield from unfinished(report)
    if not can_resume(report["error"]):
        yield Note("Resuming would fail in the same way, so this needs a new run.")
    elif report["status"] != "finished":
        yield Note("Nothing that it finished is lost. To go on from there, run this in a terminal:")
        yield Command(command_line(workspace, "run", "--resume", report["run"]))


def unfinished(report: Report) -> Blocks:
    if report["status"] != "finished":
        reason = f"\nReason: {report['error']}" if report["error"] else ""
        yield Notice("error", f"{_ENDINGS[report['status']]} {_so_far(report)}{reason}")


def _so_far(report: Report) -> str:
    if not report["stages"]:
        return "There are no results yet."
    if has_returns(report):
        return f"It has done {len(report['stages'])} of {report['stages_planned']} turns."
    return f"The results are those after {len(joined(report))} of {len(report['order'])} hospitals."
