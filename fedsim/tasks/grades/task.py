"""The task of giving each case one grade. It is learnt as classification is."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from fedsim.metrics.shares import resample
from fedsim.protocol import ClassCounts, GradeCounts, GradeEvaluation, Holdings, Scope
from fedsim.settings.sections import Settings
from fedsim.tasks import base
from fedsim.tasks.base import Metric
from fedsim.tasks.classification.scores import AUROC, BALANCED
from fedsim.tasks.classification.tallies import ClassTallies
from fedsim.tasks.classification.task import Classification
from fedsim.tasks.grades.scores import KAPPA, GradeScores
from fedsim.tasks.tallies import Tallied


class GradeTallies(ClassTallies):
    def counts(self, tables: Mapping[str, Tallied], site: Holdings) -> GradeCounts:
        return GradeCounts(**dict(super().counts(tables, site)), grades=[*self.settings.grades])


class Grades(Classification):
    name = "ordinal"
    tested, scorer, tallies = GradeEvaluation, GradeScores, GradeTallies
    has_grades = True

    metrics: ClassVar[Mapping[str, Metric]] = {
        **Classification.metrics,
        KAPPA: Metric(
            "Weighted kappa",
            "Kappa",
            "Weighted kappa is the agreement with the true grades beyond chance, where an answer "
            "two grades off counts four times as much as one that is one off: 0 is chance, and 1 "
            "is perfect. For several hospitals it is the mean of theirs.",
            is_share=False,
        ),
    }
    shown = (BALANCED, KAPPA, AUROC, "accuracy")
    repeated = (*Classification.repeated, KAPPA)
    compared = (*Classification.compared, KAPPA)
    words = Classification.words._replace(does="Gives {input} one of the grades {names}")

    @property
    def learnt_as(self) -> str:
        return Classification.name

    def counted(
        self,
        counts: ClassCounts,
        labels: NDArray[np.str_],
        given: NDArray[np.str_],
        patients: NDArray[Any],
        seed: int,
        settings: Settings,
    ) -> GradeCounts:
        place = settings.grades.index
        gaps = np.array([place(a) - place(b) for a, b in zip(labels, given, strict=True)])
        squares = resample(gaps[:, None] ** 2, patients, seed)[0].astype(int).tolist()
        return GradeCounts(**dict(counts), grades=[*settings.grades], squares=squares)

    def remarks(self, scores: Mapping[str, Any]) -> list[str]:
        if not scores["n"]:
            return []
        right, *wrong = scores["by_distance"]
        parts = [
            f"{row['n']:,} are {row['distance']} off ({row['too_low']:,} too low)"
            for row in wrong
            if row["n"]
        ]
        start = f"{right['n']:,} of {scores['n']:,} cases get the right grade"
        return [*_on_kappa(scores), f"{'; '.join([start, *parts])}."]

    def _check_counts(self, counts: ClassCounts, scope: Scope) -> None:
        super()._check_counts(counts, scope)
        if not isinstance(counts, GradeCounts) or counts.squares is None:
            raise ValueError(base.IMPOSSIBLE_DRAWS)
        base.check_known({*counts.confusion, *scope.classes}, counts.grades)


def _on_kappa(scores: Mapping[str, Any]) -> Iterator[str]:
    if scores[KAPPA] is not None:
        interval, sites = scores["intervals"].get(KAPPA), scores["sites_judged"]
        bounds = " ({:z.2f} to {:z.2f})".format(*interval) if interval else ""
        mean = f" on average over {sites} sites" * (sites > 1)
        yield (
            f"Weighted kappa is {scores[KAPPA]:z.2f}{bounds}{mean}, where 0 is chance and 1 is "
            "perfect."
        )
