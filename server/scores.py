"""Scores of the test counts that one site sent, or several together. Nothing here imports torch."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from fedsim.metrics.class_scores import ClassScores
from fedsim.metrics.intervals import Scores, change, found
from fedsim.metrics.mask_scores import MaskScores
from fedsim.metrics.screening import Threshold
from fedsim.protocol import Description, Evaluation, MaskEvaluation

Result = Evaluation | MaskEvaluation

MAIN_SCORE = {"classification": "accuracy", "segmentation": "dice"}


def parse_counts(task: str, counts: Mapping[str, Any]) -> Result:
    return (MaskEvaluation if task == "segmentation" else Evaluation).model_validate(counts)


def scorer(task: str, parts: Sequence[Any]) -> ClassScores | MaskScores:
    return (MaskScores if task == "segmentation" else ClassScores)(parts)


def main_score(task: str, results: Sequence[Result]) -> float | None:
    return found(scorer(task, results).series()[MAIN_SCORE[task]])


def model_scores(results: Sequence[tuple[Description, Result]]) -> Scores:
    """What every task has, each as a share of the test cases of the sites that gave it."""

    def share(counts: Sequence[float | None]) -> float | None:
        given = [(c, r.cases) for c, (_, r) in zip(counts, results, strict=True) if c is not None]
        cases = sum(cases for _, cases in given)
        return sum(count for count, _ in given) / cases if cases else None

    at_home = [r.routed.get(site.site, 0) if r.routed else None for site, r in results]
    in_group = [
        r.routed_groups.get(site.group, 0) if site.group and r.routed_groups else None
        for site, r in results
    ]
    return {
        "router_accuracy": share(at_home),
        "group_router_accuracy": share(in_group),
        "unfamiliar": share([result.unfamiliar for _, result in results]),
        "clip_cosine": share([result.clip_cosine for _, result in results]),
    }


def details(
    task: str, results: Sequence[Result], columns: Sequence[str], threshold: Threshold | None
) -> Scores:
    routing = sum((Counter(result.routed) for result in results), Counter[str]())
    return scorer(task, results).details(threshold) | {
        "subgroups": {name: _subgroups(task, results, name, threshold) for name in columns},
        "routing": dict(sorted(routing.items())),
    }


def changes(task: str, before: Sequence[Result], after: Sequence[Result]) -> Scores:
    """Between two sets of results for the same test cases."""
    old, new = scorer(task, before), scorer(task, after)
    earlier = old.series()
    return {name: change(earlier[name], now, new.patients) for name, now in new.series().items()}


def headline(task: str, results: Sequence[Result]) -> str:
    scores = {name: found(series) for name, series in scorer(task, results).series().items()}
    if scores[MAIN_SCORE[task]] is None:
        return "done, no test case yet"
    if task == "segmentation":
        return "Dice {dice:.1%} on the sites so far".format_map(scores)
    text = "accuracy {accuracy:.1%}, balanced {balanced_accuracy:.1%}, on the sites so far"
    return text.format_map(scores)


def _subgroups(
    task: str, results: Sequence[Result], column: str, threshold: Threshold | None
) -> Scores:
    parts = defaultdict(list)
    for result in results:
        for value, counts in result.subgroups.get(column, {}).items():
            parts[value].append(counts)
    groups = {value: scorer(task, parts[value]) for value in sorted(parts)}
    return {
        "groups": {value: own.overall() | own.details(threshold) for value, own in groups.items()},
        "withheld": sum(r.cases for r in results) - sum(own.cases for own in groups.values()),
    }
