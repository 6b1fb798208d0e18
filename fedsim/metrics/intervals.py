"""95% intervals from resampling patients, which sites do on their own and the server adds up.

A series is a float array [1 + RESAMPLES]: a quantity as it was found, and then in each draw. It
holds NaN where the quantity is undefined.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaincinv

from fedsim.protocol import RESAMPLES

Series = NDArray[np.float64]
Interval = list[float]
Scores = dict[str, Any]

FEWEST_PATIENTS = 5
_TAIL = 0.025


def resample(values: NDArray[Any], patients: NDArray[Any], seed: int) -> NDArray[np.float64]:
    """The sums [k, RESAMPLES] of `values` [n, k] when `patients` [n] are drawn with replacement."""
    names, owners = np.unique(patients, return_inverse=True)
    sums, count = np.zeros((len(names), values.shape[1])), len(names)
    np.add.at(sums, owners, values)
    generator = np.random.default_rng(seed)
    times = (
        np.bincount(generator.integers(max(count, 1), size=count), minlength=count)
        for _ in range(RESAMPLES)
    )
    return np.stack([drawn @ sums for drawn in times], axis=1)


def ratio(part: Series, whole: Series) -> Series:
    return np.where(whole > 0, part / np.where(whole > 0, whole, 1), np.nan)


def defined_mean(rows: Series) -> Series:
    """Over the first axis, of the entries that are not NaN."""
    return ratio(np.nansum(rows, axis=0), np.isfinite(rows).sum(axis=0))


def found(series: Series) -> float | None:
    return None if np.isnan(series[0]) else float(series[0])


def exact_interval(share: float, trials: float) -> Interval:
    """Clopper and Pearson's."""
    hits, misses = share * trials, (1 - share) * trials
    return [
        float(betaincinv(hits, misses + 1, _TAIL)) if hits else 0.0,
        float(betaincinv(hits + 1, misses, 1 - _TAIL)) if misses else 1.0,
    ]


def estimates(series: dict[str, tuple[Series, float]], patients: int) -> Scores:
    """Each share with its interval. The second of a pair is how many patients it rests on."""
    scores = {name: found(each) for name, (each, _) in series.items()}
    intervals: dict[str, Interval | None] = dict.fromkeys(series)
    if patients < FEWEST_PATIENTS:
        return scores | {"intervals": intervals, "undefined": {"intervals": _too_few(patients)}}
    for name, (each, trials) in series.items():
        if (score := scores[name]) is not None:
            middle = _middle(each)
            spread = middle is not None and middle[1] - middle[0] > 1e-12
            intervals[name] = middle if spread else exact_interval(score, trials)
    return scores | {"intervals": intervals, "undefined": {}}


def explained(scores: Scores, reasons: dict[str, str]) -> Scores:
    """With the reason for each of these scores that is None."""
    missing = {name: reason for name, reason in reasons.items() if scores[name] is None}
    return scores | {"undefined": scores["undefined"] | missing}


def change(before: Series, after: Series, patients: int) -> Scores:
    """Both series must come from the same draws of the same patients."""
    difference = found(after - before)
    enough = difference is not None and patients >= FEWEST_PATIENTS
    interval = _middle(after - before) if enough else None
    return {
        "before": found(before),
        "after": found(after),
        "difference": difference,
        "interval": interval,
        "verdict": interval and _verdict(*interval),
    }


def _verdict(low: float, high: float) -> str:
    return "better" if low > 1e-12 else "worse" if high < -1e-12 else "noise"


def _middle(series: Series) -> Interval | None:
    draws = series[1:][np.isfinite(series[1:])]
    return np.quantile(draws, [_TAIL, 1 - _TAIL]).tolist() if len(draws) else None


def _too_few(patients: int) -> str:
    return f"An interval needs {FEWEST_PATIENTS} test patients, and this rests on {patients}."
