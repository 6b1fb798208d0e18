"""How well a probability ranks positives above negatives, from histograms that add up."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from fedsim.metrics.intervals import UNDEFINED, Estimate, bounded_interval
from fedsim.protocol import BINS, Histogram, Ranking

# Even in asinh(logit): fine near one half, and still distinct where a model is very sure.
EDGES = np.concatenate([[0.0], expit(np.sinh(np.linspace(-4.0, 3.5, BINS - 1)))])
"""The lowest probability in each bin."""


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


class Curve:
    def __init__(self, parts: Iterable[Ranking]) -> None:
        rankings = list(parts)
        self.positive = summed(part.positive for part in rankings)
        self.negative = summed(part.negative for part in rankings)

    def area(self, patients: tuple[float, float] | None = None) -> Estimate:
        """With DeLong's variance, for so many positive and negative patients, or one a case.

        Cases in one bin count as tied.
        """
        ups, downs = int(self.positive.sum()), int(self.negative.sum())
        if not (ups and downs):
            return UNDEFINED
        beaten = (self.negative.cumsum() - self.negative / 2) / downs
        beating = 1 - (self.positive.cumsum() - self.positive / 2) / ups
        value = float(self.positive @ beaten / ups)
        sides = patients or (ups, downs)
        variance = self.positive @ (beaten - value) ** 2 / (ups * sides[0])
        variance += self.negative @ (beating - value) ** 2 / (downs * sides[1])
        return Estimate(value, bounded_interval(value, float(variance), min(sides)))

    def points(self) -> list[list[float]] | None:
        """The ROC's corners, as false and true positive rates."""
        if not (self.positive.any() and self.negative.any()):
            return None
        steps = np.stack([self.negative, self.positive], axis=1)[::-1]
        steps = steps[steps.any(axis=1)]
        turns = steps[:-1, 0] * steps[1:, 1] != steps[:-1, 1] * steps[1:, 0]
        rates = (steps.cumsum(axis=0) / steps.sum(axis=0))[np.append(turns, True)]
        return [[0.0, 0.0], *rates.round(5).tolist()]
