"""A run's report: plain JSON, computed from stored counts. docs/reports.md has the keys."""

from collections import defaultdict
from datetime import UTC
from statistics import fmean
from typing import Any

from fedsim.errors import first_few
from fedsim.fingerprints import fingerprint
from fedsim.methods import CAVEATS
from fedsim.protocol import Description
from server.plan import Plan
from server.results import Results
from server.scores import changes
from server.store.tables import Run, Stage
from server.store.workspace import Workspace
from server.traffic import bytes_sent

Report = dict[str, Any]

FORMAT = 1
_SHOWN_ELSEWHERE = ("tensor_bytes", "similarity", "inherits")


def build_report(workspace: Workspace, run_id: str | None = None) -> Report:
    """The report of a run, by default the latest. An unfinished run has the stages it has done."""
    run = workspace.load(workspace.find(run_id))
    results = Results(run)
    plan, stages = results.plan, run.stages[: results.done]
    first = next(iter(plan.sites.values()), None)
    return {
        "format": FORMAT,
        **_head(workspace, run, results),
        "error": run.error,
        "parent": run.parent,
        "change": run.change,
        "caveats": _caveats(run, plan),
        "order": list(plan.sites),
        "classes": plan.scope(results.done).classes,
        "sites": {name: _site(run, site) for name, site in plan.sites.items()},
        "gaps": [{"site": g.site, "stage": g.stage, "taught": g.taught} for g in run.gaps],
        "stages": [_stage(run, results, stage) for stage in stages],
        "details": results.details(),
        "prototypes": _prototypes(plan, stages),
        "seconds": [_seconds(run, stage) for stage in stages],
        "settings": run.settings,
        "software": first
        and first.software.model_dump(mode="json") | {"libraries": first.libraries},
    }


def list_runs(workspace: Workspace) -> list[Report]:
    """The head of each run's report, oldest first."""
    heads = []
    for run in map(workspace.load, workspace.run_ids()):
        results = Results(run)
        heads.append(_head(workspace, run, results) | {"stages_done": results.done})
    return heads


def compare_runs(workspace: Workspace, run_id: str, other: str) -> Report | None:
    """The change from `other` to this run at their ends, on the same draws of patients.

    None if either is unfinished, or if they were not tested on the same cases.
    """
    old, new = (Results(workspace.load(workspace.find(each))) for each in (other, run_id))
    if not (old.complete and new.complete) or _fingerprints(old.plan) != _fingerprints(new.plan):
        return None
    before, after = (each.at(each.done, list(new.plan.sites)) for each in (old, new))
    both = [name for name in after if name in before]

    def between(sites: list[str]) -> Report:
        return changes(new.task, [before[s] for s in sites], [after[s] for s in sites])

    return {"pooled": between(both), "sites": {name: between([name]) for name in both}}


def _head(workspace: Workspace, run: Run, results: Results) -> Report:
    created = run.created if run.created.tzinfo else run.created.replace(tzinfo=UTC)
    sites = results.plan.sites.values()
    costs = _costs(run, results.plan)
    return {
        "run": run.id,
        "status": workspace.status(run),
        "created": created.astimezone(UTC).isoformat(timespec="seconds"),
        "federation": run.federation.get("name"),
        "synthetic": bool(run.federation.get("synthetic")) or any(s.synthetic for s in sites),
        "method": run.settings.get("method"),
        "task": results.task,
        "seed": run.settings.get("seed"),
        "fingerprints": _fingerprints(results.plan),
        "stages_planned": len(results.plan.stages),
        "summary": results.summary() | (costs if results.complete else dict.fromkeys(costs)),
    }


def _fingerprints(plan: Plan) -> dict[str, str | None]:
    if not plan.sites:
        return {"data": None, "split": None}
    return {
        "data": fingerprint({name: site.content for name, site in plan.sites.items()}),
        "split": fingerprint({name: site.data for name, site in plan.sites.items()}),
    }


def _costs(run: Run, plan: Plan) -> Report:
    """A model that is carried from site to site counts once."""
    carried = any(stage.training.get("inherits") == "model" for stage in run.stages)
    return {
        key: (max if carried else sum)([stage.training.get(key, 0) for stage in run.stages])
        for key in ("trainable_parameters", "active_parameters")
    } | {"bytes_sent": sum(sum(bytes_sent(run, s).values()) for s in plan.sites.values())}


def _caveats(run: Run, plan: Plan) -> list[str]:
    method = run.settings.get("method")
    caveats = [CAVEATS[method]] if method in CAVEATS else []
    if run.settings.get("split", {}).get("by") == "image":
        caveats.append(
            "LEAKY: the split is by image, so a patient can be in both training and test. "
            "These scores are inflated, and serve only to compare with tables made that way."
        )
    elif unnamed := [name for name, site in plan.sites.items() if site.without_patient_id]:
        caveats.append(
            f"Some cases at {first_few(unnamed)} have no patient id. If one patient has several, "
            "the model may be tested on patients that it learnt from, which inflates the scores."
        )
    return caveats


def _site(run: Run, site: Description) -> Report:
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
        "sent": bytes_sent(run, site),
    }


def _stage(run: Run, results: Results, stage: Stage) -> Report:
    plan, number = results.plan, stage.number
    joined = plan.joined(number)
    waiting = [name for name in plan.sites if name not in joined]
    rounds = defaultdict(list)
    for row in run.rounds:
        if row.stage == number:
            rounds[row.number].append(row.figures)
    return {
        "site": None if plan.joint else plan.teachers(number)[0],
        "new_classes": plan.scope(number).classes[len(plan.scope(number - 1).classes) :],
        "pooled": results.scores(number, joined),
        "waiting": results.scores(number, waiting) if waiting else None,
        "sites": {name: results.scores(number, [name]) for name in plan.sites},
        "validation": stage.calibration["scores"],
        "calibration": stage.calibration["chosen"],
        "training": {k: v for k, v in stage.training.items() if k not in _SHOWN_ELSEWHERE},
        "rounds": [_mean_figures(figures) for figures in rounds.values()],
    }


def _mean_figures(by_site: list[dict[str, float]]) -> dict[str, float]:
    names = dict.fromkeys(name for figures in by_site for name in figures)
    return {name: fmean(figures[name] for figures in by_site if name in figures) for name in names}


def _seconds(run: Run, stage: Stage) -> float:
    """Sites that train in the same round all record that round's time."""
    rounds = {row.number: row.seconds for row in run.rounds if row.stage == stage.number}
    return round(sum(rounds.values()), 3)


def _prototypes(plan: Plan, stages: list[Stage]) -> Report | None:
    """Each stage stored the rows of its own prototypes, which fill the lower triangle."""
    blocks = [stage.training["similarity"] for stage in stages]
    if not blocks or None in blocks:
        return None
    rows = [row for block in blocks for row in block]
    places = range(len(rows))
    return {
        "labels": [[s, label] for s in plan.joined(len(stages)) for label in plan.sites[s].taught],
        "similarity": [[rows[max(i, j)][min(i, j)] for j in places] for i in places],
    }
