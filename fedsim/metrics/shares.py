"""Shares of cases, whose errors are told by resampling patients. Sites draw, and send only sums.

A series is a float array [1 + RESAMPLES]: a sum as it was found, and then in each draw.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fedsim.metrics.intervals import UNDEFINED, Estimate, bounded_interval, exact, mean_of
from fedsim.protocol import RESAMPLES, Counts

Floats = NDArray[np.float64]

_DRAWN_AT_ONCE = 2**18


def resample(values: NDArray[Any], patients: NDArray[Any], seed: int) -> Floats:
    """The sums [k, RESAMPLES] of `values` [n, k] when `patients` [n] are drawn with replacement."""
    names, owners = np.unique(patients, return_inverse=True)
    sums, count = np.zeros((len(names), values.shape[1])), len(names)
    np.add.at(sums, owners, values)
    generator = np.random.default_rng(seed)
    at_once, parts = max(_DRAWN_AT_ONCE // max(count, 1), 1), []
    for done in range(0, RESAMPLES, at_once):
        draws = min(at_once, RESAMPLES - done)
        drawn = generator.integers(max(count, 1), size=(draws, count))
        drawn += count * np.arange(draws)[:, None]
        times = np.bincount(drawn.ravel(), minlength=drawn.size).reshape(drawn.shape)
        parts.append(times @ sums)
    return np.concatenate(parts).T


@dataclass(frozen=True)
class Shares:
    """`part` over `whole`, each [sites, names, series], where sites add up."""

    names: Sequence[str]
    part: Floats
    whole: Floats
    sites: Sequence[Counts]
    binary: bool = True
    """Whether a case adds either 0 or 1 to each sum."""
    graded: bool = False
    """Whether a case's score moves by degrees, and does not just flip."""
    noise: float = 0.0
    """The variance that the sites added to a part, and to the rest of its whole. They drew none."""

    def only(self, names: Collection[str]) -> Self:
        rows = [row for row, name in enumerate(self.names) if name in names]
        kept = [self.names[row] for row in rows]
        return replace(self, names=kept, part=self.part[:, rows], whole=self.whole[:, rows])

    def defined(self) -> Self:
        return self.only({name for name, n in zip(self.names, self.totals, strict=True) if n})

    @property
    def units(self) -> int:
        """The patients who were drawn, whatever their classes."""
        return sum(site.patients for site in self.sites)

    @cached_property
    def totals(self) -> Floats:
        return np.asarray(self.whole[..., 0].sum(axis=0))

    @cached_property
    def hits(self) -> Floats:
        return np.asarray(self.part[..., 0].sum(axis=0))

    @cached_property
    def values(self) -> Floats:
        """0 where there is no case."""
        return np.asarray(self.hits / self._divisors).clip(max=1)

    @cached_property
    def patients(self) -> Floats:
        """How many of equal weight each share rests on (Kish's effective number)."""
        if self._independent:
            return self._divisors
        most = np.minimum(self.totals, self.units)
        effective = 1 / self._squares(self._weights).clip(min=1e-12)
        return np.asarray(np.minimum(effective, most)).clip(min=1)

    def value(self) -> float | None:
        """The mean of the shares that have cases."""
        return float(self.values[self.totals > 0].mean()) if self.totals.any() else None

    def each(self) -> dict[str, Estimate]:
        if self.noise:
            sums = zip(self.names, self.hits.tolist(), self.totals.tolist(), strict=True)
            return {name: exact(hits, total, self.noise) for name, hits, total in sums}
        variances = self._squares(self._residuals)
        if self._independent:
            variances = self.values * (1 - self.values) / self.patients
        rows = np.stack([self.values, variances, self.patients], axis=1).tolist()
        return {
            name: Estimate(row[0], bounded_interval(*row)) if total else UNDEFINED
            for name, total, row in zip(self.names, self.totals, rows, strict=True)
        }

    def mean(self) -> Estimate:
        inflation = 1.0 if self.noise else self._inflation(self._residuals)
        return mean_of(list(self.each().values()), inflation)

    def pairs_with(self, other: Self) -> bool:
        """Whether both come from the same draws of as many patients, with the same classes."""
        drawn = not (self.noise or other.noise)
        return drawn and self.names == other.names and np.array_equal(self.whole, other.whole)

    def gains(self, before: Self) -> tuple[list[Estimate], Estimate]:
        """Each share less that of `before` on the same draws, and their mean. All need cases."""
        residuals = self._residuals - before._residuals
        patients = np.minimum(self.patients, before.patients)
        rows = np.stack([self.values - before.values, self._squares(residuals), patients], axis=1)
        each = [_gain(*row, graded=self.graded) for row in rows.tolist()]
        return each, mean_of(each, self._inflation(residuals))

    @staticmethod
    def mean_gain(sites: Sequence[tuple["Shares", "Shares"]]) -> Estimate:
        """The mean over sites of the mean of their `gains`, from their shares before and after.

        It allows for one unseen patient in all. One for each share would double the interval.
        """
        if not sites:
            return UNDEFINED
        gain = variance = weights = 0.0
        for old, new in sites:
            residuals = (new._residuals - old._residuals).mean(axis=1, keepdims=True)
            gain += float((new.values - old.values).mean()) / len(sites)
            variance += float(new._squares(residuals)[0]) / len(sites) ** 2
            squares = float(new._squares(new._weights.mean(axis=1, keepdims=True))[0])
            weights += max(squares, 1 / new.units) / len(sites) ** 2
        return _gain(gain, variance, max(1 / weights, 1), graded=sites[0][1].graded)

    @property
    def _independent(self) -> bool:
        alone = self.binary and all(site.cases == site.patients for site in self.sites)
        return alone or bool(self.noise)

    @property
    def _divisors(self) -> Floats:
        return self.totals.clip(min=1)

    @cached_property
    def _weights(self) -> Floats:
        return np.asarray(self.whole / self._divisors[:, None])

    @cached_property
    def _residuals(self) -> Floats:
        """The sums whose variance is that of the shares."""
        return np.asarray((self.part - self.values[:, None] * self.whole) / self._divisors[:, None])

    def _squares(self, sums: Floats) -> Floats:
        """[names]: the squares of what each patient adds to `sums`, added up.

        A site's draws vary by its patients' distances from their own mean, which is put back.
        """
        patients = np.array([max(site.patients, 1) for site in self.sites])[:, None]
        spread = ((sums[..., 1:] - sums[..., :1]) ** 2).mean(axis=-1)
        return np.asarray((spread + sums[..., 0] ** 2 / patients).sum(axis=0))

    def _inflation(self, residuals: Floats) -> float:
        """Shares err together as far as is seen, or as far as they share patients."""
        ratios = (
            self._squares(sums.sum(axis=1, keepdims=True))[0] / apart
            for sums in (residuals, self._weights)
            if (apart := self._squares(sums).sum()) > 1e-12
        )
        return max([1.0, *map(float, ratios)])


def _gain(gain: float, variance: float, patients: float, *, graded: bool) -> Estimate:
    """An unseen patient may flip either way, or if `graded` lie three standard deviations out.

    Allowing for one whose Dice goes from 0 to 1 would hide a steady loss in all the others.
    """
    reach = 3 * math.sqrt(variance * patients) + 1e-13 if graded and patients > 2.5 else 2.0
    low, high = max(gain - reach, -1.0), min(gain + reach, 1.0)
    span = high - low
    bounds = bounded_interval((gain - low) / span, variance / span**2, patients)
    return Estimate(gain, [low + span * bound for bound in bounds])
