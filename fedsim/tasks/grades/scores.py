"""Classification's scores, with those that know how far an answer is from the true grade."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from fedsim.metrics.intervals import UNDEFINED, Estimate, Scores, bounded_interval, mean_of
from fedsim.metrics.screening import Threshold
from fedsim.protocol import RESAMPLES, GradeCounts
from fedsim.tasks.classification.scores import BALANCED, ClassScores

KAPPA = "kappa"
"""Cohen's, with quadratic weights. For several sites it is the mean of theirs, as one kappa of all
their cases would gain from knowing which grades a site often has."""


class GradeScores(ClassScores):
    _parts: Sequence[GradeCounts]

    def of_one_site(self) -> dict[str, Estimate]:
        return super().of_one_site() | {KAPPA: self._kappa()}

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
        true, given = self._true.sum(0), self._answered.sum(0)
        expected = np.einsum("td,gd,tg->d", true, given, (places[:, None] - places) ** 2)
        squares = np.zeros(1 + RESAMPLES)
        squares[0] = sum(n * gap**2 for gap, n in self._gaps().items())
        squares[1:] = np.sum([part.squares or [0] * RESAMPLES for part in self._parts], axis=0)
        value, *draws = (1 - squares * true.sum(0) / expected.clip(min=1)).tolist()
        if self._noises:
            return Estimate(value, None)
        # Kappa runs from -1 to 1. It rests on the patients outside the largest grade.
        patients = sum(sorted(self.by_class().patients)[:-1])
        middle, variance = (value + 1) / 2, float(np.var(np.array(draws)[expected[1:] > 0])) / 4
        return Estimate(
            value, [2 * end - 1 for end in bounded_interval(middle, variance, patients)]
        )
