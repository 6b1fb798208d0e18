"""The task of saying, for each of several findings, whether a case has it."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from fedsim.errors import first_few
from fedsim.metrics.intervals import FEWEST_OF_A_CLASS
from fedsim.metrics.reliability import SMALLEST_PROBABILITY
from fedsim.protocol import CalibrationSums, Description, FindingCounts, FindingEvaluation, Scope
from fedsim.settings.sections import Idle, Settings
from fedsim.tasks import base
from fedsim.tasks.base import Answers, Column, Judgement, Metric, Validation
from fedsim.tasks.findings.counting import REPORTED_FROM, by_patient, finding_counts
from fedsim.tasks.findings.scores import AUROC, BALANCED, PRECISION, FindingScores
from fedsim.tasks.findings.tallies import FindingTallies, answered

if TYPE_CHECKING:
    from fedsim.tasks.readout import Readout


class Findings(base.Task):
    name = "multilabel"
    target = "findings"
    validated, tested, scorer = CalibrationSums, FindingEvaluation, FindingScores
    tallies = FindingTallies

    idle: ClassVar[Idle] = {
        **dict.fromkeys(
            ("positive", "negative", "target_sensitivity"), "each finding is scored by itself"
        ),
        "train.balance_classes": "a finding always counts as much as its absence",
    }

    metrics: ClassVar[Mapping[str, Metric]] = {
        AUROC: Metric(
            "AUROC",
            "AUROC",
            "AUROC is how often a case with a finding scores higher than one without it from the "
            "same hospital, averaged over the findings: 50% is chance, and 100% is perfect.",
            is_name=True,
        ),
        BALANCED: Metric(
            "Balanced accuracy",
            "Balanced",
            "Balanced accuracy is the mean of a finding's sensitivity and specificity, averaged "
            "over the findings: 50% is chance.",
        ),
        PRECISION: Metric(
            "Average precision",
            "Av. precision",
            "Average precision is how many of the cases at the top of a hospital's list truly have "
            "the finding. Chance is the share of its cases that have it.",
        ),
    }
    shown = final = (AUROC, BALANCED, PRECISION)
    judged = (AUROC, BALANCED)
    ranked_by, of_a_patient = AUROC, BALANCED
    repeated = compared = ()
    validation = (BALANCED, "log_loss")
    rows = base.Rows(
        key="findings",
        heading="Each finding at the end",
        noun="Finding",
        scores=(AUROC, "sensitivity", "specificity"),
        columns=(
            Column("Cases with it", "present", "count"),
            Column("Cases without", "absent", "count"),
            Column("AUROC", AUROC, "interval"),
            Column("Av. precision", PRECISION, "score"),
            Column("Sensitivity", "sensitivity", "score"),
            Column("Specificity", "specificity", "score"),
        ),
        note="A case in which a finding is unknown counts on neither side.",
    )
    words = base.Words(
        thing="finding",
        things="Findings",
        does="Looks for {names} in {input}",
        scope="The model looks only for {names}. It may report several of them, or none.",
        so_far=f"AUROC {{{AUROC}:.1%}} on the sites so far",
        spared="no finding has a lower AUROC",
        unlearnt="reports none of them",
        renaming="give them as aliases",
        legend="AUROC is how often a case with a finding scores higher than one without it. "
        "Sensitivity is the share of the cases with it in which the model reported it, and "
        "specificity the share of those without it in which it did not.",
    )

    def readout(self) -> "type[Readout]":
        from fedsim.tasks.findings.readout import FindingReadout

        return FindingReadout

    def validate(self, answers: Answers, taught: list[str], candidates: int) -> CalibrationSums:
        """Its columns are each of the model's findings absent, and then present."""
        classes = answers.classes
        cases, sums = np.zeros(2 * len(classes), int), np.zeros((2, candidates, 2 * len(classes)))
        for probabilities, targets in answers.batches(classes):
            truth = np.where(np.isin(classes, taught), targets.cpu().numpy(), -1)
            members, given = np.hstack([truth == 0, truth == 1]), probabilities.cpu().numpy()
            right = np.dstack([given < REPORTED_FROM, given >= REPORTED_FROM])
            losses = -np.log(np.dstack([1 - given, given]).clip(SMALLEST_PROBABILITY, 1))
            cases += members.sum(0)
            sums += (np.stack([right, losses]) * members).sum(2)
        correct, log_loss = sums[0].astype(int).tolist(), sums[1].tolist()
        return CalibrationSums(cases=cases.tolist(), correct=correct, log_loss=log_loss)

    def judge(self, answers: Answers, settings: Settings, seed: int) -> Judgement:
        names = sorted({*answers.held()[0], *answers.classes})
        truth, given = answered(answers, names)

        def count(among: NDArray[np.bool_]) -> FindingCounts:
            whose, floor = answers.patients[among], answers.floor
            columns = zip(names, truth[among].T, given[among].T, strict=True)
            known = {name: (own, said, whose) for name, own, said in columns if (own >= 0).any()}
            patients = {name: by_patient(*own, floor) for name, own in known.items()}
            return FindingCounts(
                cases=len(whose),
                patients=len(np.unique(whose)),
                findings={name: finding_counts(*own, seed, floor) for name, own in known.items()},
                by_patient={k: v for k, v in patients.items() if v} if among.all() else None,
            )

        rows = [
            [
                [name, None if state < 0 else state, int(chance >= REPORTED_FROM), chance]
                for name, state, chance in zip(names, *case, strict=True)
            ]
            for case in zip(truth.tolist(), given.tolist(), strict=True)
        ]
        return Judgement(count, ["finding", "present", "reported", "probability"], rows)

    def check_validated(
        self, reply: CalibrationSums, site: Description, scope: Scope, candidates: int
    ) -> int:
        if len(reply.log_loss) != candidates:
            raise ValueError(f"it scores {len(reply.log_loss)} candidates in place of {candidates}")
        has = [site.validation.get(c, 0) if c in site.taught else 0 for c in scope.classes]
        lacks, cases = reply.cases[: len(has)], site.splits["validation"]
        if reply.cases[len(has) :] != has or max(np.add(has, lacks)) > cases:
            raise base.miscounted("validation")
        return cases

    def choose(
        self, replies: Sequence[CalibrationSums], sites: Sequence[Description]
    ) -> Validation:
        from fedsim.tasks.classification.calibration import choose

        candidate, scores, _ = choose(replies)
        known = (np.reshape(reply.cases, (2, -1)).sum(0) for reply in replies)
        own = {BALANCED: scores["site_mean_balanced"], "log_loss": scores["log_loss"]}
        return Validation(candidate, own | {"n": sum(int(cases.max()) for cases in known)})

    def chance(self, site: Description, known: Sequence[str]) -> float:
        return 0.5

    def remarks(self, scores: Mapping[str, Any]) -> list[str]:
        if not (few := sorted(scores["findings"].keys() - scores["findings_judged"])):
            return []
        return [
            f"Left out of the means over findings: {first_few(few, 12)}. It takes "
            f"{FEWEST_OF_A_CLASS} test {scores['unit']} with a finding, and as many without, at "
            "sites that have enough of both to send an AUROC."
        ]

    def remarks_on_estimates(self, scores: Mapping[str, Any]) -> list[str]:
        return self.remarks(scores)

    def _check_totals(self, reply: FindingEvaluation, site: Description, scope: Scope) -> None:
        counted = {name: each.found + each.missed for name, each in reply.findings.items()}
        if {name: n for name, n in counted.items() if n} != site.test:
            raise base.miscounted("test")
        base.check_known(counted, {*scope.classes, *site.test})

    def _check_counts(self, counts: FindingCounts, scope: Scope) -> None:
        for each in counts.findings.values():
            sides = each.false_alarms + each.cleared, each.found + each.missed
            if sum(sides) > counts.cases or (each.auroc is not None and not all(sides)):
                raise base.miscounted("test")
            if not all(bool(n) <= own <= n for own, n in zip(each.patients, sides, strict=True)):
                raise ValueError(base.IMPOSSIBLE_PATIENTS)
            if not each.draws or (each.auroc is None) != (each.draws.ordered is None):
                raise ValueError(base.IMPOSSIBLE_DRAWS)
        for name, own in (counts.by_patient or {}).items():
            if name not in counts.findings or sum(n for _, n in own) > counts.patients:
                raise ValueError(base.IMPOSSIBLE_PATIENTS)
