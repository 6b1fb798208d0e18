"""A run's report: plain JSON, computed from stored counts. docs/reports.md has the keys."""

from collections import defaultdict
from datetime import UTC
from statistics import fmean
from typing import Any

from fedsim.metrics.continual import average_accuracy, forgetting
from fedsim.protocol import Description, Tested
from server.plan import Plan
from server.scores import MAIN_SCORE, model_scores, parse_counts, task_scores
from server.store.tables import Run, Stage
from server.store.workspace import Workspace

Report = dict[str, Any]

FORMAT = 1
# The last stage's pooled scores that the summary repeats; those of the first list as `final_*`.
_FINAL = {"classification": ("accuracy", "balanced_accuracy"), "segmentation": ("dice",)}
_REPEATED = {
    "classification": (
        *("majority_accuracy", "majority_balanced_accuracy"),
        *("site_majority_accuracy", "site_majority_balanced_accuracy"),
    ),
    "segmentation": ("false_alarm_rate",),
}
_OF_THE_MODEL = ("router_accuracy", "group_router_accuracy", "clip_cosine")


def build_report(workspace: Workspace, run_id: str | None = None) -> Report:
    """The report of a run, by default the latest. An unfinished run has the stages it has done."""
    run = workspace.load(workspace.find(run_id))
    plan, task = Plan.of(run), run.settings.get("task", "classification")
    results: dict[int, dict[str, Tested]] = defaultdict(dict)
    for row in run.metrics:
        results[row.stage][row.site] = parse_counts(task, row.counts)
    stages = [
        _stage(run, plan, row, results[row.number]) for row in run.stages if row.number in results
    ]
    created = run.created if run.created.tzinfo else run.created.replace(tzinfo=UTC)
    sites = list(plan.sites.values())
    return {
        "format": FORMAT,
        "run": run.id,
        "status": workspace.status(run),
        "error": run.error,
        "created": created.astimezone(UTC).isoformat(timespec="seconds"),
        "parent": run.parent,
        "change": run.change,
        "federation": run.federation.get("name"),
        "synthetic": bool(run.federation.get("synthetic")) or any(s.synthetic for s in sites),
        "method": run.settings.get("method"),
        "task": task,
        "seed": run.settings.get("seed"),
        "order": list(plan.sites),
        "classes": plan.scope(len(stages)).classes,
        "sites": {site.site: _site(site) for site in sites},
        "gaps": [{"site": g.site, "stage": g.stage, "taught": g.taught} for g in run.gaps],
        "stages_planned": len(plan.stages),
        "stages": stages,
        "summary": _summary(task, stages, plan),
        "settings": run.settings,
        "software": sites[0].software.model_dump(mode="json") if sites else None,
    }


def list_runs(workspace: Workspace) -> list[Report]:
    """The head of each run's report, oldest first."""
    keys = ("run", "status", "created", "federation", "synthetic", "method", "task", "seed")
    reports = (build_report(workspace, run_id) for run_id in workspace.run_ids())
    return [
        {key: report[key] for key in (*keys, "summary", "stages_planned")}
        | {"stages_done": len(report["stages"])}
        for report in reports
    ]


def _site(site: Description) -> Report:
    return {
        "joined": site.joined.isoformat() if site.joined else None,
        "group": site.group,
        "cases": sum(site.splits.values()),
        "patients": site.patients,
        "without_patient_id": site.without_patient_id,
        "classes": site.classes,
        "splits": site.splits,
        "fingerprint": site.data,
        "left_out": site.left_out,
        "min_class_size": site.min_class_size,
        "withheld": [label for label in site.classes if label not in site.taught],
    }


def _stage(run: Run, plan: Plan, stage: Stage, results: dict[str, Tested]) -> Report:
    def scores(names: list[str]) -> Report:
        given = [(plan.sites[name], results[name]) for name in names if name in results]
        return task_scores(run.settings["task"], [r for _, r in given]) | model_scores(given)

    number = stage.number
    rounds = defaultdict(list)
    for row in run.rounds:
        if row.stage == number:
            rounds[row.number].append(row.figures)
    return {
        "site": None if plan.joint else plan.teachers(number)[0],
        "new_classes": plan.scope(number).classes[len(plan.scope(number - 1).classes) :],
        "pooled": scores(plan.joined(number)),
        "sites": {name: scores([name]) for name in plan.sites},
        "validation": stage.calibration["scores"],
        "calibration": stage.calibration["chosen"],
        "training": stage.training,
        "rounds": [_mean_figures(figures) for figures in rounds.values()],
    }


def _mean_figures(by_site: list[dict[str, float]]) -> dict[str, float]:
    names = dict.fromkeys(name for figures in by_site for name in figures)
    return {name: fmean(figures[name] for figures in by_site if name in figures) for name in names}


def _summary(task: str, stages: list[Report], plan: Plan) -> Report:
    main = MAIN_SCORE[task]
    repeated = {f"final_{key}": key for key in _FINAL[task]}
    repeated |= {key: key for key in (*_REPEATED[task], *_OF_THE_MODEL)}
    if not stages or len(stages) < len(plan.stages):
        return dict.fromkeys([f"average_{main}", *repeated, "forgetting"])
    matrix = [[stage["sites"][name][main] for name in plan.sites] for stage in stages]
    return {
        f"average_{main}": average_accuracy([stage["pooled"][main] for stage in stages]),
        **{name: stages[-1]["pooled"][key] for name, key in repeated.items()},
        "forgetting": forgetting(matrix, [site.splits["test"] for site in plan.sites.values()]),
    }
