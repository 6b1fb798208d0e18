"""Whether a batch of images has moved away from the sites that a model knows.

One image says little: its distance from a site is mostly its own. But a changed scanner moves every
image the same way. So each image's gap from the sites is scaled to length 1, in the metric of
`familiarity`, and the *shift* is the mean cosine between the gaps of two different patients. It is
0 for a site's own images, however many each patient has, and 1 if all have moved far together.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import nnls
from scipy.special import stdtrit

from fedsim.tensors import Tensors

Floats = NDArray[np.float64]
Verdict = Literal["changed", "unclear", "familiar"]

FALSE_ALARM_RATE = 0.05
FEWEST_PATIENTS = 5
MOST_UNFAMILIAR = 0.25
"""Clearly more images that are flagged one by one are a change too, if each goes its own way."""
_OTHER_PATIENTS = 0.015
"""The shift that another mix of patients and classes may bring at the same scanner."""
_MOST_OF_ONE_PATIENT = 30
_HEAVY = 1e4


class Shift(NamedTuple):
    value: float
    interval: list[float]
    """The truth lies under its lower end at most as often as `FALSE_ALARM_RATE`."""
    limit: float
    """What is put down to other patients, and to the error of the sites' own means."""
    sites: list[float]
    """The mixture of the sites that lies nearest."""

    @property
    def verdict(self) -> Verdict:
        if self.interval[0] > self.limit:
            return "changed"
        return "unclear" if self.value > self.limit else "familiar"


def measure_shift(
    solution: Tensors,
    taught: Sequence[float],
    styles: NDArray[Any],
    patients: NDArray[Any],
    *,
    named: bool = True,
) -> Shift:
    """Of `styles` [n, features] of at least `FEWEST_PATIENTS` `patients` [n], who count alike.

    `solution` is that of `solve_familiarity`, and `taught` the patients behind each of its means.
    Unless all patients are `named`, one may hide behind several. Rows are in order of file name.
    """
    points, centres = _whitened(solution, styles), _whitened(solution, solution["means"].numpy())
    owners = np.unique(patients, return_inverse=True)[1]
    weights, n = 1 / np.bincount(owners)[owners], int(owners.max()) + 1
    mixture = _nearest_mixture(centres, weights @ points / n)
    gaps = points - mixture @ centres
    gaps /= np.linalg.norm(gaps, axis=1, keepdims=True).clip(min=1e-12)
    own = np.zeros((n, gaps.shape[1]))
    np.add.at(own, owners, gaps * weights[:, None])
    with_others = own @ own.sum(0) - (own**2).sum(1)
    value = float(with_others.sum()) / (n * (n - 1))
    without_each = (with_others.sum() - 2 * with_others) / ((n - 1) * (n - 2))
    reach = float(stdtrit(n - 1, 1 - FALSE_ALARM_RATE) * np.sqrt((n - 1) * without_each.var()))
    limit = _OTHER_PATIENTS + float(mixture**2 @ (1 / np.array(taught).clip(min=1)))
    if not named:
        limit += _hidden_patients(gaps, owners, value)
    return Shift(value, [value - reach, value + reach], limit, mixture.tolist())


def _hidden_patients(gaps: Floats, owners: NDArray[Any], shift: float) -> float:
    """What images of one patient may add to the `shift`, if neighbouring files show signs of them.

    A scanner makes all images alike, and a patient only those that were saved one after another.
    """
    cosines = (gaps[1:] * gaps[:-1]).sum(1)[owners[1:] != owners[:-1]]
    excess = float(cosines.mean()) - shift
    is_clear = excess > 2 * cosines.std(ddof=1) / np.sqrt(len(cosines))
    return excess * min(1, _MOST_OF_ONE_PATIENT / len(gaps)) if is_clear else 0.0


def _whitened(solution: Tensors, styles: NDArray[Any]) -> Floats:
    """[n, features / 2]: the means over patches. Their deviations blur one scanner into another."""
    scaled = styles / solution["scale"].double().numpy()
    directions = solution["directions"].double().numpy()
    kept = np.sqrt((1 - (directions**2).sum(0)).clip(min=0))
    whitened = scaled - (scaled @ directions / (1 + kept)) @ directions.T
    return np.asarray(whitened[:, : styles.shape[1] // 2])


def _nearest_mixture(centres: Floats, point: Floats) -> Floats:
    """Weights that add up to 1. A hospital may use the scanners of several sites."""
    system = np.vstack([(centres - point).T, np.full(len(centres), _HEAVY)])
    weights = nnls(system, np.append(np.zeros(len(point)), _HEAVY))[0]
    return np.asarray(weights / weights.sum())
