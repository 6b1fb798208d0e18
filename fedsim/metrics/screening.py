"""Missed cancers and false alarms, patient by patient, at a threshold from validation data."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from fedsim.metrics.intervals import NOT_SENT, UNDEFINED, Scores, exact, reported
from fedsim.metrics.ranking import EDGES, Curve, summed
from fedsim.protocol import Flagged, Histogram, Ranking

FEWEST_POSITIVES = 5
"""Among the validation patients, to choose a threshold by."""


class Threshold(NamedTuple):
    target: float
    bin: int | None
    """The lowest that is flagged. None if there were too few patients to choose by."""
    patients: int
    too_noisy: bool = False


def choose_threshold(validation: Iterable[Histogram], target: float) -> Threshold:
    """The highest that flags at least `target` of the positive validation patients."""
    flagged = summed(validation)[::-1].cumsum()[::-1]
    if (patients := int(flagged[0])) < FEWEST_POSITIVES:
        return Threshold(target, None, patients)
    return Threshold(target, int(np.flatnonzero(flagged / patients >= target)[-1]), patients)


def threshold_text(probability: float) -> str:
    """Two digits would round one that is near 1 up to 1."""
    return f"{probability:.2g}" if probability < 0.99 else f"1 - {1 - probability:.2g}"


def screening(
    parts: Iterable[Ranking],
    threshold: Threshold,
    unit: str = "patients",
    sides: Sequence[Flagged] = (),
    noise: float = 0.0,
) -> Scores:
    """Without `sides`, the rankings tell them. Tallies have `noise`, and no rankings."""
    curve = Curve(parts)
    at = threshold.bin or 0
    missed, found = int(curve.positive[:at].sum()), int(curve.positive[at:].sum())
    cleared, alarms = int(curve.negative[:at].sum()), int(curve.negative[at:].sum())
    if sides:
        rows = [(each.found, each.missed, each.false_alarms, each.cleared) for each in sides]
        found, missed, alarms, cleared = map(sum, zip(*rows, strict=True))
    ups, downs = found + missed, alarms + cleared
    reasons = {
        "sensitivity": f"None of the test {unit} is positive.",
        "specificity": f"None of the test {unit} is negative.",
        "ppv": f"None of the test {unit} was flagged.",
        "npv": f"None of the test {unit} was cleared.",
    }
    counts: Scores = dict.fromkeys(("threshold", "missed", "false_alarms"))
    estimates, unchosen = dict.fromkeys(reasons, UNDEFINED), {}
    if threshold.bin is None:
        reason = (
            f"Choosing a threshold needs {FEWEST_POSITIVES} positive validation {unit}, and the "
            f"sites so far have {threshold.patients}."
        )
        if threshold.too_noisy:
            reason = (
                f"The counts of positive validation {unit} are too rough to choose a threshold by. "
                "A hospital that finishes a private model chooses its own."
            )
        reasons, unchosen = dict.fromkeys(reasons, reason), dict.fromkeys(counts, reason)
    else:
        counts |= {"threshold": float(EDGES[threshold.bin]), "missed": missed}
        counts["false_alarms"] = alarms
        estimates = {
            "sensitivity": exact(found, ups, noise),
            "specificity": exact(cleared, downs, noise),
            "ppv": exact(found, found + alarms, noise),
            "npv": exact(cleared, cleared + missed, noise),
        }
    reasons["auroc"] = f"AUROC needs both positive and negative test {unit}."
    if noise:
        reasons["auroc"] = NOT_SENT
    scores = reported(estimates | {"auroc": curve.area()}, reasons, ups + downs, unit)
    return {
        "target_sensitivity": threshold.target,
        "unit": unit,
        "positive": ups,
        "negative": downs,
        **counts,
        **scores,
        "undefined": scores["undefined"] | unchosen,
        "roc": curve.points(),
    }
