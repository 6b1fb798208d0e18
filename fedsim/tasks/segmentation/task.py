"""The task of outlining structures."""

from collections.abc import Mapping, Sequence
from itertools import product
from operator import itemgetter
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from fedsim import protocol
from fedsim.errors import first_few
from fedsim.protocol import (
    Description,
    Healthy,
    MaskCounts,
    MaskEvaluation,
    MaskValidation,
    Overlap,
    Scope,
)
from fedsim.settings.sections import Idle, Settings
from fedsim.tasks import base
from fedsim.tasks.base import Answers, Column, Judgement, Metric, Validation
from fedsim.tasks.segmentation import boundaries, gate, overlaps
from fedsim.tasks.segmentation.lesions import matching, volumes
from fedsim.tasks.segmentation.lesions.scores import tables
from fedsim.tasks.segmentation.scores import MaskScores
from fedsim.tasks.segmentation.tallies import MaskTallies

if TYPE_CHECKING:
    from torch import Tensor

    from fedsim.tasks.readout import Readout
    from fedsim.tensors import Tensors

_OF_A_CASE = (
    *("structure", "dice", "false_alarm", "hd95_mm"),
    *("lesions_found", "lesions_missed", "false_lesions", "true_ml", "drawn_ml"),
)


class Segmentation(base.Task):
    name = "segmentation"
    target = "mask"
    validated, tested, scorer = MaskValidation, MaskEvaluation, MaskScores
    tallies = MaskTallies

    # A decoder starts from nothing, and needs finer tokens and more steps than a classifier.
    defaults: ClassVar[Mapping[str, Any]] = {
        "image.size": 224,
        "train.batch_size": 4,
        "train.repeats": 4,
        "train.dropout": 0.2,
        "decoder.unet": True,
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
    repeated = ("false_alarm_rate", "healthy_with_mask", "hd95_mm")
    compared = ("false_alarm_rate",)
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
        sums = np.zeros((candidates, len(gate.THRESHOLDS), len(taught), 4))
        places = [answers.classes.index(name) for name in taught]
        for case in answers.masks(taught):
            for own, probabilities in zip(sums, case.probabilities, strict=True):
                found = overlaps.of_each([(case.truth, case.drawn(probabilities))], len(taught))[0]
                presence = gate.peak(probabilities[None, 1:])[0, places].numpy()
                own += gate.under_each_threshold(found, presence)
        return MaskValidation(
            candidates=[
                {name: overlaps.summed_overlaps(own[None, :, at]) for at, name in enumerate(taught)}
                for own in sums
            ]
        )

    def judge(self, answers: Answers, settings: Settings, seed: int) -> Judgement:
        """A structure that no mask at the site has is unknown there, and is not scored."""
        tested, outlined = answers.held()
        scored = sorted(tested | outlined.intersection(answers.classes))
        found = np.zeros((len(answers.patients), len(scored), 4))
        distances = np.full(found.shape[:2], np.nan)
        lesions, sizes = np.zeros((*distances.shape, 3), np.int64), np.zeros((*distances.shape, 2))
        for index, case in enumerate(answers.masks(scored)):
            pair = case.truth, case.drawn(case.probabilities[0])
            found[index] = overlaps.of_each([pair], len(scored))[0]
            for at in range(len(scored)):
                truth, answer = both = [(mask == 1 + at).numpy() for mask in pair]
                lesions[index, at] = matching.matched(truth, answer)
                sizes[index, at] = [volumes.millilitres(mask, case.spacing) for mask in both]
                if case.spacing:
                    distances[index, at] = boundaries.hd95(truth, answer, case.spacing)

        def count(among: NDArray[np.bool_]) -> MaskCounts:
            patients, floor = answers.patients[among], answers.floor
            counts = overlaps.mask_counts(found[among], scored, patients, seed)
            sums = dict(zip(scored, map(boundaries.summed, distances[among].T), strict=True))
            pieces = (matching.summed(own, patients) for own in lesions[among].swapaxes(0, 1))
            more: dict[str, Any] = {
                "boundaries": sums,
                "lesions": dict(zip(scored, pieces, strict=True)),
            }
            if among.all():
                each = (volumes.summed(own, patients, floor) for own in sizes.swapaxes(0, 1))
                more["volumes"] = {name: own for name, own in zip(scored, each, strict=True) if own}
                more["by_patient"] = overlaps.by_patient(found, scored, patients, floor)
            return counts.model_copy(update=more)

        rows = [
            [
                [name, *([dice, None, length] if has else [None, int(alarm), None]), *pieces, *ml]
                for name, (has, dice, _, alarm), length, pieces, ml in zip(
                    scored, *case, strict=True
                )
            ]
            for case in zip(
                found.tolist(),
                _or_none(distances),
                lesions.tolist(),
                map(_or_none, sizes),
                strict=True,
            )
        ]
        return Judgement(count, [*_OF_A_CASE], rows)

    def check_validated(
        self, reply: MaskValidation, site: Description, scope: Scope, candidates: int
    ) -> int:
        steps = {len(each) for table in reply.candidates for each in table.values()}
        if len(reply.candidates) != candidates or steps - {len(gate.THRESHOLDS)}:
            raise ValueError("it does not score each candidate under each threshold")
        expected = {name: site.validation.get(name, 0) for name in site.taught}
        for table, step in product(reply.candidates, range(len(gate.THRESHOLDS))):
            _check_structures(_at(table, step), expected, site, "validation")
        return site.splits["validation"]

    def choose(self, replies: Sequence[MaskValidation], sites: Sequence[Description]) -> Validation:
        """Each candidate gets its best thresholds, and is then judged by the mean over sites.

        So a small site does not pay for a large one's gain. Of equals, the first is chosen.
        """
        if not replies:
            return Validation(0, {"dice": None, "false_alarm_rate": None, "n": 0})
        lacked = {name for s in sites for name in s.taught if s.train[name] < s.splits["train"]}
        options = []
        for index, sums in enumerate(zip(*(r.candidates for r in replies), strict=True)):
            steps = gate.best_steps(sums, lacked)
            tables = [{name: each[steps[name]] for name, each in own.items()} for own in sums]
            options.append((sum(map(_mean_merit, tables)), index, steps, overlaps.pooled(tables)))
        _, best, steps, table = max(options, key=itemgetter(0))
        thresholds = {name: gate.THRESHOLDS[step] for name, step in steps.items()}
        firsts = [next(iter(reply.candidates[0].values()))[0] for reply in replies]
        scores = {
            "dice": overlaps.dice(table),
            "false_alarm_rate": overlaps.false_alarm_rate(table),
            "n": sum(overlap.present + overlap.absent for overlap in firsts),
        }
        return Validation(best, scores, thresholds)

    def chosen_tensors(self, validation: Validation, classes: Sequence[str]) -> "Tensors":
        import torch

        return {gate.GATE: torch.tensor([validation.gate.get(name, 0.0) for name in classes])}

    def finished(self, probabilities: "Tensor", model: "Tensors") -> "Tensor":
        if gate.GATE not in model:
            return probabilities
        return gate.gated(probabilities.flatten(0, 1), model[gate.GATE]).view_as(probabilities)

    def remarks(self, scores: Mapping[str, Any]) -> list[str]:
        found = []
        if healthy := scores.get("healthy"):
            marked = round(scores["healthy_with_mask"] * healthy)
            found.append(f"Healthy cases with an outline: {marked:,} of {healthy:,}.")
        lengths = [
            f"{row['hd95_mm']:.1f} mm for '{name}' ({row['hd95_cases']:,} of {row['present']:,})"
            for name, row in scores["structures"].items()
            if row.get("hd95_mm") is not None
        ]
        if lengths:
            found.append(
                "Boundary distance (95th-percentile Hausdorff), as a mean over the cases with a "
                f"known spacing in which the model drew the structure: {first_few(lengths, 12)}."
            )
        return found

    def further(self, scores: Mapping[str, Any]) -> list[base.Rows]:
        return [*tables(scores)]

    def _check_totals(self, reply: MaskEvaluation, site: Description, scope: Scope) -> None:
        expected = dict.fromkeys(site.classes.keys() & scope.classes, 0) | site.test
        _check_structures(reply.structures, expected, site, "test")
        if any(own.patients < site.min_class_size for own in (reply.volumes or {}).values()) or any(
            group.volumes and group.cases < reply.cases
            for groups in reply.subgroups.values()
            for group in groups.values()
        ):
            raise ValueError("it tells the volumes of a subgroup, or of too few patients")

    def _check_counts(self, counts: MaskCounts, scope: Scope) -> None:
        if counts.draws.keys() != counts.structures.keys() or any(
            dice > present + 1e-3
            for draws in counts.draws.values()
            for dice, present in zip(draws.dice, draws.present, strict=True)
        ):
            raise ValueError(base.IMPOSSIBLE_DRAWS)
        table, healthy = counts.structures, counts.healthy or Healthy(cases=0, with_mask=0)
        if any(n not in table or b.cases > table[n].present for n, b in counts.boundaries.items()):
            raise ValueError("it measures the boundary in more cases than have the structure")
        if any(
            name not in table
            or each.present + each.absent != counts.patients
            or each.present > table[name].present
            or each.squares > each.dice + 1e-3
            for name, each in (counts.by_patient or {}).items()
        ):
            raise ValueError(base.IMPOSSIBLE_PATIENTS)
        if counts.lesions is not None and (
            counts.lesions.keys() != table.keys()
            or not all(matching.is_possible(counts.lesions[name], table[name]) for name in table)
        ):
            raise ValueError("its lesions cannot have come from its cases")
        if not all(
            name in table and volumes.is_possible(own, table[name])
            for name, own in (counts.volumes or {}).items()
        ):
            raise ValueError("its volumes cannot have come from its cases")
        lacking = min((overlap.absent for overlap in table.values()), default=0)
        if not healthy.with_mask <= healthy.cases <= lacking:
            raise ValueError("it counts more healthy cases than it can have")


def _mean_merit(table: overlaps.Overlaps) -> float:
    cases = sum(overlap.present + overlap.absent for overlap in table.values())
    return sum(map(gate.merit, table.values())) / max(cases, 1)


def _at(table: Mapping[str, Sequence[Overlap]], step: int) -> overlaps.Overlaps:
    return {name: each[step] for name, each in table.items()}


def _or_none(values: NDArray[np.float64]) -> list[list[float | None]]:
    return [[None if np.isnan(value) else value for value in row] for row in values.tolist()]


def _check_structures(
    table: overlaps.Overlaps, expected: dict[str, int], site: Description, split: protocol.SplitName
) -> None:
    counted = {name: (overlap.present, overlap.absent) for name, overlap in table.items()}
    if counted != {name: (n, site.splits[split] - n) for name, n in expected.items()}:
        raise base.miscounted(split)
