"""Whether a model's risks are true to their word, and whether acting on them does any good.

A risk is the probability of some classes, with its odds moved from the mix that the model takes for
granted at a site to the site's own. All is read from the histograms that a site sends for AUROC.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, logit

from fedsim.metrics.intervals import (
    FEWEST_OF_A_CLASS,
    FEWEST_PATIENTS,
    UNDEFINED,
    Estimate,
    Scores,
    exact_interval,
)
from fedsim.metrics.ranking import EDGES
from fedsim.metrics.reliability import SMALLEST_PROBABILITY
from fedsim.metrics.shares import Floats
from fedsim.protocol import BINS, Histogram, Holdings, Ranking

THRESHOLDS = (0.02, 0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.35, 0.4, 0.45, 0.5, 0.6, 0.7)
"""The risks from which someone might act."""
_GROUPS = (0.05, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8)
_ODDS = logit(np.append(EDGES, 1.0))
_SUREST = float(-logit(SMALLEST_PROBABILITY))
_COARSEST = 1 / 3
_Z = 1.959964


class Ranked(NamedTuple):
    """One site's test cases or patients, with and without the disease."""

    ranking: Ranking
    shift: float
    """What is added to their log odds."""
    merged: bool
    """Whether a bin may stand for its neighbours."""


def prevalence_at(site: Holdings, classes: Sequence[str]) -> dict[str, float]:
    """Each class gets one case more, so that none is ruled out. A withheld one has just that."""
    counts = {
        name: 1 + (site.train[name] + site.validation.get(name, 0) if name in site.taught else 0)
        for name in classes
    }
    return {name: float(f"{n / sum(counts.values()):.2g}") for name, n in counts.items()}


def shift(site: Holdings, leaning: Mapping[str, float], names: Collection[str]) -> float | None:
    """In the log odds of having one of `names`. None if the model has none of them, or no other."""
    if not 0 < len(own := leaning.keys() & {*names}) < len(leaning):
        return None
    true, assumed = (
        sum(mix[name] for name in sorted(own)) / sum(mix.values())
        for mix in (prevalence_at(site, list(leaning)), leaning)
    )
    return float(logit(true) - logit(assumed))


def risks(sites: Sequence[Ranked], patients: tuple[float, float] | None, unit: str) -> Scores:
    """`patients` are as many of equal weight as each side rests on, if not one for each count."""
    ups = _Side([(site.ranking.positive, site) for site in sites])
    downs = _Side([(site.ranking.negative, site) for site in sites])
    sizes = patients or (ups.n, downs.n)
    found: Scores = {"positive": ups.n, "negative": downs.n}
    undefined, coarseness = {}, _coarseness(sites)
    if coarseness > _COARSEST:
        undefined["calibration"] = "The scores are merged into too few bins, to protect patients."
    for key, fewest in (("calibration", FEWEST_PATIENTS), ("net_benefit", FEWEST_OF_A_CLASS)):
        if min(ups.n, downs.n, *sizes) < fewest - 1e-9:
            undefined[key] = (
                f"It takes {fewest} test {unit} with the diagnosis and as many without."
            )
    if "calibration" not in undefined:
        found["calibration"] = _calibration(ups, downs, sizes, coarseness)
    if "net_benefit" not in undefined:
        found["net_benefit"] = [_benefit(ups, downs, sizes, each) for each in THRESHOLDS]
    return found | dict.fromkeys(undefined) | {"undefined": undefined}


def benefit_of_rule(screening: Scores) -> list[Scores] | None:
    """Of flagging by the screening threshold, which is the same whatever one's own threshold is."""
    ups, downs = screening["positive"], screening["negative"]
    if screening["missed"] is None or min(ups, downs) < FEWEST_OF_A_CLASS:
        return None
    found = Estimate(screening["sensitivity"], screening["intervals"]["sensitivity"])
    cleared = Estimate(screening["specificity"], screening["intervals"]["specificity"])
    return [_weighed(found, cleared, ups / (ups + downs), each) for each in THRESHOLDS]


class _Side:
    """Each bin's count, and the log odds in its middle, and the least and most that it can hold."""

    def __init__(self, parts: Sequence[tuple[Histogram, Ranked]]) -> None:
        columns = [np.empty((4, 0))]
        for histogram, site in parts:
            bins = np.array(sorted(b for b, n in histogram.items() if n), dtype=np.int64)
            first, last = bins, bins
            if site.merged:  # Merged bins never overlap, so each ends before its neighbour lies.
                first, last = np.append(0, bins + 1)[:-1], np.append(bins - 1, BINS - 1)[1:]
            middle = (_ODDS[bins].clip(min=-_SUREST) + _ODDS[bins + 1].clip(max=_SUREST)) / 2
            odds = np.stack([middle.clip(-_SUREST, _SUREST), _ODDS[first], _ODDS[last + 1]])
            columns.append(np.vstack([[histogram[b] for b in bins.tolist()], odds + site.shift]))
        self.counts, self.odds, self.least, self.most = np.hstack(columns)
        self.n = int(self.counts.sum())

    def flagged(self, threshold: float) -> list[float]:
        """The share as the bins lie, and the least and the most that it can be."""
        at = logit(threshold)
        each = self.odds >= at, self.least >= at, self.most > at
        return [float(self.counts @ over) / self.n for over in each]


def _benefit(ups: _Side, downs: _Side, sizes: Sequence[float], threshold: float) -> Scores:
    (found, fewest, most), (alarms, calmest, loudest) = (s.flagged(threshold) for s in (ups, downs))
    share = ups.n / (ups.n + downs.n)
    point = _weighed(
        Estimate(found, exact_interval(found, sizes[0])),
        Estimate(1 - alarms, exact_interval(1 - alarms, sizes[1])),
        share,
        threshold,
    )
    cost = (1 - share) * threshold / (1 - threshold)
    ends = [share * fewest - cost * loudest, share * most - cost * calmest]
    return point | {"between": ends, "verdict": _verdict(point, [*point["interval"], *ends])}


def _weighed(found: Estimate, cleared: Estimate, share: float, threshold: float) -> Scores:
    """True positives less false ones weighted by the threshold's odds, as a share of everyone.

    The interval takes the test set's prevalence as given, so treating all has none.
    """
    cost = (1 - share) * threshold / (1 - threshold)
    value = share * (found.value or 0) - cost * (1 - (cleared.value or 0))
    point: Scores = {"threshold": threshold, "model": value, "treat_all": share - cost}
    if not (found.interval and cleared.interval):
        return point | {"interval": None, "verdict": None}
    gaps = [np.array(each.interval) - (each.value or 0) for each in (found, cleared)]
    below, above = np.hypot(share * gaps[0], cost * gaps[1]).tolist()
    point["interval"] = [value - below, value + above]
    return point | {"verdict": _verdict(point, point["interval"])}


def _verdict(point: Scores, ends: Sequence[float]) -> str:
    """Against the better of treating all and treating none."""
    plain = max(point["treat_all"], 0.0)
    if min(ends) > plain + 1e-9:
        return "better"
    return "worse" if max(ends) < plain - 1e-9 else "noise"


def _coarseness(sites: Sequence[Ranked]) -> float:
    """The larger share of a side that lies in its sites' merged bins nearest to the other side.

    Those hide the model's worst mistakes, so its risks look more cautious than they are.
    """
    shares = [0.0]
    for side, nearest in (("positive", min), ("negative", max)):
        each = [(getattr(site.ranking, side), site.merged) for site in sites]
        if hidden := sum(own[nearest(own)] for own, merged in each if own and merged):
            shares.append(hidden / sum(sum(own.values()) for own, _ in each))
    return max(shares)


def _calibration(ups: _Side, downs: _Side, sizes: Sequence[float], coarseness: float) -> Scores:
    """The allowances for `coarseness` are what simulations needed: see test_risks.py."""
    odds, counts = np.append(ups.odds, downs.odds), np.append(ups.counts, downs.counts)
    ill = np.append(np.ones(len(ups.odds)), np.zeros(len(downs.odds)))
    bunch = max(ups.n / sizes[0], downs.n / sizes[1], 1.0)
    risk, ones = expit(odds), np.ones((len(odds), 1))
    value, reach = _fitted(ones, odds, ill, counts, bunch)
    reach += coarseness / 4
    estimates = {"intercept": Estimate(value, [value - reach, value + reach]), "slope": UNDEFINED}
    if ups.odds.min() < downs.odds.max() and downs.odds.min() < ups.odds.max():
        value, reach = _fitted(np.c_[ones, odds], 0 * odds, ill, counts, bunch)
        lowest = value - reach - abs(value) * coarseness / 2
        estimates["slope"] = Estimate(value, [lowest, value + reach])
    reason = "The risks of those with and without the diagnosis do not overlap."
    groups = []
    for members in _grouped(risk, counts):
        n = counts[members].sum()
        observed = float(counts[members] @ ill[members] / n)
        groups.append(
            {
                "n": int(n),
                "expected": float(counts[members] @ risk[members] / n),
                "observed": observed,
                "interval": exact_interval(observed, max(float(n) / bunch, 1)),
            }
        )
    return {
        "observed": ups.n / (ups.n + downs.n),
        "expected": float(counts @ risk / counts.sum()),
        **{name: each.value for name, each in estimates.items()},
        "intervals": {name: each.interval for name, each in estimates.items()},
        "undefined": {name: reason for name, each in estimates.items() if each.value is None},
        "groups": groups,
    }


def _grouped(risk: Floats, counts: Floats) -> list[NDArray[np.bool_]]:
    """By fixed steps of risk. One with too few joins the next, and the last the one before."""
    steps, groups = np.searchsorted(_GROUPS, risk, side="right"), []
    waiting = np.zeros(len(risk), bool)
    for step in range(len(_GROUPS) + 1):
        waiting = waiting | (steps == step)
        if counts[waiting].sum() >= FEWEST_PATIENTS:
            groups.append(waiting)
            waiting = np.zeros(len(risk), bool)
    groups[-1] = groups[-1] | waiting
    return groups


def _fitted(
    terms: Floats, offset: Floats, ill: Floats, counts: Floats, bunch: float
) -> tuple[float, float]:
    """The last coefficient of a logistic regression, and half the width of its interval.

    Its variance is the larger of the model's and the sandwich's, since the risks may well be wrong.
    """

    def loss(at: Floats) -> float:
        return float(counts @ np.logaddexp(0, np.where(ill, -1, 1) * (terms @ at + offset)))

    fit = np.zeros(terms.shape[1])
    for _ in range(100):
        risk = expit(terms @ fit + offset)
        inverse = np.linalg.pinv(terms.T * (counts * risk * (1 - risk)) @ terms)
        step = inverse @ (terms.T @ (counts * (ill - risk)))
        while loss(fit + step) > loss(fit) and np.abs(step).max() > 1e-9:
            step /= 2
        if np.abs(step).max() < 1e-8:
            break
        fit += step
    sandwich = inverse @ (terms.T * (counts * (ill - risk) ** 2) @ terms) @ inverse
    return float(fit[-1]), _Z * float(np.sqrt(bunch * max(inverse[-1, -1], sandwich[-1, -1])))
