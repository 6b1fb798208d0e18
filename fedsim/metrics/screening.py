"""Missed cancers and false alarms, patient by patient, at a threshold from validation data."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from fedsim.metrics.intervals import FEWEST_PATIENTS, Scores, exact_interval, explained
from fedsim.metrics.ranking import EDGES, Curve, summed
from fedsim.protocol import Histogram, Ranking


class Threshold(NamedTuple):
    target: float
    bin: int | None
    """The lowest that is flagged. None if there were too few patients to choose by."""
    patients: int


def choose_threshold(validation: Iterable[Histogram], target: float) -> Threshold:
    """The highest that flags at least `target` of the positive validation patients."""
    flagged = summed(validation)[::-1].cumsum()[::-1]
    if (patients := int(flagged[0])) < FEWEST_PATIENTS:
        return Threshold(target, None, patients)
    return Threshold(target, int(np.flatnonzero(flagged / patients >= target)[-1]), patients)


def screening(parts: Iterable[Ranking], threshold: Threshold) -> Scores:
    curve = Curve(parts)
    area, ups, downs = curve.area(), int(curve.positive.sum()), int(curve.negative.sum())
    scores: Scores = {
        "target_sensitivity": threshold.target,
        "positive": ups,
        "negative": downs,
        "auroc": area and area.value,
        "roc": curve.points(),
    }
    shares = dict.fromkeys(("sensitivity", "specificity", "ppv", "npv"), (0, 0))
    if threshold.bin is None:
        scores |= dict.fromkeys(("threshold", "missed", "false_alarms"))
        reason = (
            f"Choosing a threshold needs {FEWEST_PATIENTS} positive validation patients, and the "
            f"sites so far have {threshold.patients}."
        )
        reasons = dict.fromkeys(("threshold", "missed", "false_alarms", *shares), reason)
    else:
        missed = int(curve.positive[: threshold.bin].sum())
        alarms = int(curve.negative[threshold.bin :].sum())
        scores |= {
            "threshold": float(EDGES[threshold.bin]),
            "missed": missed,
            "false_alarms": alarms,
        }
        shares = {
            "sensitivity": (ups - missed, ups),
            "specificity": (downs - alarms, downs),
            "ppv": (ups - missed, ups - missed + alarms),
            "npv": (downs - alarms, downs - alarms + missed),
        }
        reasons = {
            "sensitivity": "No test patient is positive.",
            "specificity": "No test patient is negative.",
            "ppv": "No patient was flagged.",
            "npv": "Every patient was flagged.",
        }
    scores |= {name: hits / n if n else None for name, (hits, n) in shares.items()}
    scores["intervals"] = {"auroc": area and area.interval(1)} | {
        name: exact_interval(hits / n, n) if n else None for name, (hits, n) in shares.items()
    }
    reasons["auroc"] = "AUROC needs both positive and negative test patients."
    return explained(scores | {"undefined": {}}, reasons)
