"""Classification's scores, with those that know how far an answer is from the true grade."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from fedsim.metrics.intervals import UNDEFINED, Estimate, Scores, bounded_interval, mean_of
from fedsim.metrics.screening import Threshold
from fedsim.metrics.shares import Floats
from fedsim.protocol import RESAMPLES, GradeCounts
from fedsim.tasks.classification.scores import BALANCED, ClassScores

KAPPA = "kappa"
"""Cohen's, with quadratic weights. For several sites it is the mean of theirs, as one kappa of all
their cases would gain from knowing which grades a site often has."""


class GradeScores(ClassScores):
    _parts: Sequence[GradeCounts]

    def overall(self) -> Scores:
        scores = super().overall()
        kappa = mean_of([site._kappa() for site in self._sites])
        own = self._reported({KAPPA: kappa}, {KAPPA: scores["undefined"].get(BALANCED, "")})
        for key in ("intervals", "undefined"):
            own[key] |= scores[key]
        return scores | own | {"by_distance": self._by_distance()}

    def details(self, threshold: Threshold | None = None) -> Scores:
        details = super().details(threshold)
        rows = {label: self._in_order(row) for label, row in details["confusion"].items()}
        return details | {
            "classes": self._in_order(details["classes"]),
            "confusion": self._in_order(rows),
        }

    @property
    def _grades(self) -> list[str]:
        return self._parts[0].grades if self._parts else []

    def _in_order(self, by_grade: Scores) -> Scores:
        return {grade: by_grade[grade] for grade in self._grades if grade in by_grade}

    def _gaps(self) -> Counter[int]:
        """Cases by how many grades the answer lies above the truth."""
        place, gaps = self._grades.index, Counter[int]()
        for label, answers in self._confusion.items():
            gaps.update({place(answer) - place(label): n for answer, n in answers.items()})
        return gaps

    def _by_distance(self) -> list[Scores]:
        gaps = self._gaps()
        return [
            {"distance": far, "n": gaps[far] + gaps[-far] * bool(far)}
            | {"too_low": gaps[-far] * bool(far), "too_high": gaps[far] * bool(far)}
            for far in range(len(self._grades))
        ]

    def _kappa(self) -> Estimate:
        """Of a site that has enough patients of two grades. Several parts are its folds."""
        if not self.counted().names:
            return UNDEFINED
        places = np.array([self._grades.index(name) for name in self._names])
        weights = (places[:, None] - places) ** 2
        true, given, squares = self._blurred(weights) if self._noises else self._drawn()
        expected = np.einsum("td,gd,tg->d", true, given, weights)
        kappas = 1 - squares * true.sum(0) / expected.clip(min=1)
        # Kappa runs from -1 to 1. It rests on the patients outside the largest grade.
        patients = sum(sorted(self.by_class().patients)[:-1])
        value, variance = float(kappas[0]), float(kappas[1:][expected[1:] > 0].var())
        bounds = bounded_interval((value + 1) / 2, variance / 4, patients)
        return Estimate(value, [2 * bound - 1 for bound in bounds])

    def _drawn(self) -> tuple[Floats, Floats, Floats]:
        """As series: the cases of each grade, the answers of each, and the squared distances."""
        found = sum(n * gap**2 for gap, n in self._gaps().items())
        squares = np.sum([part.squares or [] for part in self._parts], axis=0)
        return self._true.sum(0), self._answered.sum(0), np.r_[found, squares]

    def _blurred(self, weights: Floats) -> tuple[Floats, Floats, Floats]:
        """The same, for tallies, which have no draws. Each cell varies by chance and by noise."""
        names = self._names
        cells = np.array([[self._confusion.get(a, {}).get(b, 0) for b in names] for a in names])
        spread = np.sqrt(cells + np.where(weights, self._noise("mistakes"), self._noise()))
        drawn = np.random.default_rng(0).normal(cells, spread, (RESAMPLES, *cells.shape))
        tables = np.concatenate([cells[None], drawn.clip(min=0)])
        return tables.sum(2).T, tables.sum(1).T, (tables * weights).sum((1, 2))
