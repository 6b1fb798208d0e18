"""How well a probability ranks positives above negatives, from histograms that add up."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from fedsim.metrics.intervals import UNDEFINED, Estimate, bounded_interval
from fedsim.protocol import BINS, Histogram, Ranking
from fedsim.statistics.bins import Bins, lowered, merged

# Even in asinh(logit): fine near one half, and still distinct where a model is very sure.
EDGES = np.concatenate([[0.0], expit(np.sinh(np.linspace(-4.0, 3.5, BINS - 1)))])
"""The lowest probability in each bin."""
Groups = list[NDArray[np.intp]]


def histogram(probabilities: NDArray[Any]) -> Histogram:
    return _counted(_bins(probabilities))


def lowered_histogram(probabilities: NDArray[Any], floor: int) -> Histogram:
    """Of patients. A threshold that flags a share of it flags at least that share of them."""
    return _counted(lowered(_bins(probabilities), np.arange(len(probabilities)), floor))


def spread_out(lowered: Histogram) -> Histogram:
    """A `lowered_histogram`, with each merged bin's patients evenly spaced up to the next bin."""
    starts = sorted(lowered)
    spans = zip(starts, [*starts[1:], *starts[-1:]], strict=True)
    each = [np.linspace(low, high, lowered[low], endpoint=False) for low, high in spans]
    return _counted(np.concatenate([[], *each]).astype(np.int64))


def ranking(
    probabilities: NDArray[Any], positive: NDArray[Any], patients: NDArray[Any], floor: int = 1
) -> Ranking:
    """On each side, a bin has at least `floor` of the cases' `patients`, or is the only one."""
    bins = _bins(probabilities)
    ups, downs = bins[positive], bins[~positive]
    if floor > 1:
        # Each side is merged from the end where it meets the other, which is where detail counts.
        high, low = (
            merged(ups, patients[positive], floor),
            merged(-downs, patients[~positive], floor),
        )
        if len(high) < len(low):  # The coarser side comes last, with more places to choose from.
            downs, ups = _placed_in_turn(downs, low, ups, high)
        else:
            ups, downs = _placed_in_turn(ups, high, downs, low)
    return Ranking(positive=_counted(ups), negative=_counted(downs))


def _bins(probabilities: NDArray[Any]) -> Bins:
    return (np.searchsorted(EDGES, probabilities, side="right") - 1).clip(min=0)


def _counted(bins: Bins) -> Histogram:
    return dict(sorted(Counter(bins.tolist()).items()))


def _placed_in_turn(
    first: Bins, first_groups: Groups, second: Bins, second_groups: Groups
) -> tuple[Bins, Bins]:
    moved = _placed(first, first_groups, _beaten(second)[first], _beaten(second))
    return moved, _placed(second, second_groups, _beaten(first)[second], _beaten(moved))


def _beaten(others: Bins) -> NDArray[np.float64]:
    """For each bin, how many of the `others` lie below it. A tie counts half."""
    counts = np.bincount(others, minlength=BINS)
    return np.asarray(counts.cumsum() - counts / 2)


def _placed(bins: Bins, groups: Groups, had: NDArray[Any], gets: NDArray[Any]) -> Bins:
    """Each group in the bin of its range where it beats as many of the other side as it `had`.

    That keeps the area, which a mean would raise: it pulls the few hard cases towards the easy
    ones. What one group misses, the next makes up. Among equal bins the nearest to the mean wins.
    """
    moved, owed = bins.copy(), 0.0
    for members in groups:
        own, owed = bins[members], owed + had[members].sum()
        places = np.arange(own.min(), own.max() + 1)
        gaps = np.abs(len(own) * gets[places] - owed)
        moved[members] = best = places[np.lexsort((np.abs(places - own.mean()), gaps))[0]]
        owed -= len(own) * gets[best]
    return moved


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
