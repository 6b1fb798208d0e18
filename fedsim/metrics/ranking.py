"""How well a probability ranks positives above negatives, from histograms that add up."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, logit

from fedsim.metrics.intervals import FEWEST_PATIENTS, Interval, exact_interval
from fedsim.protocol import BINS, Histogram, Ranking

# Even in asinh(logit): fine near one half, and still distinct where a model is very sure.
EDGES = np.concatenate([[0.0], expit(np.sinh(np.linspace(-4.0, 3.5, BINS - 1)))])
"""The lowest probability in each bin."""

_Z = 1.959964


def histogram(probabilities: NDArray[Any]) -> Histogram:
    bins = np.searchsorted(EDGES, probabilities, side="right") - 1
    return dict(sorted(Counter(bins.clip(min=0).tolist()).items()))


def ranking(probabilities: NDArray[Any], positive: NDArray[Any]) -> Ranking:
    return Ranking(
        positive=histogram(probabilities[positive]), negative=histogram(probabilities[~positive])
    )


def summed(histograms: Iterable[Histogram]) -> NDArray[np.int64]:
    counts = np.zeros(BINS, dtype=np.int64)
    for each in histograms:
        counts[list(each)] += np.fromiter(each.values(), np.int64)
    return counts


class Area(NamedTuple):
    """An AUROC with its standard error over cases, and the size of its smaller side."""

    value: float
    error: float
    fewest: int

    def interval(self, cases_per_patient: float) -> Interval | None:
        """On the logit scale, as if all of a patient's cases were alike."""
        if self.fewest < FEWEST_PATIENTS:  # So few cases say next to nothing of their spread.
            return None
        if self.error < 1e-9 or not 0 < self.value < 1:
            return exact_interval(self.value, max(self.fewest / cases_per_patient, 1))
        half = _Z * self.error * math.sqrt(cases_per_patient) / (self.value * (1 - self.value))
        return [float(expit(logit(self.value) + side * half)) for side in (-1, 1)]

    @classmethod
    def mean(cls, areas: list[Self]) -> Self | None:
        """The mean of the errors bounds the error of the mean, whatever their correlation."""
        if not areas:
            return None
        values, errors, fewest = zip(*areas, strict=True)
        return cls(float(np.mean(values)), float(np.mean(errors)), min(fewest))


class Curve:
    def __init__(self, parts: Iterable[Ranking]) -> None:
        rankings = list(parts)
        self.positive = summed(part.positive for part in rankings)
        self.negative = summed(part.negative for part in rankings)

    def area(self) -> Area | None:
        """With DeLong's error. Cases in one bin count as tied."""
        ups, downs = int(self.positive.sum()), int(self.negative.sum())
        if not (ups and downs):
            return None
        beaten = (self.negative.cumsum() - self.negative / 2) / downs
        beating = 1 - (self.positive.cumsum() - self.positive / 2) / ups
        value = float(self.positive @ beaten / ups)
        variance = self.positive @ (beaten - value) ** 2 / (ups * max(ups - 1, 1))
        variance += self.negative @ (beating - value) ** 2 / (downs * max(downs - 1, 1))
        return Area(value, math.sqrt(variance), min(ups, downs))

    def points(self) -> list[list[float]] | None:
        """The ROC's corners, as false and true positive rates."""
        if self.area() is None:
            return None
        steps = np.stack([self.negative, self.positive], axis=1)[::-1]
        steps = steps[steps.any(axis=1)]
        turns = steps[:-1, 0] * steps[1:, 1] != steps[:-1, 1] * steps[1:, 0]
        rates = (steps.cumsum(axis=0) / steps.sum(axis=0))[np.append(turns, True)]
        return [[0.0, 0.0], *rates.round(5).tolist()]
