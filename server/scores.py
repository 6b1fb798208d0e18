"""Scores of the test counts that one site sent, or several together. Nothing here imports torch."""

from collections.abc import Mapping, Sequence
from typing import Any

from fedsim.metrics import classification, segmentation
from fedsim.protocol import Description, Evaluation, MaskEvaluation, Tested

Scores = dict[str, Any]

MAIN_SCORE = {"classification": "accuracy", "segmentation": "dice"}


def parse_counts(task: str, counts: Mapping[str, Any]) -> Tested:
    return (MaskEvaluation if task == "segmentation" else Evaluation).model_validate(counts)


def task_scores(task: str, results: Sequence[Tested]) -> Scores:
    if task == "segmentation":
        return _mask_scores([r.structures for r in results if isinstance(r, MaskEvaluation)])
    return _class_scores([r.confusion for r in results if isinstance(r, Evaluation)])


def model_scores(results: Sequence[tuple[Description, Tested]]) -> Scores:
    """What every task has, each as a share of the test cases of the sites that gave it."""

    def share(counts: Sequence[float | None]) -> float | None:
        given = [(c, site) for c, (site, _) in zip(counts, results, strict=True) if c is not None]
        cases = sum(site.splits["test"] for _, site in given)
        return sum(count for count, _ in given) / cases if cases else None

    at_home = [r.routed.get(site.site, 0) if r.routed else None for site, r in results]
    in_group = [
        r.routed_groups.get(site.group, 0) if site.group and r.routed_groups else None
        for site, r in results
    ]
    return {
        "n": sum(site.splits["test"] for site, _ in results),
        "router_accuracy": share(at_home),
        "group_router_accuracy": share(in_group),
        "unfamiliar": share([result.unfamiliar for _, result in results]),
        "clip_cosine": share([result.clip_cosine for _, result in results]),
    }


def headline(task: str, results: Sequence[Tested]) -> str:
    scores = task_scores(task, results)
    if scores[MAIN_SCORE[task]] is None:
        return "done, no test case yet"
    if task == "segmentation":
        return "Dice {dice:.1%} on the sites so far".format_map(scores)
    text = "accuracy {accuracy:.1%}, balanced {balanced_accuracy:.1%}, on the sites so far"
    return text.format_map(scores)


def _class_scores(tables: Sequence[classification.Confusion]) -> Scores:
    together = classification.pooled(tables)
    answers = {
        "": together,
        "majority_": classification.always_largest(together),
        "site_majority_": classification.pooled(map(classification.always_largest, tables)),
    }
    return {
        f"{prefix}{score.__name__}": score(table)
        for prefix, table in answers.items()
        for score in (classification.accuracy, classification.balanced_accuracy)
    }


def _mask_scores(tables: Sequence[segmentation.Overlaps]) -> Scores:
    def scores(table: segmentation.Overlaps) -> Scores:
        return {
            "dice": segmentation.dice(table),
            "false_alarm_rate": segmentation.false_alarm_rate(table),
        }

    together = segmentation.pooled(tables)
    return scores(together) | {
        "structures": {
            name: scores({name: overlap}) | {"present": overlap.present, "absent": overlap.absent}
            for name, overlap in together.items()
        }
    }
