"""Score a model on a site's own cases. Its replies hold sums and counts, never a single case."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice, starmap
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import cosine_similarity, one_hot

from fedsim import protocol
from fedsim.backbone import Clip
from fedsim.io.spreadsheets import to_csv
from fedsim.methods.base import Model, Predictor
from fedsim.methods.registry import method_name
from fedsim.metrics.subgroups import large_groups
from fedsim.settings.sections import Settings
from fedsim.statistics.alignment import align
from fedsim.statistics.familiarity import THRESHOLD, histogram
from fedsim.tasks import TASKS, Outlined
from fedsim.tasks.classification.counting import positive_patients
from fedsim.tasks.scores import TaskScores
from fedsim.tensors import section
from sites.catalogue.case import Case
from sites.catalogue.studies.joining import images_by_case, standing_for
from sites.features.dataset import Dataset, Truth

_ROUNDING = 0.01  # What bfloat16 may be off by, near 1.
_AT_ONCE = 64


@dataclass(frozen=True)
class Scorer:
    data: Dataset
    model: Model
    predict: Predictor
    settings: Settings
    floor: int = 1
    """The fewest patients that a subgroup, or a bin of a histogram, may describe."""
    flagged_from: int | None = None
    until: int = sys.maxsize
    """The last batch whose validation cases count."""

    def answers(self, chosen: list[Case]) -> "_Answers":
        return _Answers(self, chosen)

    def validation(self, taught: list[str]) -> list[Case]:
        """Of the classes that the site teaches, so that a withheld one enters no sum."""
        return self.data.manifest.validation(self.until, taught)

    def validate(self, taught: list[str], candidates: int) -> protocol.Validated:
        answers = _Answers(self, self.validation(taught))
        reply = TASKS[self.settings.task].validate(answers, taught, candidates)
        if not answers.strangeness:
            return reply
        counts = histogram(torch.cat(answers.strangeness), answers.patients, self.floor)
        return reply.model_copy(update={"strangeness": counts})

    def test(self, clip: Clip | None = None) -> tuple[protocol.Tested, Callable[[], str]]:
        """The counts; and what makes a CSV that names files and patients, for the site's disk."""
        task, chosen = TASKS[self.settings.task], self.data.manifest.select("test")
        answers = _Answers(self, chosen)
        seed = self.data.manifest.seed_of_draws(chosen)
        count, header, rows = task.judge(answers, self.settings, seed)
        subgroups = {}
        for column in self.settings.subgroups:
            values = np.array([dict(c.subgroups).get(column, "") for c in answers.cases], dtype=str)
            groups = large_groups(values, answers.patients, self.floor)
            subgroups[column] = {value: count(members) for value, members in groups.items()}
        fields = dict(count(np.ones(len(answers.cases), dtype=bool))) | answers.sums(clip)

        def case_scores() -> str:
            named = (
                ["|".join(each.file for each in images), images[0].patient_id, *row]
                for images, own in zip(answers.images, rows, strict=True)
                for row in own
            )
            return to_csv(["file", "patient_id", *header], named)

        return task.tested.model_validate(fields | {"subgroups": subgroups}), case_scores

    def headline(self, cases: list[Case]) -> tuple[str, float | None]:
        """The score by which a site is judged, and its name. Where the classes have too few
        patients for that, it is the task's main score."""
        task, answers = TASKS[self.settings.task], _Answers(self, cases)
        values = self._scores(answers)(np.ones(len(answers.cases), bool)).values()
        metric = task.main if values[task.judged[0]] is None else task.judged[0]
        return metric, values[metric]

    def by_patient(self, cases: list[Case]) -> list[float | None]:
        """The score of each patient's own cases, in the order of their first."""
        scores = self._scores(answers := _Answers(self, cases))
        return [scores(answers.patients == n).of_a_patient() for n in np.unique(answers.patients)]

    def _scores(self, answers: "_Answers") -> Callable[[NDArray[np.bool_]], TaskScores]:
        task = TASKS[self.settings.task]
        count, _, _ = task.judge(answers, self.settings, 0)
        return lambda among: task.scorer([task.tested.model_validate(dict(count(among)))])

    def validation_positives(self, taught: list[str]) -> protocol.Histogram:
        positive, cases = self.settings.positive, self.validation(taught)
        concerned = {case.patient for case in cases if case.label in positive}
        own = _Answers(self, [case for case in cases if case.patient in concerned])
        ranked = own.labels, own.probabilities(), own.classes, own.patients
        return positive_patients(*ranked, positive, self.floor)

    def check(self, probabilities: Tensor, cases: int) -> None:
        """A user's own method would otherwise fail far from its mistake."""
        whose = f"The predictor of '{method_name(self.settings.method)}'"
        masks = TASKS[self.settings.task].has_masks
        shape, answers = list(probabilities.shape), len(self.model.scope.classes) + masks
        if (shape[1:3] if masks else shape[1:]) != [cases, answers]:
            raise ValueError(
                f"{whose} gave probabilities of the shape {shape}. They need the shape "
                f"[candidates, {cases}, {answers}{', *size' if masks else ''}]."
            )
        low, high = torch.stack(probabilities.aminmax()).tolist()  # Both are NaN if any is.
        if not np.isfinite([low, high]).all():
            raise FloatingPointError("the model's probabilities are not finite")
        if low < -_ROUNDING or high > 1 + _ROUNDING:
            raise ValueError(f"{whose} gave probabilities outside 0 to 1. Apply a softmax.")


def _mean(rows: Tensor) -> Tensor:
    return rows.mean(0)


class _Answers:
    """The task's `Answers`, for one pass. It gathers what every task reports of the model.

    All of it has one row for each of its `cases`, however many `images` that has.
    """

    def __init__(self, scorer: Scorer, chosen: list[Case]) -> None:
        self._data, self._model, self._settings = scorer.data, scorer.model, scorer.settings
        self._predict, self._check, self.floor = scorer.predict, scorer.check, scorer.floor
        self.flagged_from = scorer.flagged_from
        self.images = images_by_case(chosen)
        self.cases = [*map(standing_for, self.images)]
        self._chosen = [image for own in self.images for image in own]
        self.classes, numbers = scorer.model.scope.classes, dict[str, int]()
        self.labels = np.array([case.label for case in self.cases], dtype=str)
        owners = [numbers.setdefault(case.patient, len(numbers)) for case in self.cases]
        self.patients = np.array(owners, np.int64)
        self._strangeness: list[Tensor] = []
        self._weights: list[Tensor] = []
        self._final: list[Tensor] = []

    @property
    def strangeness(self) -> list[Tensor]:
        """In parts. A case is as strange as half of its images are."""
        if not self._strangeness:
            return []
        return [self.by_case(torch.cat(self._strangeness), lambda own: -(-own).median())]

    def by_case(self, rows: Tensor, join: Callable[[Tensor], Tensor] = _mean) -> Tensor:
        """From a row for each of its images, case after case."""
        if len(self.cases) == len(self._chosen):
            return rows
        return torch.stack([*map(join, rows.split([*map(len, self.images)]))])

    def held(self) -> tuple[set[str], set[str]]:
        manifest = self._data.manifest
        own, every = (
            {name for case in cases for name in manifest.classes_of(case)}
            for cases in (self._chosen, manifest.cases)
        )
        return own, every

    def probabilities(self) -> NDArray[np.float64]:
        batches = self.batches(sorted({case.label for case in self._chosen}))
        none = torch.empty(0, len(self.classes))
        return torch.cat([none, *(batch[0].cpu() for batch, _ in batches)]).double().numpy()

    def batches(self, classes: list[str]) -> Iterator[tuple[Tensor, Tensor]]:
        batches = self._of_images(classes)
        if len(self.cases) == len(self._chosen):
            yield from batches
            return
        rows = (row for p, t in batches for row in zip(p.cpu().unbind(1), t.cpu(), strict=True))

        def fused(images: list[Case]) -> tuple[Tensor, Tensor]:
            each, targets = zip(*islice(rows, len(images)), strict=True)
            return TASKS[self._settings.task].fused(torch.stack(each, 1)), targets[0]

        for start in range(0, len(self.images), _AT_ONCE):
            answers, targets = zip(*map(fused, self.images[start : start + _AT_ONCE]), strict=True)
            yield torch.stack(answers, 1), torch.stack(targets)

    def _of_images(self, classes: list[str]) -> Iterator[tuple[Tensor, Tensor]]:
        cases = self._data.cases(self._chosen, classes)
        for final, prediction, targets in cases.each(lambda f, t: (f.final, self._predict(f), t)):
            self._check(prediction.probabilities, len(targets))
            if prediction.site_weights is not None:
                self._weights.append(prediction.site_weights.cpu())
            if prediction.strangeness is not None:
                self._strangeness.append(prediction.strangeness.cpu())
            self._final.append(final.cpu())
            yield prediction.probabilities, targets

    def masks(self, structures: list[str]) -> Iterator[Outlined]:
        places = (structures.index(c) + 1 if c in structures else 0 for c in self.classes)
        renamed = torch.tensor([0, *places]).byte()
        finished = partial(TASKS[self._settings.task].finished, model=self._model.tensors)

        def outlined(truth: Truth, probabilities: Tensor) -> Outlined:
            mask, geometry, spacing = truth

            def drawn(own: Tensor) -> Tensor:
                return renamed[geometry.restore_mask(own).int()]

            return Outlined(mask, probabilities, drawn, spacing)

        batches = (finished(batch.cpu()) for batch, _ in self.batches(structures))
        answers = (each for batch in batches for each in batch.unbind(1))
        truths = self._data.truths(self._chosen, structures)
        return starmap(outlined, zip(truths, answers, strict=True))

    def sums(self, clip: Clip | None) -> dict[str, Any]:
        scope, tensors = self._model.scope, self._model.tensors
        sums: dict[str, Any] = {}
        if self._weights:
            weights = self.by_case(torch.cat(self._weights))
            groups = list(dict.fromkeys(scope.groups))
            members = one_hot(torch.tensor([groups.index(group) for group in scope.groups])).float()
            sums["routed"] = _winners(weights, scope.sites)
            sums["routed_groups"] = _winners(weights @ members, groups)
        if self._strangeness and THRESHOLD in tensors:
            sums["unfamiliar"] = int((torch.cat(self.strangeness) > tensors[THRESHOLD]).sum())
        if clip and self._chosen:
            ours = align(section("zero_shot", tensors), torch.cat(self._final))
            theirs = self._data.clip_embeddings(self._chosen, clip)
            sums["clip_cosine"] = float(self.by_case(cosine_similarity(ours, theirs)).sum())
        return sums


def _winners(weights: Tensor, names: list[str]) -> dict[str, int]:
    """By name. The order of first appearance would tell of single cases."""
    return dict(sorted(Counter(names[index] for index in weights.argmax(1).tolist()).items()))
