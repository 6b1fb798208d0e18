"""Whether answers given with a probability of 80% are right 80% of the time."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedsim.metrics.intervals import Scores
from fedsim.protocol import CONFIDENCE_BINS, Confidence
from fedsim.statistics.bins import merged

SMALLEST_PROBABILITY = 1e-4
"""In a log loss, so that one confident mistake cannot decide it."""


def confidence_bins(
    top: NDArray[Any], correct: NDArray[Any], patients: NDArray[Any], floor: int = 1
) -> list[Confidence]:
    """From each case's highest probability, and whether that answer was right.

    Bins with fewer than `floor` of the cases' `patients` are merged, into that of their mean.
    """
    bins = (top * CONFIDENCE_BINS).astype(int).clip(max=CONFIDENCE_BINS - 1)
    for group in merged(bins, patients, floor):
        own = bins[group]
        bins[group] = np.clip(int(top[group].mean() * CONFIDENCE_BINS), own.min(), own.max())
    return [
        Confidence(
            cases=int(members.sum()),
            correct=int(correct[members].sum()),
            probability=round(float(top[members].sum()), 4),
        )
        for members in (bins == index for index in range(CONFIDENCE_BINS))
    ]


def reliability(parts: Sequence[Sequence[Confidence]]) -> list[Scores]:
    return [
        {
            "low": index / CONFIDENCE_BINS,
            "high": (index + 1) / CONFIDENCE_BINS,
            "n": n,
            "confidence": sum(each.probability for each in bins) / n,
            "accuracy": sum(each.correct for each in bins) / n,
        }
        for index, bins in enumerate(zip(*parts, strict=True))
        if (n := sum(each.cases for each in bins))
    ]


def calibration_error(bins: Sequence[Scores]) -> float | None:
    gaps = [abs(each["confidence"] - each["accuracy"]) for each in bins]
    return float(np.average(gaps, weights=[each["n"] for each in bins])) if bins else None
