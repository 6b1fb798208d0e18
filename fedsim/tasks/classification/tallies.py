"""The tallies of classification: right and wrong answers, and missed cancers."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedsim.metrics.ranking import EDGES
from fedsim.privacy.curator import Floats
from fedsim.protocol import CONFIDENCE_BINS, ClassCounts, Confidence, Flagged, Holdings
from fedsim.tasks.base import Answers, Validation
from fedsim.tasks.classification.counting import suspects
from fedsim.tasks.tallies import Form, Forms, Tables, Tallied, Tallies

# Few, since each gets noise of its own.
_STEPS = np.searchsorted(EDGES, [0, 0.01, 0.03, 0.06, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.7, 0.9])
_HEAVIEST_CLASS = 4.0
_NO_ANSWERS = [Confidence(cases=0, correct=0, probability=0)] * CONFIDENCE_BINS


class ClassTallies(Tallies):
    def options(self, candidates: int) -> list[Validation]:
        return [Validation(index, {}) for index in range(candidates)]

    def merits(self, answers: Answers, site: Holdings, candidates: int) -> Floats:
        """Brier's score, with the classes balanced. Unlike the log loss, it has a bound."""
        counts = np.array([site.train.get(name, 1) for name in self.classes])
        weights = (np.mean([*site.train.values()]) / counts).clip(max=_HEAVIEST_CLASS)
        merits = [np.empty((0, candidates))]
        for probabilities, labels in answers.batches(self.classes):
            truth = np.eye(len(self.classes))[labels.cpu().numpy()]
            squares = ((probabilities.cpu().numpy() - truth) ** 2).sum(2).T
            merits.append(-squares / 2 * (truth @ weights)[:, None])
        return np.concatenate(merits)

    def _own_thresholds(self) -> Forms:
        return {"positives": Form((len(_STEPS),), 1.0)} if self.settings.positive else {}

    def threshold_tables(self, answers: Answers) -> Tables:
        suspicion, sides = self._screened(answers, answers.probabilities())
        steps = np.searchsorted(EDGES[_STEPS], suspicion, side="right") - 1
        return {"positives": np.eye(len(_STEPS))[steps.clip(min=0)] * sides[:, :1]}

    def thresholds(self, totals: Mapping[str, Tallied]) -> dict[str, Any]:
        if "positives" not in totals:
            return {}
        counts, variance = totals["positives"]
        # The threshold lies above the few who may be missed, and those must stand out of the noise.
        if (1 - self.settings.target_sensitivity) * counts.sum() < 3 * math.sqrt(variance):
            return {"positives": [], "too_noisy": True}
        from scipy.optimize import isotonic_regression  # Slow to load, and seldom needed.

        # To raise each negative count to 0 would invent patients at every step.
        below = isotonic_regression(counts.cumsum()).x.clip(min=0).round()
        steps = np.diff(below, prepend=0).astype(int).tolist()
        return {"positives": [pair for pair in zip(_STEPS.tolist(), steps, strict=True) if pair[1]]}

    def for_sites(self) -> Forms:
        forms = {
            "outcomes": Form((len(self.listed), 2), 1.0, weight=4),
            "mistakes": Form((len(self.listed), len(self.classes)), 1.0),
        }
        screens = self.flagged_from is not None
        return forms | ({"screening": Form((2, 2), 1.0, weight=3)} if screens else {})

    def for_totals(self) -> Forms:
        return {"confidence": Form((CONFIDENCE_BINS, 3), math.sqrt(2))}

    def test_tables(self, answers: Answers) -> Tables:
        probabilities = answers.probabilities()
        given, top = probabilities.argmax(1), probabilities.max(1) * CONFIDENCE_BINS
        right = answers.labels == np.array(self.classes)[given]
        truth, outcome = answers.labels[:, None] == self.listed, np.stack([right, ~right], axis=1)
        bins = top.astype(int).clip(0, CONFIDENCE_BINS - 1)
        tables = {
            "outcomes": _outer(truth, outcome),
            "mistakes": _outer(truth & ~right[:, None], np.eye(len(self.classes))[given]),
            "confidence": _outer(np.eye(CONFIDENCE_BINS)[bins], np.c_[outcome, top - bins]),
        }
        if self.flagged_from is not None:
            suspicion, sides = self._screened(answers, probabilities)
            flagged = suspicion >= EDGES[self.flagged_from]
            tables["screening"] = _outer(sides, np.stack([flagged, ~flagged], axis=1))
        return tables

    def counts(self, tables: Mapping[str, Tallied], site: Holdings) -> ClassCounts:
        confusion = {}
        for label, (right, wrong) in tables["outcomes"].kept(self.listed, site.taught).items():
            others = [index for index, name in enumerate(self.classes) if name != label]
            mistakes = tables["mistakes"].counts[self.listed.index(label), others]
            row = dict(zip([self.classes[i] for i in others], _dealt(wrong, mistakes), strict=True))
            row[label] = int(right) if label in self.classes else 0
            if row := {answer: n for answer, n in sorted(row.items()) if n}:
                confusion[label] = row
        patients = {label: sum(row.values()) for label, row in confusion.items()}
        variances = {name: table.variance for name, table in tables.items()}
        return ClassCounts(
            cases=sum(patients.values()),
            patients=sum(patients.values()),
            noise=variances,
            confusion=confusion,
            class_patients=patients,
            draws={},
            rankings={},
            confidence=_NO_ANSWERS,
            screening=None,
            flagged=_flagged(tables["screening"]) if "screening" in tables else None,
        )

    def totals(self, totals: Mapping[str, Tallied]) -> dict[str, Any]:
        table, bins = totals["confidence"], [*_NO_ANSWERS]
        names = [str(index) for index in range(CONFIDENCE_BINS)]
        for name, (right, wrong) in (
            table._replace(counts=table.counts[:, :2]).kept(names, ()).items()
        ):
            index, cases = int(name), int(right + wrong)
            within = float(table.counts[index, 2].clip(0, cases))
            probability = (cases * index + within) / CONFIDENCE_BINS
            bins[index] = Confidence(cases=cases, correct=int(right), probability=probability)
        return {"confidence": [each.model_dump() for each in bins]}

    def _screened(self, answers: Answers, probabilities: Floats) -> tuple[Floats, NDArray[Any]]:
        """For each case, its patient's suspicion, and whether they are [positive, negative]."""
        named = self.settings.positive, self.settings.negative
        owners = np.unique(answers.patients, return_inverse=True)[1]
        suspicion, positive, known = suspects(
            answers.labels, probabilities, self.classes, owners, *named
        )
        return suspicion[owners], np.stack([positive, ~positive & known], axis=1)[owners]


def _flagged(table: Tallied) -> Flagged:
    (found, missed), (alarms, cleared) = table.counts.clip(min=0).round().astype(int).tolist()
    return Flagged(found=found, missed=missed, false_alarms=alarms, cleared=cleared)


def _outer(rows: NDArray[Any], columns: NDArray[Any]) -> Floats:
    return np.asarray(rows[:, :, None] * columns[:, None], np.float64)


def _dealt(total: int, weights: Floats) -> list[int]:
    """Whole numbers that add up to `total`, in proportion to those `weights` that are positive."""
    shares = weights.clip(min=0) + 1e-9
    ends = np.round(total * shares.cumsum() / max(shares.sum(), 1e-9))
    return [int(n) for n in np.diff(ends, prepend=0)]
