"""The task of giving each case one class."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from fedsim.protocol import CalibrationSums, ClassCounts, Description, Evaluation, Scope
from fedsim.settings.sections import Settings, TaskName
from fedsim.tasks import base
from fedsim.tasks.base import Answers, Column, Judgement, Metric, Validation
from fedsim.tasks.classification.counting import by_patient, class_counts, flagged, suspects
from fedsim.tasks.classification.scores import (
    AUROC,
    BALANCED,
    CONSTANT,
    SITE_MEANS,
    ClassScores,
    support,
)
from fedsim.tasks.classification.tallies import ClassTallies

if TYPE_CHECKING:
    from fedsim.tasks.readout import Readout


class Classification(base.Task):
    name: ClassVar[TaskName] = "classification"
    target = "label"
    validated, scorer = CalibrationSums, ClassScores
    tested: ClassVar[type[Evaluation]] = Evaluation
    tallies = ClassTallies

    metrics: ClassVar[Mapping[str, Metric]] = {
        BALANCED: Metric(
            "Balanced accuracy",
            "Balanced",
            "Balanced accuracy is the mean sensitivity over a hospital's diagnoses, so a rare one "
            "counts as much as a common one. For several hospitals it is the mean of theirs.",
            baseline=CONSTANT,
        ),
        AUROC: Metric(
            "AUROC",
            "AUROC",
            "AUROC is the area under the ROC curve, averaged over a hospital's diagnoses and then "
            "over hospitals: 0.5 is chance, and 1 is perfect.",
            is_name=True,
            is_share=False,
        ),
        "accuracy": Metric(
            "Accuracy",
            "Accuracy",
            "Accuracy is the share of all cases with the right answer.",
            baseline="majority_accuracy",
        ),
        "balanced_accuracy": Metric(
            "Balanced accuracy",
            "Balanced",
            "Balanced accuracy is the mean sensitivity over the diagnoses, so a rare one counts as "
            "much as a common one.",
        ),
        "auroc": Metric(
            "AUROC",
            "AUROC",
            "AUROC is the area under the ROC curve, averaged over the diagnoses: 0.5 is chance, "
            "and 1 is perfect.",
            is_name=True,
            is_share=False,
        ),
        "sensitivity": Metric("Sensitivity", "Sensitivity"),
        "specificity": Metric("Specificity", "Specificity"),
    }
    shown: ClassVar[tuple[str, ...]] = (BALANCED, AUROC, "accuracy")
    judged = (BALANCED, "accuracy")
    pooled = ("accuracy", "balanced_accuracy")
    # Plain accuracy would flatter a hospital whose cases nearly all have one diagnosis.
    ranked_by = "balanced_accuracy"
    final = ("accuracy", "balanced_accuracy", "macro_f1", "auroc", "calibration_error")
    repeated: ClassVar[tuple[str, ...]] = (
        *("majority_accuracy", "majority_balanced_accuracy"),
        *("site_majority_accuracy", "site_majority_balanced_accuracy"),
    )
    site_means = SITE_MEANS
    compared: ClassVar[tuple[str, ...]] = ("majority_accuracy",)
    validation = (BALANCED, "balanced_accuracy", "log_loss")
    baselines: ClassVar[Mapping[str, str]] = {
        "majority_": "Always the largest class",
        "site_majority_": "Always each site's largest class",
    }
    has_prevalence = True
    rows = base.Rows(
        key="classes",
        heading="Each class, by the model's likeliest answer",
        noun="Class",
        scores=("sensitivity", "specificity"),
        columns=(
            Column("Cases", "n", "count"),
            Column("Sensitivity", "sensitivity", "interval"),
            Column("Specificity", "specificity", "interval"),
            Column("PPV", "ppv", "score"),
            Column("AUROC", "auroc", "score"),
        ),
    )
    words = base.Words(
        thing="diagnosis",
        things="Diagnoses",
        does="Sorts {input} into {names}",
        scope="The model knows only {names}. Its answer is one of them, even if none is right.",
        so_far="accuracy {accuracy:.1%} on the sites so far",
        spared="no diagnosis is missed in more test cases",
        unlearnt="gives these cases another label",
        renaming="give them as aliases",
        legend="Sensitivity is the share of a class's cases that the model found, and specificity "
        "the share of the other cases that it did not give this class. Balanced accuracy is the "
        "mean of the sensitivities of the classes that have cases.",
    )

    def so_far(self, scores: Mapping[str, float | None]) -> str:
        if scores[BALANCED] is None:
            return super().so_far(scores)
        return f"balanced accuracy {scores[BALANCED]:.1%} within a site, {super().so_far(scores)}"

    def readout(self) -> "type[Readout]":
        from fedsim.tasks.classification.readout import ClassReadout

        return ClassReadout

    def validate(self, answers: Answers, taught: list[str], candidates: int) -> CalibrationSums:
        from fedsim.tasks.classification.calibration import calibration_sums
        from fedsim.tasks.classification.leaning import LeaningMeter

        meter = LeaningMeter(candidates, classes := len(answers.classes))
        sums = calibration_sums(meter.watch(answers.batches(answers.classes)), candidates, classes)
        return sums.model_copy(update={"leanings": meter.leanings()})

    def leanings(self, replies: Mapping[str, CalibrationSums], chosen: int) -> dict[str, Any]:
        return {site: sums.leanings[chosen] for site, sums in replies.items() if sums.leanings}

    def judge(self, answers: Answers, settings: Settings, seed: int) -> Judgement:
        labels, classes, probabilities = answers.labels, answers.classes, answers.probabilities()
        given = np.array(classes)[probabilities.argmax(1)]

        def count(among: NDArray[np.bool_]) -> ClassCounts:
            cases = labels[among], probabilities[among], classes, answers.patients[among]
            named = settings.positive, settings.negative
            counts = class_counts(*cases, seed, *named, answers.floor)
            counts = self.counted(counts, cases[0], given[among], cases[3], seed, settings)
            if among.all():
                counts = counts.model_copy(update={"by_patient": by_patient(*cases, answers.floor)})
            if answers.flagged_from is None:
                return counts
            sides = flagged(*suspects(*cases, *named), answers.flagged_from)
            return counts.model_copy(update={"flagged": sides})

        rows = [
            [[label, classes[row.argmax()], *row.tolist()]]
            for label, row in zip(labels.tolist(), probabilities, strict=True)
        ]
        return Judgement(count, ["label", "answer", *(f"p({name})" for name in classes)], rows)

    def check_validated(
        self, reply: CalibrationSums, site: Description, scope: Scope, candidates: int
    ) -> int:
        if len(reply.leanings) not in (0, len(reply.log_loss)):
            raise ValueError("it does not give a leaning for each candidate")
        if len(reply.log_loss) != candidates:
            raise ValueError(f"it scores {len(reply.log_loss)} candidates in place of {candidates}")
        expected = [site.validation.get(c, 0) if c in site.taught else 0 for c in scope.classes]
        if reply.cases != expected:
            raise base.miscounted("validation")
        return sum(expected)

    def choose(
        self, replies: Sequence[CalibrationSums], sites: Sequence[Description]
    ) -> Validation:
        from fedsim.tasks.classification.calibration import choose

        return choose(replies)

    def chance(self, site: Description, known: Sequence[str]) -> float:
        if not (known and site.splits["test"]):
            return 0.0
        return sum(site.test.get(label, 0) for label in known) / len(known) / site.splits["test"]

    def _check_totals(self, reply: Evaluation, site: Description, scope: Scope) -> None:
        if support(reply.confusion) != site.test:
            raise base.miscounted("test")

    def _check_counts(self, counts: ClassCounts, scope: Scope) -> None:
        true, cases = support(counts.confusion), counts.cases
        answers = {answer for row in counts.confusion.values() for answer in row}
        base.check_known({*answers, *counts.rankings}, scope.classes)
        sizes = {
            name: (sum(ranking.positive.values()), sum(ranking.negative.values()))
            for name, ranking in counts.rankings.items()
        }
        bins, screened = counts.confidence, counts.screening or ()
        if (
            sizes != {c: (true.get(c, 0), cases - true.get(c, 0)) for c in scope.classes}
            or not sum(true.values()) == sum(each.cases for each in bins) == cases
            or any(max(each.correct, each.probability - 0.01) > each.cases for each in bins)
            or sum(n for _, n in counts.flagged or ()) > counts.patients
            or sum(n for _, side in screened for n in side.values()) > counts.patients
        ):
            raise ValueError("its histograms do not count its test cases")
        if (patients := counts.class_patients) is not None and (
            patients.keys() != true.keys()
            or not all(0 < n <= min(true[name], counts.patients) for name, n in patients.items())
            or sum(patients.values()) < counts.patients
        ):
            raise ValueError("its patients of each class cannot have come from its cases")
        if any(
            name not in {*scope.classes, *true}
            or sum(n for _, n in each) != counts.patients
            or each.found + each.missed != (patients or {}).get(name, 0)
            for name, each in (counts.by_patient or {}).items()
        ):
            raise ValueError(base.IMPOSSIBLE_PATIENTS)
        if counts.draws.keys() != {*counts.confusion, *answers} or any(
            correct > min(drawn, answered)
            for own in counts.draws.values()
            for drawn, correct, answered in zip(own.cases, own.correct, own.answered, strict=True)
        ):
            raise ValueError(base.IMPOSSIBLE_DRAWS)
