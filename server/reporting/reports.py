"""A run's report: plain JSON, from stored counts. docs/reference/reports.md has the keys."""

from collections import Counter, defaultdict
from statistics import fmean
from typing import Any

from pydantic import ValidationError

from fedsim.fingerprints import fingerprint
from fedsim.privacy.guarantee import guarantee
from fedsim.protocol import Description
from fedsim.settings.files import flatten
from fedsim.settings.sections import ADDED_SETTINGS, PERIOD
from server.planning.change import change_of
from server.planning.plan import Plan
from server.reporting.caveats import caveats
from server.reporting.hospitals import OutOfFold
from server.reporting.results import Results
from server.reporting.scores import split_by_image
from server.reporting.wording import has_fingerprints
from server.store import Workspace
from server.store.tables import Run, Stage

Report = dict[str, Any]

FORMAT = 1
_SHOWN_ELSEWHERE = ("tensor_bytes", "similarity", "prototypes", "inherits")
_LISTED_ANYWAY = ("method", "task", "seed", "split.folds", "split.fold")
# By the first part of a tensor's name.
_KINDS = {
    "adapter": "adapter weights",
    "adapted": "adapter weights",
    "readout": "output layer weights",
    "decoder": "mask decoder weights",
    "gradient": "summed gradients",
    "prototypes": "class averages",
    "cases": "features of single images",
    "router": "statistics for the router",
    "head": "statistics for the shared classifier",
    "adapted_head": "statistics for the shared classifier",
    "sides": "statistics of the cases with and without each finding",
}
_NOISY_KINDS = _KINDS | {"head": "output layer weights"}


def build_report(workspace: Workspace, run_id: str | None = None) -> Report:
    """The report of a run, by default the latest. An unfinished run has the stages it has done."""
    run = workspace.load(workspace.find(run_id))
    results = _results(workspace, run)
    plan, stages = results.plan, run.stages[: results.done]
    first = next(iter(plan.sites.values()), None)
    report = {
        "format": FORMAT,
        **_head(workspace, run, results),
        "error": run.error,
        "lineage": _lineage(workspace, run) if run.parent else [],
        "order": list(plan.sites),
        **({"turns": plan.sequence} if len(plan.sequence) > len(plan.sites) else {}),
        "classes": plan.scope(results.done).classes,
        "negative": results.negative(),
        "copies": sum(site.left_out.get("copies", 0) for site in plan.sites.values()),
        "sites": {name: _site(run, site) for name, site in plan.sites.items()},
        "ledgers": {row.site: row.statement for row in run.ledgers},
        "gaps": [{"site": g.site, "stage": g.stage, "taught": g.taught} for g in run.gaps],
        "stages": [_stage(run, results, stage) for stage in stages],
        "details": results.details(),
        "prototypes": _prototypes(plan, stages),
        "seconds": [_seconds(run, stage) for stage in stages],
        "settings": run.settings,
        "software": first
        and first.software.model_dump(mode="json") | {"libraries": first.libraries},
    }
    return report | {"caveats": caveats(report)}


def list_runs(workspace: Workspace) -> list[Report]:
    """The head of each run's report, oldest first."""
    heads, alike = [], defaultdict(list)
    for run in map(workspace.load, workspace.run_ids()):
        results = _results(workspace, run)
        heads.append(head := _head(workspace, run, results) | {"stages_done": results.done})
        kind = head["federation"], head["task"], head["method"], fingerprint(head["privacy"])
        alike[kind].append((head, _traits(run, head)))
    for group in alike.values():
        keys = _telling([traits for _, traits in group])
        for head, traits in group:
            head["differs"] = {key: traits.get(key) for key in keys}
    return heads


def compare_runs(workspace: Workspace, run_id: str, other: str) -> Report | None:
    """The change from `other` to this run at their ends, at the sites that both tested.

    It is paired where the test cases are the same. None if either run is unfinished, or if they
    share no task or no site.
    """
    old, new = (results_of(workspace, run) for run in (other, run_id))
    both = [s for s in new.plan.sites if old.at(old.done, [s]) and new.at(new.done, [s])]
    if not (old.complete and new.complete and both and old.task == new.task):
        return None
    before, after = old.test(old.done, both), new.test(new.done, both)
    return {
        "paired": after.pairs_with(before),
        "pooled": after.changes(before),
        "sites": {s: new.test(new.done, [s]).changes(old.test(old.done, [s])) for s in both},
    }


def results_of(workspace: Workspace, run_id: str) -> Results:
    return _results(workspace, workspace.load(workspace.find(run_id)))


def first_turn(report: Report, site: str) -> int:
    """The stage in which it joined or will join, in a report that has any stage."""
    return int(report["details"]["sites"][site]["history"]["turn"])


def _results(workspace: Workspace, run: Run) -> Results:
    try:
        return Results(run)
    except ValidationError as error:
        raise workspace.damaged(run.id) from error


def _traits(run: Run, head: Report) -> Report:
    """What may tell a run from others, the most telling first."""
    settings = flatten(run.settings)
    settings |= {key: value for key, value in ADDED_SETTINGS.items() if key not in settings}
    data = head["fingerprints"]["data"] if has_fingerprints(head) else None
    return {
        "change": run.change
        and "{action} {site}".format_map(run.change).strip() + " (worse)" * run.is_worse,
        **{key: value for key, value in settings.items() if key not in _LISTED_ANYWAY},
        "data": data and data[:6],
        "weights": run.sites[0].description["software"]["weights"][:6] if run.sites else None,
        "version": run.version,
    }


def _telling(traits: list[Report]) -> list[str]:
    """Each key that tells more of the runs apart than those before it."""
    keys: list[str] = []

    def kinds(by: list[str]) -> int:
        return len({fingerprint([each.get(key) for key in by]) for each in traits})

    for key in dict.fromkeys(key for each in traits for key in each):
        if kinds([*keys, key]) > kinds(keys):
            keys.append(key)
    return keys


def _head(workspace: Workspace, run: Run, results: Results) -> Report:
    sites, split = list(results.plan.sites.values()), run.settings.get("split", {})
    costs = _costs(run, results.plan)
    return {
        "run": run.id,
        "status": workspace.status(run),
        "created": run.began.isoformat(timespec="seconds"),
        "parent": run.parent,
        "change": run.change and change_of(run).model_dump(),
        "worse": run.is_worse,
        "federation": run.federation.get("name"),
        "synthetic": bool(run.federation.get("synthetic")) or any(s.synthetic for s in sites),
        "method": run.settings.get("method"),
        "task": results.task.name,
        "seed": run.settings.get("seed"),
        "fold": {"number": split["fold"], "of": split["folds"]} if split.get("folds") else None,
        "split_by_image": split_by_image(run.settings, sites),
        "privacy": guarantee(run.settings),
        "fingerprints": _fingerprints(results.plan),
        "stages_planned": len(results.plan.stages),
        "summary": results.summary()
        | OutOfFold([results]).summary()
        | (costs if results.complete else dict.fromkeys(costs)),
    }


def _lineage(workspace: Workspace, run: Run) -> list[Report]:
    """Oldest first. It ends at a run that was deleted."""
    known, line = workspace.run_ids(), [run]
    while line[-1].parent in known:
        line.append(workspace.load(str(line[-1].parent)))
    deleted = [{"run": line[-1].parent, "created": None, "change": None}] * bool(line[-1].parent)
    return deleted + [
        {
            "run": each.id,
            "created": each.began.isoformat(timespec="seconds"),
            "change": each.change and change_of(each).model_dump(),
        }
        for each in reversed(line)
    ]


def _period(plan: Plan, settings: Report, stage: int) -> Report:
    if not (start := plan.period(stage)):
        return {"period": None, "period_start": None}
    forms = {"year": "%Y", "quarter": f"%Y Q{(start.month + 2) // 3}", "month": "%Y-%m"}
    return {"period": start.strftime(forms[settings[PERIOD]]), "period_start": start.isoformat()}


def _fingerprints(plan: Plan) -> dict[str, str | None]:
    if not plan.sites:
        return {"data": None, "split": None}
    return {
        "data": fingerprint({name: site.content for name, site in plan.sites.items()}),
        "split": fingerprint({name: site.data for name, site in plan.sites.items()}),
    }


def _costs(run: Run, plan: Plan) -> Report:
    """A model that is carried from site to site counts once, and so does each adapter."""
    latest = set(plan.latest_turn(len(run.stages)).values())
    parts = [stage.training for stage in run.stages if stage.number in latest]
    adapters = run.stages[-1].training.get("adapters", {}) if run.stages else {}
    for site, stage in plan.latest_turn(len(run.stages)).items():
        parts += [run.stages[stage - 1].training] * (adapters.get(site, 1) - 1)
    stated = sum(sum(row.statement["bytes"].values()) for row in run.ledgers)
    others = plan.sites.keys() - {row.site for row in run.ledgers}
    carried = any(part.get("inherits") == "model" for part in parts)
    return {
        key: (max if carried else sum)([part.get(key, 0) for part in parts])
        for key in ("trainable_parameters", "active_parameters")
    } | {"bytes_sent": stated + sum(sum(_bytes_sent(run, plan.sites[n]).values()) for n in others)}


def _site(run: Run, site: Description) -> Report:
    return {
        "joined": site.joined.isoformat() if site.joined else None,
        "group": site.group,
        "cases": sum(site.splits.values()),
        "patients": site.patients - site.without_patient_id,
        "without_patient_id": site.without_patient_id,
        "split_by_image": split_by_image(run.settings, [site]),
        "loops": site.loops,
        "classes": site.classes,
        "splits": site.splits,
        "classes_by_split": {"train": site.train, "validation": site.validation, "test": site.test},
        "training_cases": site.training_cases,
        "given_splits": site.given_splits,
        "modalities": site.modalities,
        "fingerprint": site.data,
        "left_out": site.left_out,
        "min_class_size": site.min_class_size,
        "withheld": [label for label in site.classes if label not in site.taught],
        "sent": _bytes_sent(run, site),
    }


def _bytes_sent(run: Run, site: Description) -> dict[str, int]:
    """By kind: as the site's own ledger has them, or else its replies that are on record."""
    for ledger in (row for row in run.ledgers if row.site == site.site):
        return dict(ledger.statement["bytes"])
    kinds = _KINDS if guarantee(run.settings)["epsilon"] is None else _NOISY_KINDS
    rest = "losses and packaging" if any(row.figures for row in run.rounds) else "packaging"
    said = site.model_dump_json(exclude_unset=True)
    sent = Counter({"description and case counts": len(said.encode())})
    rounds = Counter[int]()
    for row in run.rounds:
        if row.site == site.site:
            rounds[row.stage] += row.reply_bytes
    if site.software.clip:
        width = 2 * site.software.shape.width + site.software.clip.width
        whole = 4 * width * (width + 1)  # Records without the size are from before the triangle.
        size = run.stages[0].calibration.get("alignment_bytes", whole) if run.stages else whole
        sent["statistics for zero-shot use"] = size * len(rounds)
    for stage in run.stages:
        tensors = stage.training["tensor_bytes"].get(site.site, {})
        for name, size in tensors.items():
            sent[kinds.get(name, name)] += size
        sent[rest] += rounds.pop(stage.number, 0) - sum(tensors.values())
        sent["validation sums"] += stage.calibration["reply_bytes"].get(site.site, 0)
    # Only a finished stage records which tensors its rounds held.
    sent["training in an unfinished turn"] = rounds.total()
    sent["test counts"] += sum(row.reply_bytes for row in run.metrics if row.site == site.site)
    return dict(+sent)


def _stage(run: Run, results: Results, stage: Stage) -> Report:
    plan, number = results.plan, stage.number
    joined, earlier = plan.joined(number), plan.scope(number - 1).classes
    waiting = [name for name in plan.sites if name not in joined]
    rounds = defaultdict(list)
    for row in run.rounds:
        if row.stage == number:
            rounds[row.number].append(row.figures)
    return {
        "site": None if plan.joint else plan.turns[number][0],
        "returning": plan.is_return(number),
        **_period(plan, run.settings, number),
        "cases": sum(plan.batch(number, name).cases for name in plan.turns[number]),
        "added_by": plan.updates.get(number),
        "scored": plan.is_scored(number),
        "new_classes": [name for name in plan.scope(number).classes if name not in earlier],
        "pooled": results.scores(number, joined),
        "waiting": results.scores(number, waiting) if waiting else None,
        "sites": {name: results.scores(number, [name]) for name in plan.sites},
        "validation": stage.calibration["scores"],
        "calibration": stage.calibration["chosen"],
        "leanings": {
            site: dict(zip(plan.scope(number).classes, mix, strict=True))
            for site, mix in stage.calibration.get("leanings", {}).items()
        },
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
    """A turn stores the cosines of its own with all that there were then, so the later of two
    prototypes has the cosine of both. After a return, the last stage stores them all.
    """
    if plan.has_returns(len(stages)):
        return stages[-1].training.get("prototypes")
    latest = plan.latest_turn(len(stages))
    blocks = {stage: stages[stage - 1].training["similarity"] for stage in latest.values()}
    if not blocks or None in blocks.values():
        return None
    rows = [(stage, row) for stage, block in blocks.items() for row in block]

    def cosine(*pair: int) -> Any:
        earlier, later = sorted(pair, key=lambda place: (rows[place][0], place))
        return rows[later][1][earlier]

    return {
        "labels": [
            [name, label]
            for name in latest
            for label in sorted(plan.batch(latest[name], name).train)
        ],
        "similarity": [[cosine(i, j) for j in range(len(rows))] for i in range(len(rows))],
    }
