"""A run's report: plain JSON, computed from stored counts. docs/reports.md has the keys."""

from collections import defaultdict
from datetime import UTC
from typing import Any

from fedsim.metrics import classification as scores
from fedsim.metrics.continual import average_accuracy, forgetting
from fedsim.protocol import Description, Evaluation, taught
from server.store.tables import Run, Stage
from server.store.workspace import Workspace

Report = dict[str, Any]

FORMAT = 1
_FINAL = {
    "final_accuracy": "accuracy",
    "final_balanced_accuracy": "balanced_accuracy",
    "majority_accuracy": "majority_accuracy",
    "majority_balanced_accuracy": "majority_balanced_accuracy",
    "site_majority_accuracy": "site_majority_accuracy",
    "site_majority_balanced_accuracy": "site_majority_balanced_accuracy",
    "router_accuracy": "router_accuracy",
}


def build_report(workspace: Workspace, run_id: str | None = None) -> Report:
    """The report of a run, by default the latest. An unfinished run has the stages it has done."""
    run = workspace.load(workspace.find(run_id))
    sites = {row.name: Description.model_validate(row.description) for row in run.sites}
    order, floor = list(sites), run.settings.get("min_class_size", 0)
    evaluations: dict[int, dict[str, Evaluation]] = defaultdict(dict)
    for row in run.metrics:
        evaluations[row.stage][row.site] = Evaluation.model_validate(row.counts)
    stages = [
        _stage(run, stage, order, evaluations[stage.number])
        for stage in run.stages
        if stage.number in evaluations
    ]
    classes: list[str] = []
    for stage in stages:
        new = [c for c in taught(sites[stage["site"]].train, floor) if c not in classes]
        stage["new_classes"] = new
        classes += new
    created = run.created if run.created.tzinfo else run.created.replace(tzinfo=UTC)
    return {
        "format": FORMAT,
        "run": run.id,
        "status": workspace.status(run),
        "error": run.error,
        "created": created.astimezone(UTC).isoformat(timespec="seconds"),
        "federation": run.federation.get("name"),
        "synthetic": bool(run.federation.get("synthetic"))
        or any(s.synthetic for s in sites.values()),
        "method": run.settings.get("method"),
        "seed": run.settings.get("seed"),
        "order": order,
        "classes": classes,
        "sites": {name: _site(site, floor) for name, site in sites.items()},
        "stages": stages,
        "summary": _summary(stages, order),
        "settings": run.settings,
        "software": sites[order[0]].software.model_dump() if order else None,
    }


def list_runs(workspace: Workspace) -> list[Report]:
    """The head of each run's report, oldest first."""
    keys = ("run", "status", "created", "federation", "synthetic", "method", "seed", "summary")
    reports = (build_report(workspace, run_id) for run_id in workspace.run_ids())
    return [
        {key: report[key] for key in keys}
        | {"stages_done": len(report["stages"]), "stages_planned": len(report["order"])}
        for report in reports
    ]


def _site(site: Description, min_class_size: int) -> Report:
    splits = {"train": site.train, "validation": site.validation, "test": site.test}
    classes = site.classes
    return {
        "joined": site.joined.isoformat() if site.joined else None,
        "cases": sum(classes.values()),
        "patients": site.patients,
        "without_patient_id": site.without_patient_id,
        "classes": classes,
        "splits": {name: sum(counts.values()) for name, counts in splits.items()},
        "fingerprint": site.data,
        "left_out": site.left_out,
        "withheld": [c for c in classes if c not in taught(site.train, min_class_size)],
    }


def _stage(run: Run, stage: Stage, order: list[str], results: dict[str, Evaluation]) -> Report:
    seen = order[: stage.number]
    tables = [results[name].confusion for name in seen]
    together = scores.pooled(tables)
    by_site = scores.pooled(map(scores.always_largest, tables))
    n = scores.cases(together)
    at_home = sum(results[name].routed.get(name, 0) for name in seen)
    return {
        "site": stage.site,
        "pooled": _scores(together)
        | {
            "site_majority_accuracy": scores.accuracy(by_site),
            "site_majority_balanced_accuracy": scores.balanced_accuracy(by_site),
            "router_accuracy": at_home / n if n else None,
        },
        "sites": {name: _scores(results[name].confusion) for name in order},
        "validation": {
            key: stage.calibration[key] for key in ("balanced_accuracy", "log_loss", "n")
        },
        "calibration": stage.calibration["chosen"],
        "training": stage.training,
        "rounds": [row.figures for row in run.rounds if row.stage == stage.number],
    }


def _scores(table: scores.Confusion) -> Report:
    largest = scores.always_largest(table)
    return {
        "accuracy": scores.accuracy(table),
        "balanced_accuracy": scores.balanced_accuracy(table),
        "n": scores.cases(table),
        "majority_accuracy": scores.accuracy(largest),
        "majority_balanced_accuracy": scores.balanced_accuracy(largest),
    }


def _summary(stages: list[Report], order: list[str]) -> Report:
    if not order or len(stages) < len(order):
        return dict.fromkeys(["average_accuracy", *_FINAL, "forgetting"])
    matrix = [[stage["sites"][name]["accuracy"] for name in order] for stage in stages]
    return {
        "average_accuracy": average_accuracy([stage["pooled"]["accuracy"] for stage in stages]),
        **{name: stages[-1]["pooled"][key] for name, key in _FINAL.items()},
        "forgetting": forgetting(matrix, [stages[-1]["sites"][name]["n"] for name in order]),
    }
