"""Compare methods over repeated runs."""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean, stdev
from typing import NamedTuple

from scipy.special import ndtr, ndtri, stdtr, stdtrit

from fedsim.metrics.intervals import Interval


class Spread(NamedTuple):
    mean: float | None
    deviation: float | None
    """The sample standard deviation, which needs two values."""
    n: int


class Paired(NamedTuple):
    difference: float | None
    interval: Interval | None
    p: float | None
    n: int


def spread(values: Iterable[float | None]) -> Spread:
    """Of those that are defined."""
    given = [value for value in values if value is not None]
    return Spread(fmean(given) if given else None, stdev(given) if given[1:] else None, len(given))


def paired_test(pairs: Iterable[tuple[float | None, float | None]]) -> Paired:
    """A two-sided t-test of the second of each pair minus the first, with a 95% interval.

    Differences that are all alike give no estimate of the noise, and so no test.
    """
    mean, deviation, n = spread(b - a for a, b in pairs if a is not None and b is not None)
    if mean is None or deviation is None or deviation < 1e-12:
        return Paired(mean, None, None, n)
    error = deviation / math.sqrt(n)
    half = float(stdtrit(n - 1, 0.975)) * error
    return Paired(mean, [mean - half, mean + half], 2 * float(stdtr(n - 1, -abs(mean) / error)), n)


def p_of_interval(difference: float, interval: Interval) -> float | None:
    """The two-sided p that is 0.05 where a 95% interval ends at zero, by the normal curve."""
    reach = abs(difference - interval[difference < 0])
    return 2 * float(ndtr(ndtri(0.025) * abs(difference) / reach)) if reach > 1e-12 else None


def holm(ps: Sequence[float | None]) -> list[float | None]:
    """Holm's correction, over the tests that could be made."""
    ranked = sorted((p, index) for index, p in enumerate(ps) if p is not None)
    corrected: list[float | None] = [None] * len(ps)
    highest = 0.0
    for rank, (p, index) in enumerate(ranked):
        highest = max(highest, (len(ranked) - rank) * p)
        corrected[index] = min(highest, 1.0)
    return corrected
