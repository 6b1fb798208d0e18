"""How well membership tests tell patients who were trained on from those who were held out.

Only patients with the same classes are compared, or another mix of classes would pass for a leak.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import brentq
from scipy.special import ndtr, ndtri
from scipy.stats import beta, binom, rankdata

from fedsim.privacy.accountant import cost_of
from fedsim.privacy.curator import Floats, by_patient

FALSE_ALARMS = 0.01
TOLERATED = 0.6
"""The AUC above which a site leaks."""
FEWEST = 20
"""Members, and non-members, for finding nothing to mean anything."""
LEAK, ABOVE_CHANCE, NONE_FOUND, TOO_FEW = "leak", "above chance", "none found", "too few to tell"

_FOR_A_HIT_RATE = round(1 / FALSE_ALARMS) - 1
_TAIL = 0.025

_Patient = list[NDArray[np.intp]]
"""The places of their cases, class by class."""


class _Sides(NamedTuple):
    """One test's scores of the patients who have the same classes."""

    members: Floats
    others: Floats


def judge(
    scores: Mapping[str, Floats],
    patients: NDArray[Any],
    classes: Sequence[Hashable],
    trained: NDArray[np.bool_],
) -> dict[str, Any]:
    """A site's part of an audit, from each test's scores of its cases.

    All cases of a patient must be on one side. docs/reference/audit.md has the keys.
    """
    strata = _strata(patients, classes, trained)
    members, others = (sum(len(stratum[side]) for stratum in strata) for side in (0, 1))
    sizes = {"members": members, "non_members": others}
    if not strata:
        nothing = {"auc": None, "hit_rate": None}
        reason = "No member has the same classes as a non-member."
        why = {"intervals": nothing, "undefined": dict.fromkeys(nothing, reason)}
        unknown = {"verdict": TOO_FEW, "strongest": None, "chance": None}
        return nothing | why | unknown | sizes | {"tests": {}}
    sides = {
        name: [_Sides(*(_of_patients(own, side) for side in stratum)) for stratum in strata]
        for name, own in scores.items()
    }
    tests = {name: _figures(own, _TAIL) for name, own in sides.items()}
    strongest, tail = max(tests, key=lambda name: tests[name]["auc"]), _TAIL / len(tests)
    # The best of several is high by chance, so its lower bounds allow for their number.
    best = _figures(sides[strongest], tail)
    low, verdict = best["intervals"]["auc"][0], NONE_FOUND
    if low > 0.5:
        verdict = LEAK if low > TOLERATED else ABOVE_CHANCE
    elif min(members, others) < FEWEST:
        verdict = TOO_FEW
    few = f"1% of false alarms needs {_FOR_A_HIT_RATE} non-members, and there are {others}."
    return best | {
        "undefined": {"hit_rate": few} if best["hit_rate"] is None else {},
        "verdict": verdict,
        "strongest": strongest,
        "chance": min(0.5 - float(ndtri(tail)) * _deviation(sides[strongest], 0.5), 1.0),
        **sizes,
        "tests": tests,
    }


def ceiling(epsilon: float, delta: float) -> dict[str, float]:
    """What no test at all can beat under this guarantee, which is that of one Gaussian."""
    mu = math.sqrt(cost_of(epsilon, delta))
    return {
        "auc": float(ndtr(mu / math.sqrt(2))),
        "hit_rate": float(ndtr(ndtri(FALSE_ALARMS) + mu)),
    }


def _strata(
    patients: NDArray[Any], classes: Sequence[Hashable], trained: NDArray[np.bool_]
) -> list[tuple[list[_Patient], list[_Patient]]]:
    """The members and the non-members of each set of classes that has both."""
    strata: dict[object, tuple[list[_Patient], list[_Patient]]] = defaultdict(lambda: ([], []))
    for places in by_patient(patients):
        own = defaultdict(list)
        for place in places:
            own[classes[place]].append(place)
        members, others = strata[frozenset(own)]
        (members if trained[places[0]] else others).append([*map(np.array, own.values())])
    return [stratum for stratum in strata.values() if all(stratum)]


def _of_patients(scores: Floats, patients: Sequence[_Patient]) -> Floats:
    return np.array([np.mean([scores[places].mean() for places in own]) for own in patients])


def _figures(strata: Sequence[_Sides], tail: float) -> dict[str, Any]:
    """`tail` is the chance that a lower bound is too high."""
    (auc, around_auc), (hits, around_hits) = _auc(strata, tail), _hit_rate(strata, tail)
    return {"auc": auc, "hit_rate": hits, "intervals": {"auc": around_auc, "hit_rate": around_hits}}


def _sizes(strata: Sequence[_Sides]) -> tuple[Floats, Floats, Floats]:
    """Each one's members, non-members, and the weight under which the AUC varies least."""
    m, n = np.array([[len(side) for side in stratum] for stratum in strata], float).T
    weights = m * n / (m + n + 1)
    return m, n, weights / weights.sum()


def _deviation(strata: Sequence[_Sides], auc: float) -> float:
    """Of the estimate, if this is the true AUC (Hanley and McNeil's, in Newcombe's form)."""
    m, n, weights = _sizes(strata)
    shared = ((m + n) / 2 - 1) * ((1 - auc) / (2 - auc) + auc / (1 + auc))
    return math.sqrt(weights**2 @ (auc * (1 - auc) * (1 + shared) / (m * n)))


def _auc(strata: Sequence[_Sides], tail: float) -> tuple[float, list[float]]:
    """With the true values that could have given it, so that even 1.0 has an interval."""
    m, n, weights = _sizes(strata)
    ranks = np.array([rankdata(np.concatenate(own))[: len(own.members)].sum() for own in strata])
    auc = round(float(weights @ ((ranks - m * (m + 1) / 2) / (m * n))), 12)

    def bound(end: float, tail: float) -> float:
        def excess(true: float) -> float:
            return abs(true - auc) + float(ndtri(tail)) * _deviation(strata, true)

        return end if auc == end else float(brentq(excess, auc + 1e-9 * (end - auc), end))

    return auc, [bound(0.0, tail), bound(1.0, _TAIL)]


def _hit_rate(strata: Sequence[_Sides], tail: float) -> tuple[float | None, list[float] | None]:
    """The share of members above the score that one non-member in 100 exceeds."""
    members, others = map(np.concatenate, zip(*map(_standardised, strata), strict=True))
    if len(others) < _FOR_A_HIT_RATE:
        return None, None
    m, n, falling = len(members), len(others), np.sort(others)[::-1]
    rank, lenient = (n + 1) // (_FOR_A_HIT_RATE + 1), int(binom.isf(_TAIL, n, FALSE_ALARMS)) + 1
    hits, most = (int((members > falling[each - 1]).sum()) for each in (rank, lenient))
    # The threshold's true false alarms may be several times 1%, and its hits high by as much.
    inflation = max(float(beta.isf(tail, rank, n + 1 - rank)) / FALSE_ALARMS, 1.0)
    low = float(beta.ppf(tail, hits, m + 1 - hits)) / inflation if hits else 0.0
    high = float(beta.isf(_TAIL, most + 1, m - most)) if most < m else 1.0
    return hits / m, [low, high]


def _standardised(sides: _Sides) -> _Sides:
    """So that one threshold serves all classes."""
    centre = (np.median(sides.members) + np.median(sides.others)) / 2
    spread = np.concatenate(sides).std() or 1.0
    return _Sides(*((side - centre) / spread for side in sides))
