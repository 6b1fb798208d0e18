"""How the server checks and reads the sites' validation and test counts, for each task.

Each check raises ValueError with the reason.
"""

from collections.abc import Collection, Sequence
from typing import Any, ClassVar, NamedTuple

from fedsim import protocol
from fedsim.protocol import Description, Scope
from fedsim.statistics.familiarity import check_histogram
from fedsim.tasks.classification import confusion as classification
from fedsim.tasks.classification.calibration import choose
from fedsim.tasks.segmentation import overlaps as segmentation


class Validation(NamedTuple):
    candidate: int
    scores: dict[str, float | None]


class Classification:
    validated: ClassVar[Any] = protocol.CalibrationSums
    tested: ClassVar[Any] = protocol.Evaluation

    def check_validated(
        self, reply: protocol.CalibrationSums, site: Description, scope: Scope, candidates: int
    ) -> None:
        if len(reply.log_loss) != candidates:
            raise ValueError(f"it scores {len(reply.log_loss)} candidates in place of {candidates}")
        expected = [site.validation.get(c, 0) if c in site.taught else 0 for c in scope.classes]
        if reply.cases != expected:
            raise ValueError("it does not count the validation cases that the site described")
        check_histogram(reply.strangeness, sum(expected))

    def choose(self, replies: Sequence[protocol.CalibrationSums]) -> Validation:
        candidate, cases, accuracy, log_loss = choose(replies)
        return Validation(
            candidate, {"balanced_accuracy": accuracy, "log_loss": log_loss, "n": cases}
        )

    def check_tested(self, reply: protocol.Evaluation, site: Description, scope: Scope) -> None:
        if classification.support(reply.confusion) != site.test:
            raise ValueError("it does not count the test cases that the site described")
        for counts in _all_counts(reply, site):
            _check_class_counts(counts, scope)
        if sum(reply.validation_positives.values()) > site.splits["validation"]:
            raise ValueError("it has more validation patients than the site described")
        _check_sums(reply, site, scope)


class Segmentation:
    validated: ClassVar[Any] = protocol.MaskValidation
    tested: ClassVar[Any] = protocol.MaskEvaluation

    def check_validated(
        self, reply: protocol.MaskValidation, site: Description, scope: Scope, candidates: int
    ) -> None:
        expected = {name: site.validation.get(name, 0) for name in site.taught}
        _check_structures(reply.structures, expected, site, "validation")
        check_histogram(reply.strangeness, site.splits["validation"])

    def choose(self, replies: Sequence[protocol.MaskValidation]) -> Validation:
        """A mask is the likeliest structure at each pixel, so there is nothing to choose."""
        table = segmentation.pooled(reply.structures for reply in replies)
        each = [next(iter(reply.structures.values())) for reply in replies]
        cases = sum(overlap.present + overlap.absent for overlap in each)
        alarms = segmentation.false_alarm_rate(table)
        return Validation(
            0, {"dice": segmentation.dice(table), "false_alarm_rate": alarms, "n": cases}
        )

    def check_tested(self, reply: protocol.MaskEvaluation, site: Description, scope: Scope) -> None:
        expected = dict.fromkeys(site.classes.keys() & scope.classes, 0) | site.test
        _check_structures(reply.structures, expected, site, "test")
        for counts in _all_counts(reply, site):
            if counts.draws.keys() != counts.structures.keys() or any(
                dice > present + 1e-3
                for draws in counts.draws.values()
                for dice, present in zip(draws.dice, draws.present, strict=True)
            ):
                raise ValueError("its draws of patients cannot have come from its cases")
        _check_sums(reply, site, scope)


TASKS: dict[str, Any] = {"classification": Classification(), "segmentation": Segmentation()}


def _all_counts(
    reply: protocol.Evaluation | protocol.MaskEvaluation, site: Description
) -> list[Any]:
    """Those of all test cases, and of each subgroup."""
    columns = [list(groups.values()) for groups in reply.subgroups.values()]
    every: list[Any] = [reply, *(counts for groups in columns for counts in groups)]
    if (
        reply.cases != site.splits["test"]
        or any(sum(counts.cases for counts in groups) > reply.cases for groups in columns)
        or not all(bool(each.cases) <= each.patients <= each.cases for each in every)
    ):
        raise ValueError("it does not count the test cases that the site described")
    return every


def _check_class_counts(counts: protocol.ClassCounts, scope: Scope) -> None:
    support = classification.support(counts.confusion)
    answers = {answer for row in counts.confusion.values() for answer in row}
    _check_known({*answers, *counts.rankings}, scope.classes)
    sizes = {
        name: (sum(ranking.positive.values()), sum(ranking.negative.values()))
        for name, ranking in counts.rankings.items()
    }
    bins, screened = counts.confidence, counts.screening
    if (
        sizes != {c: (support.get(c, 0), counts.cases - support.get(c, 0)) for c in scope.classes}
        or not sum(support.values()) == sum(each.cases for each in bins) == counts.cases
        or any(max(each.correct, each.probability - 0.01) > each.cases for each in bins)
        or (screened and sum(n for _, side in screened for n in side.values()) > counts.patients)
    ):
        raise ValueError("its histograms do not count its test cases")
    if counts.draws.keys() != {*counts.confusion, *answers} or any(
        correct > min(cases, answered)
        for draws in counts.draws.values()
        for cases, correct, answered in zip(draws.cases, draws.correct, draws.answered, strict=True)
    ):
        raise ValueError("its draws of patients cannot have come from its cases")


def _check_structures(
    table: segmentation.Overlaps,
    expected: dict[str, int],
    site: Description,
    split: protocol.SplitName,
) -> None:
    counted = {name: (overlap.present, overlap.absent) for name, overlap in table.items()}
    if counted != {name: (n, site.splits[split] - n) for name, n in expected.items()}:
        raise ValueError(f"it does not count the {split} cases that the site described")


def _check_sums(reply: protocol.Tested, site: Description, scope: Scope) -> None:
    cases = site.splits["test"]
    for routed, known in ((reply.routed, scope.sites), (reply.routed_groups, scope.groups)):
        if routed and sum(routed.values()) != cases:
            raise ValueError("it does not route the test cases that the site described")
        _check_known(routed, known)
    if (reply.unfamiliar or 0) > cases or abs(reply.clip_cosine or 0) > 1.001 * cases:
        raise ValueError("its sums are larger than its test cases can give")


def _check_known(names: Collection[str], known: Collection[str]) -> None:
    if not set(names) <= set(known):
        raise ValueError("it names a class or a site that the model does not know")
