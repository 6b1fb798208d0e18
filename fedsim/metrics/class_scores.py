"""The scores of what one site counted in classification, or several together."""

from collections.abc import Sequence

import numpy as np

from fedsim.metrics import classification
from fedsim.metrics.intervals import (
    FEWEST_PATIENTS,
    Scores,
    Series,
    defined_mean,
    estimates,
    explained,
    ratio,
)
from fedsim.metrics.ranking import Area, Curve
from fedsim.metrics.reliability import calibration_error, reliability
from fedsim.metrics.screening import Threshold, screening
from fedsim.protocol import RESAMPLES, ClassCounts

_NO_CASE = "There is no test case."


class ClassScores:
    def __init__(self, parts: Sequence[ClassCounts]) -> None:
        self._parts = parts
        self.cases = sum(part.cases for part in parts)
        self.patients = sum(part.patients for part in parts)
        self._confusion = classification.pooled(part.confusion for part in parts)
        self._names = sorted({name for part in parts for name in (*part.draws, *part.rankings)})
        place = {name: index for index, name in enumerate(self._names)}
        sums = np.zeros((3, len(place), 1 + RESAMPLES))
        for label, answers in self._confusion.items():
            for answer, n in answers.items():
                sums[0, place[label], 0] += n
                sums[1, place[label], 0] += n * (label == answer)
                sums[2, place[answer], 0] += n
        for part in parts:
            for name, draws in part.draws.items():
                sums[:, place[name], 1:] += [draws.cases, draws.correct, draws.answered]
        self._true, self._correct, self._answered = sums

    def series(self) -> dict[str, Series]:
        f1 = ratio(2 * self._correct, self._true + self._answered)
        return {
            "accuracy": ratio(self._correct.sum(axis=0), self._true.sum(axis=0)),
            "balanced_accuracy": defined_mean(ratio(self._correct, self._true)),
            "macro_f1": defined_mean(np.where(self._true > 0, f1, np.nan)),
        }

    def overall(self) -> Scores:
        series = {name: (each, float(self.patients)) for name, each in self.series().items()}
        areas = [area for name in self._names if (area := self._curve(name).area())]
        scores = self._with_area(estimates(series, self.patients), Area.mean(areas))
        scores["calibration_error"] = calibration_error(self._reliability())
        reasons = dict.fromkeys([*series, "auroc", "calibration_error"], _NO_CASE)
        if self.cases:
            reasons["auroc"] = "AUROC needs test cases of a learnt class, and of another class."
        counts = {"n": self.cases, "patients": self.patients}
        return counts | self._baselines() | explained(scores, reasons)

    def details(self, threshold: Threshold | None = None) -> Scores:
        """`threshold` is for runs that name positive classes."""
        screened = (part.screening for part in self._parts if part.screening)
        return {
            "classes": {name: self._class(index) for index, name in enumerate(self._names)},
            "confusion": {
                k: dict(sorted(row.items())) for k, row in sorted(self._confusion.items())
            },
            "reliability": self._reliability(),
            "screening": threshold and screening(screened, threshold),
        }

    def _class(self, index: int) -> Scores:
        true, hits, answered = self._true[index], self._correct[index], self._answered[index]
        total, name = self._true.sum(axis=0), self._names[index]
        rejected = total - true - answered + hits
        shares = {
            "sensitivity": (hits, true),
            "specificity": (rejected, total - true),
            "ppv": (hits, answered),
            "npv": (rejected, total - answered),
            "f1": (hits, (true + answered) / 2),
        }
        series = {
            score: (ratio(part, whole), max(whole[0] / self._cases_per_patient, 1))
            for score, (part, whole) in shares.items()
        }
        curve, learnt = self._curve(name), any(name in part.rankings for part in self._parts)
        reasons = {
            "sensitivity": "No test case has this class.",
            "specificity": "No test case has another class.",
            "ppv": "The model never gave this answer.",
            "npv": "The model gave no other answer.",
            "f1": "No test case has this class, and the model never gave this answer.",
            "auroc": "AUROC needs test cases with and without this class."
            if learnt
            else "The model has not learnt this class.",
        }
        scores = self._with_area(estimates(series, self.patients), curve.area())
        return {
            "n": int(true[0]),
            "true_positives": int(hits[0]),
            "false_negatives": int(true[0] - hits[0]),
            "false_positives": int(answered[0] - hits[0]),
            "true_negatives": int(rejected[0]),
            **explained(scores, reasons),
            "roc": curve.points(),
        }

    @property
    def _cases_per_patient(self) -> float:
        return self.cases / self.patients if self.patients else 1.0

    def _with_area(self, scores: Scores, area: Area | None) -> Scores:
        enough = area and self.patients >= FEWEST_PATIENTS
        interval = area.interval(self._cases_per_patient) if area and enough else None
        intervals = scores["intervals"] | {"auroc": interval}
        return scores | {"auroc": area and area.value, "intervals": intervals}

    def _curve(self, name: str) -> Curve:
        return Curve(part.rankings[name] for part in self._parts if name in part.rankings)

    def _reliability(self) -> list[Scores]:
        return reliability([part.confidence for part in self._parts])

    def _baselines(self) -> Scores:
        by_site = (classification.always_largest(part.confusion) for part in self._parts)
        answers = {
            "majority": classification.always_largest(self._confusion),
            "site_majority": classification.pooled(by_site),
        }
        return {
            f"{prefix}_{score.__name__}": score(table)
            for prefix, table in answers.items()
            for score in (classification.accuracy, classification.balanced_accuracy)
        }
