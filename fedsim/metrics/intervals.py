"""95% intervals for scores between 0 and 1, and the form in which a report gives them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.special import betaincinv

Interval = list[float]
Scores = dict[str, Any]

FEWEST_PATIENTS = 10
FEWEST_OF_A_CLASS = 5
"""Test patients, for a class to count in a site's score."""
NOT_SENT = "The hospitals did not send what this needs, to protect their patients."
_TAIL = 0.025


class Estimate(NamedTuple):
    value: float | None
    interval: Interval | None


UNDEFINED = Estimate(None, None)


def bounded_interval(mean: float, variance: float, patients: float) -> Interval:
    """For a mean over `patients` values in 0 to 1, where `variance` is that of the mean.

    Few patients may hide a kind that fails, or one that succeeds. So each bound adds one patient
    at 0 or at 1, and is a quantile of the Beta with the moments of the randomly weighted mean.
    Where all values are 0 or 1, that is Clopper and Pearson's interval.
    """
    among = min(variance * patients, mean * (1 - mean))

    def bound(added: float, quantile: float) -> float:
        centre = (patients * mean + added) / (patients + 1)
        if abs(mean - added) < 1e-12:
            return added
        squares = patients * (among + (mean - centre) ** 2) + (added - centre) ** 2
        size = centre * (1 - centre) * (patients + 1) * (patients + 2) / squares - 1
        return float(betaincinv(size * centre, size * (1 - centre), quantile))

    return [bound(0.0, _TAIL), bound(1.0, 1 - _TAIL)]


def exact_interval(share: float, trials: float) -> Interval:
    """Clopper and Pearson's."""
    return bounded_interval(share, share * (1 - share) / trials, trials)


def exact(hits: float, trials: float, noise: float = 0.0) -> Estimate:
    """`noise` is the variance that was added to the count of hits, and to that of the rest."""
    if not trials:
        return UNDEFINED
    doubt = 1 + noise**0.5
    smooth = (hits + doubt) / (trials + 2 * doubt)
    blur = noise * (smooth**2 + (1 - smooth) ** 2) / (smooth * (1 - smooth) * trials)
    return Estimate(hits / trials, exact_interval(hits / trials, trials / (1 + blur)))


def mean_of(parts: Sequence[Estimate], inflation: float = 1.0) -> Estimate:
    """The mean of those that are defined. Their distances to each bound add up in squares.

    `inflation` multiplies the squares: 1 for independent parts, their number for parts that
    always err together.
    """
    if not (given := [part for part in parts if part.value is not None]):
        return UNDEFINED
    values = np.array([part.value for part in given])
    mean = float(values.mean())
    if not all(part.interval for part in given):
        return Estimate(mean, None)
    gaps = np.abs(np.array([part.interval for part in given]) - values[:, None])
    below, above = np.minimum(np.sqrt(inflation * (gaps**2).sum(0)), gaps.sum(0)) / len(given)
    return Estimate(mean, [mean - float(below), mean + float(above)])


def unit_of(cases: int, without_id: float, units: int) -> str:
    """What to call the `units` that were drawn, if so many of the `cases` have no patient id."""
    if not without_id:
        return "patients"
    if without_id < cases:
        return "patients or images"
    return "images" if units == cases else "studies or images"


def reported(
    estimates: Mapping[str, Estimate], reasons: Mapping[str, str], units: int, unit: str
) -> Scores:
    """With `intervals`, and in `undefined` the reason for whatever is None."""
    enough = units >= FEWEST_PATIENTS
    undefined = {name: reasons[name] for name, each in estimates.items() if each.value is None}
    if not enough:
        undefined["intervals"] = (
            f"An interval needs {FEWEST_PATIENTS} test {unit}, and this rests on {units}."
        )
    return {name: each.value for name, each in estimates.items()} | {
        "intervals": {name: each.interval if enough else None for name, each in estimates.items()},
        "undefined": undefined,
    }


def estimate_in(scores: Scores, name: str) -> Estimate:
    return Estimate(scores[name], scores["intervals"][name])
