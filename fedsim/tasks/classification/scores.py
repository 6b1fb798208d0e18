"""The scores of what one site counted in classification, or several together."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from statistics import fmean
from typing import Self

import numpy as np

from fedsim.metrics.changes import against, over_sites
from fedsim.metrics.intervals import (
    FEWEST_OF_A_CLASS,
    NOT_SENT,
    UNDEFINED,
    Estimate,
    Scores,
    estimate_in,
    exact,
    mean_of,
    reported,
)
from fedsim.metrics.ranking import Curve
from fedsim.metrics.reliability import calibration_error, reliability
from fedsim.metrics.screening import Threshold, screening
from fedsim.metrics.shares import Floats, Shares
from fedsim.protocol import RESAMPLES, ClassCounts, Flagged, Holdings, Ranking
from fedsim.tasks.classification.risks import Ranked, benefit_of_rule, risks, shift
from fedsim.tasks.scores import TaskScores

Confusion = Mapping[str, Mapping[str, int]]
"""True class -> answer -> cases."""
BALANCED, AUROC, CONSTANT = SITE_MEANS = (
    "site_mean_balanced",
    "site_mean_auroc",
    "site_mean_constant",
)
"""Scores within each site, over its classes that have enough patients, as plain means over sites.

Unlike pooled scores, they gain nothing from knowing which classes a site has.
"""
_OF_A_CLASS = {
    "sensitivity": "No test case has this class.",
    "specificity": "No test case has another class.",
    "ppv": "The model never gave this answer.",
    "npv": "The model gave no other answer.",
    "f1": "No test case has this class, and the model never gave this answer.",
    "auroc": "AUROC needs test cases with and without this class.",
}
_OF_PATIENTS = {
    "sensitivity": "Nobody counted here has it.",
    "specificity": "Nobody counted here is without it.",
    "ppv": "Nobody counted here got this answer.",
    "npv": "Nobody counted here was spared this answer.",
}
_NO_LEANING = (
    "Risks must be fitted to a hospital's own mix of diagnoses. That takes exact sums of its "
    "validation cases, from its turn on, which this run does not have."
)


class ClassScores(TaskScores):
    _parts: Sequence[ClassCounts]

    def __init__(self, parts: Sequence[ClassCounts], unit: str = "patients") -> None:
        super().__init__(parts, unit)
        self._confusion = pooled(part.confusion for part in parts)
        self._reliability = reliability([part.confidence for part in parts])
        named = {name for row in self._confusion.values() for name in row} | self._confusion.keys()
        self._names = sorted(named | {name for part in parts for name in part.rankings})
        place = {name: index for index, name in enumerate(self._names)}
        sums = np.zeros((3, len(parts), len(place), 1 + RESAMPLES))
        for own, part in zip(sums.swapaxes(0, 1), parts, strict=True):
            for label, answers in part.confusion.items():
                for answer, n in answers.items():
                    own[0, place[label], 0] += n
                    own[1, place[label], 0] += n * (label == answer)
                    own[2, place[answer], 0] += n
            for name, draws in part.draws.items():
                own[:, place[name], 1:] = [draws.cases, draws.correct, draws.answered]
        self._true, self._correct, self._answered = sums

    def by_class(self) -> Shares:
        return self._shares(self._correct, self._true, cells=1).defined()

    def means(self) -> dict[str, Shares]:
        correct, true = (sums.sum(axis=1, keepdims=True) for sums in (self._correct, self._true))
        by_class = self.by_class()
        return {
            "accuracy": replace(self._shares(correct, true), names=["all"]),
            "balanced_accuracy": by_class,
            "macro_f1": self._f1().only(by_class.names),
        }

    def too_few(self) -> dict[str, int] | None:
        patients = Counter[str]()
        for part in self._parts:
            if part.class_patients is None:
                return None
            patients.update(part.class_patients)
        return {name: n for name, n in sorted(patients.items()) if n < FEWEST_OF_A_CLASS}

    def counted(self) -> Shares:
        """One class alone cannot be judged: always answering it would be perfect."""
        every = self.by_class()
        if (few := self.too_few()) is None:
            return every
        enough = {*every.names} - few.keys()
        return every.only(enough if len(enough) > 1 else ())

    def of_one_site(self) -> dict[str, Estimate]:
        if not (names := (counted := self.counted()).names):
            return dict.fromkeys(SITE_MEANS, UNDEFINED)
        return {
            BALANCED: counted.mean(),
            AUROC: mean_of([self._areas[name] for name in names], inflation=len(names)),
            CONSTANT: Estimate(1 / len(names), None),
        }

    def values(self) -> dict[str, float | None]:
        each = [Estimate(site.counted().value(), None) for site in self._sites]
        return super().values() | {BALANCED: mean_of(each).value}

    def changes(self, before: Self, *, paired: bool) -> Scores:
        sites = zip(before._sites, self._sites, strict=True)
        within = over_sites(((old.counted(), new.counted()) for old, new in sites), paired=paired)
        return super().changes(before, paired=paired) | {BALANCED: within}

    def overall(self) -> Scores:
        estimates = {name: shares.mean() for name, shares in self.means().items()}
        estimates["auroc"] = mean_of(list(self._areas.values()), inflation=len(self._areas))
        estimates["calibration_error"] = Estimate(calibration_error(self._reliability), None)
        sites = [site.of_one_site() for site in self._sites]
        estimates |= {name: mean_of([site[name] for site in sites]) for name in SITE_MEANS}
        reasons = dict.fromkeys(estimates, "There is no test case.")
        if self.cases:
            reasons["auroc"] = "AUROC needs test cases of a learnt class, and of another class."
            reasons |= dict.fromkeys(
                SITE_MEANS,
                f"Too small to judge: that takes two classes with {FEWEST_OF_A_CLASS} test "
                f"{self.unit} each at one site.",
            )
            if estimates[BALANCED].value is not None:
                reasons[AUROC] = reasons["auroc"]
            if self._noises:
                unsent = ["auroc", "calibration_error"]
                reasons |= dict.fromkeys(unsent + [AUROC] * any(self._judged(sites)), NOT_SENT)
        scores = self._sizes() | self._baselines() | self._reported(estimates, reasons)
        floors = {name: f"site_majority_{name}" for name in ("accuracy", "balanced_accuracy")}
        return scores | {
            "sites_judged": sum(self._judged(sites)),
            **({} if self._parts[1:] else {"too_few": self.too_few()}),
            "against_baseline": {
                name: against(scores[floor], estimate_in(scores, name))
                for name, floor in (floors | {BALANCED: CONSTANT}).items()
            },
            "missed": {
                label: {"n": n, "missed": n - self._confusion[label].get(label, 0)}
                for label, n in support(self._confusion).items()
            },
        }

    def details(self, threshold: Threshold | None = None) -> Scores:
        rows = sorted(self._confusion.items())
        return {
            "classes": self._classes(),
            "confusion": {label: dict(sorted(row.items())) for label, row in rows},
            "reliability": self._reliability,
            "screening": threshold and self.screening(threshold),
        }

    def at_a_stage(self, threshold: Threshold | None) -> Scores:
        found = threshold and self.screening(threshold)
        return {"screening": found and {k: v for k, v in found.items() if k != "roc"}}

    def class_changes(self, before: TaskScores, *, paired: bool) -> Scores:
        changes = super().class_changes(before, paired=paired)
        own = self.by_class()
        totals = dict(zip(own.names, own.totals.tolist(), strict=True))
        for change, cases in ((change, totals[name]) for name, change in changes.items()):
            missed = {end: round(cases * (1 - change[end])) for end in ("before", "after")}
            change["missed"] = missed | {"of": round(cases)}
        return changes

    def screening(self, threshold: Threshold) -> Scores:
        rankings = (part.screening for part in self._parts if part.screening)
        sides = [part.flagged for part in self._parts if part.flagged]
        scores = screening(rankings, threshold, self.unit, sides, self._noise("screening"))
        scores["estimated"] = bool(self._noises)
        left_out = self.patients - scores["positive"] - scores["negative"]
        return scores | {"left_out": 0 if self._noises else left_out}

    def risks(
        self,
        sites: Sequence[Holdings],
        leanings: Mapping[str, Mapping[str, float]],
        positive: Collection[str],
        threshold: Threshold | None,
    ) -> Scores:
        rule = threshold and benefit_of_rule(self.screening(threshold))
        found: Scores = {"classes": None, "screening": None, "screening_rule": rule}
        tested = [(site, part) for site, part in zip(sites, self._parts, strict=True) if part.cases]
        if self._noises or not tested or any(site.site not in leanings for site, _ in tested):
            reason = _NO_LEANING if tested else "There is no test case."
            return found | {"undefined": {"classes": NOT_SENT if self._noises else reason}}

        def of(
            names: Collection[str],
            rankings: Sequence[Ranking | None],
            patients: tuple[float, float] | None = None,
        ) -> Scores | None:
            ranked = {}
            for (site, _), ranking in zip(tested, rankings, strict=True):
                if ranking is None or (by := shift(site, leanings[site.site], names)) is None:
                    return None
                ranked[site.site] = Ranked(ranking, by, site.min_class_size > 1)
            factors = {site: float(np.exp(each.shift)) for site, each in ranked.items()}
            return risks([*ranked.values()], patients, self.unit) | {"odds_factors": factors}

        each = {
            name: of([name], [part.rankings.get(name) for _, part in tested], patients)
            for name, patients in self._effective.items()
        }
        return found | {
            "classes": {name: own for name, own in each.items() if own},
            "screening": of(positive, [part.screening for _, part in tested]),
            "undefined": {},
        }

    def _scored(self, part: ClassCounts) -> Collection[str]:
        return {*part.rankings, *part.confusion}

    def _of_patients(self, told: Sequence[Flagged]) -> Scores:
        return rates_of_patients(told, self.unit)

    @staticmethod
    def _judged(sites: Sequence[Mapping[str, Estimate]]) -> list[bool]:
        return [site[BALANCED].value is not None for site in sites]

    @property
    def _sites(self) -> list[Self]:
        return self._apart if self._parts[1:] else [self] * len(self._parts)

    @cached_property
    def _apart(self) -> list[Self]:
        return [type(self)([part], self.unit) for part in self._parts]

    def _classes(self) -> Scores:
        true, hits, answered = self._true, self._correct, self._answered
        total = true.sum(axis=1, keepdims=True)
        rejected = total - true - answered + hits
        estimates = {
            "sensitivity": self._shares(hits, true, cells=1).each(),
            "specificity": self._shares(rejected, total - true).each(),
            "ppv": self._shares(hits, answered).each(),
            "npv": self._shares(rejected, total - answered).each(),
            "f1": self._f1().each(),
            "auroc": self._areas,
        }
        cells = {
            "n": true,
            "true_positives": hits,
            "false_negatives": true - hits,
            "false_positives": answered - hits,
            "true_negatives": rejected,
        }
        classes = {}
        for index, name in enumerate(self._names):
            learnt = any(name in part.rankings for part in self._parts)
            unlearnt = {} if learnt else {"auroc": "The model has not learnt this class."}
            unlearnt = {"auroc": NOT_SENT} if self._noises else unlearnt
            own = {score: each[name] for score, each in estimates.items()}
            classes[name] = {
                **{key: int(sums[:, index, 0].sum()) for key, sums in cells.items()},
                **self._reported(own, _OF_A_CLASS | unlearnt),
                "roc": self._curve(name).points(),
            }
        return classes

    def _shares(self, part: Floats, whole: Floats, cells: int | None = None) -> Shares:
        """A part is a sum of so many `cells` of a tally, by default of one for each class."""
        noise = self._noise() * (cells or len(self._names))
        return Shares(self._names, part, whole, self._parts, noise=noise)

    def _f1(self) -> Shares:
        return replace(self._shares(2 * self._correct, self._true + self._answered), binary=False)

    @cached_property
    def _effective(self) -> dict[str, tuple[float, float]]:
        """The patients of equal weight that the cases with and without each class are worth."""
        sides = self._true, self._true.sum(axis=1, keepdims=True) - self._true
        ups, downs = (self._shares(side, side).patients.tolist() for side in sides)
        return dict(zip(self._names, zip(ups, downs, strict=True), strict=True))

    @cached_property
    def _areas(self) -> dict[str, Estimate]:
        return {name: self._curve(name).area(sides) for name, sides in self._effective.items()}

    def _curve(self, name: str) -> Curve:
        return Curve(part.rankings[name] for part in self._parts if name in part.rankings)

    def _baselines(self) -> Scores:
        by_site = (always_largest(part.confusion) for part in self._parts)
        answers = {
            "majority": always_largest(self._confusion),
            "site_majority": pooled(by_site),
        }
        return {
            f"{prefix}_{score.__name__}": score(table)
            for prefix, table in answers.items()
            for score in (accuracy, balanced_accuracy)
        }


def rates_of_patients(told: Sequence[Flagged], unit: str) -> Scores:
    found, missed, alarms, cleared = (
        sum(getattr(each, key) for each in told) for key in Flagged.model_fields
    )
    estimates = {
        "sensitivity": exact(found, found + missed),
        "specificity": exact(cleared, cleared + alarms),
        "ppv": exact(found, found + alarms),
        "npv": exact(cleared, cleared + missed),
    }
    return {
        "n": found + missed,
        "true_positives": found,
        "false_negatives": missed,
        "false_positives": alarms,
        "true_negatives": cleared,
    } | reported(estimates, _OF_PATIENTS, found + missed + alarms + cleared, unit)


def pooled(tables: Iterable[Confusion]) -> Confusion:
    total: dict[str, Counter[str]] = defaultdict(Counter)
    for table in tables:
        for label, answers in table.items():
            total[label].update(answers)
    return total


def support(table: Confusion) -> dict[str, int]:
    """The cases of each class that has any."""
    return {label: n for label in sorted(table) if (n := sum(table[label].values()))}


def accuracy(table: Confusion) -> float | None:
    correct = sum(answers.get(label, 0) for label, answers in table.items())
    return correct / n if (n := sum(support(table).values())) else None


def balanced_accuracy(table: Confusion) -> float | None:
    """Mean sensitivity over the classes that have cases, those the model never learnt included."""
    sensitivities = [table[label].get(label, 0) / n for label, n in support(table).items()]
    return fmean(sensitivities) if sensitivities else None


def always_largest(table: Confusion) -> Confusion:
    """The same cases, all given their own largest class: the best that one answer can do."""
    sizes = support(table)
    return {label: {max(sizes, key=sizes.__getitem__): n} for label, n in sizes.items()}
