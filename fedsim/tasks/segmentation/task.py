"""The task of outlining structures."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from fedsim import protocol
from fedsim.protocol import Description, MaskCounts, MaskEvaluation, MaskValidation, Scope
from fedsim.settings.sections import Idle, Settings
from fedsim.tasks import base
from fedsim.tasks.base import Answers, Column, Judgement, Metric, Validation
from fedsim.tasks.segmentation import overlaps
from fedsim.tasks.segmentation.scores import MaskScores

if TYPE_CHECKING:
    from fedsim.tasks.readout import Readout


class Segmentation(base.Task):
    name = "segmentation"
    target = "mask"
    validated, tested, scorer = MaskValidation, MaskEvaluation, MaskScores

    # A decoder starts from nothing, and needs finer tokens and more steps than a classifier.
    defaults: ClassVar[Mapping[str, Any]] = {
        "image.size": 224,
        "train.batch_size": 4,
        "fusion.warm_start": True,
    }
    idle: ClassVar[Idle] = dict.fromkeys(
        ("positive", "negative", "target_sensitivity"), "segmentation has no classes"
    )
    idle_in_loss: ClassVar[Idle] = dict.fromkeys(
        ("train.logit_scale", "train.balance_classes"),
        "segmentation's loss is Dice and cross-entropy, on a decoder's own logits",
    )

    metrics: ClassVar[Mapping[str, Metric]] = {
        "dice": Metric(
            "Dice",
            "Dice",
            "Dice is the overlap between the model's outline and the true one: 100% is a perfect "
            "match.",
            is_name=True,
        ),
        "false_alarm_rate": Metric(
            "False outlines",
            "Alarms",
            "A false outline is one drawn in a case that lacks the structure: lower is better.",
            lower_is_better=True,
        ),
    }
    shown = validation = ("dice", "false_alarm_rate")
    judged = final = ("dice",)
    ranked_by = "dice"
    repeated = compared = ("false_alarm_rate",)
    rows = base.Rows(
        key="structures",
        heading="Each structure at the end",
        noun="Structure",
        scores=shown,
        columns=(
            Column("Cases with it", "present", "count"),
            Column("Dice", "dice", "interval"),
            Column("Cases without", "absent", "count"),
            Column("Alarms", "false_alarm_rate", "score"),
        ),
        note="Alarms: how often a structure was drawn in a case that lacks it.",
    )
    words = base.Words(
        thing="structure",
        things="Structures",
        does="Outlines {names} in {input}",
        scope="The structures that the model can outline: {names}.",
        so_far="Dice {dice:.1%} on the sites so far",
        spared="no structure has a lower Dice",
        unlearnt="outlines none of them",
        renaming="name them so under [structures]",
        legend="Dice is the overlap with your outline, over the cases that have the structure. A "
        "false outline is one that the model drew in a case that lacks it.",
    )

    def readout(self) -> "type[Readout]":
        from fedsim.tasks.segmentation.readout import MaskReadout

        return MaskReadout

    def validate(self, answers: Answers, taught: list[str], candidates: int) -> MaskValidation:
        sums = overlaps.summed_overlaps(overlaps.of_each(answers.masks(taught), len(taught)))
        return MaskValidation(structures=dict(zip(taught, sums, strict=True)))

    def judge(self, answers: Answers, settings: Settings, seed: int) -> Judgement:
        """A structure that no mask at the site has is unknown there, and is not scored."""
        tested, outlined = answers.held()
        scored = sorted(tested | outlined.intersection(answers.classes))
        found = overlaps.of_each(answers.masks(scored), len(scored))

        def count(among: NDArray[np.bool_]) -> MaskCounts:
            return overlaps.mask_counts(found[among], scored, answers.patients[among], seed)

        rows = [
            [
                [name, dice, None] if present else [name, None, int(alarm)]
                for name, (present, dice, _, alarm) in zip(scored, case, strict=True)
            ]
            for case in found.tolist()
        ]
        return Judgement(count, ["structure", "dice", "false_alarm"], rows)

    def check_validated(
        self, reply: MaskValidation, site: Description, scope: Scope, candidates: int
    ) -> int:
        expected = {name: site.validation.get(name, 0) for name in site.taught}
        _check_structures(reply.structures, expected, site, "validation")
        return site.splits["validation"]

    def choose(self, replies: Sequence[MaskValidation]) -> Validation:
        """A mask is the likeliest structure at each pixel, so there is nothing to choose."""
        table = overlaps.pooled(reply.structures for reply in replies)
        each = [next(iter(reply.structures.values())) for reply in replies]
        cases = sum(overlap.present + overlap.absent for overlap in each)
        alarms = overlaps.false_alarm_rate(table)
        return Validation(0, {"dice": overlaps.dice(table), "false_alarm_rate": alarms, "n": cases})

    def _check_totals(self, reply: MaskEvaluation, site: Description, scope: Scope) -> None:
        expected = dict.fromkeys(site.classes.keys() & scope.classes, 0) | site.test
        _check_structures(reply.structures, expected, site, "test")

    def _check_counts(self, counts: MaskCounts, scope: Scope) -> None:
        if counts.draws.keys() != counts.structures.keys() or any(
            dice > present + 1e-3
            for draws in counts.draws.values()
            for dice, present in zip(draws.dice, draws.present, strict=True)
        ):
            raise ValueError(base.IMPOSSIBLE_DRAWS)


def _check_structures(
    table: overlaps.Overlaps, expected: dict[str, int], site: Description, split: protocol.SplitName
) -> None:
    counted = {name: (overlap.present, overlap.absent) for name, overlap in table.items()}
    if counted != {name: (n, site.splits[split] - n) for name, n in expected.items()}:
        raise base.miscounted(split)
