"""Score a model on a site's own cases. Its replies hold sums and counts, never a single case."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import cosine_similarity, one_hot

from fedsim import protocol
from fedsim.backbone.clip import Clip
from fedsim.fingerprints import derive_seed
from fedsim.io.spreadsheets import to_csv
from fedsim.methods.base import Model, Predictor
from fedsim.methods.registry import method_name
from fedsim.metrics import counting
from fedsim.settings.sections import Settings
from fedsim.statistics.alignment import align
from fedsim.statistics.familiarity import THRESHOLD, histogram
from fedsim.tasks.classification.calibration import calibration_sums
from fedsim.tasks.segmentation.counting import overlaps
from fedsim.tensors import section
from sites.catalogue.case import Case
from sites.features.dataset import Dataset

_ROUNDING = 0.01  # What bfloat16 may be off by, near 1.
_Count = Callable[[NDArray[np.bool_]], protocol.Counts]
"""The counts of some of the test cases."""


class Scorer:
    """For one pass over one split."""

    def __init__(self, data: Dataset, model: Model, predict: Predictor, settings: Settings) -> None:
        self._data, self._model, self._predict, self._settings = data, model, predict, settings
        self._rows: list[list[Any]] = []
        self._weights: list[Tensor] = []
        self._strangeness: list[Tensor] = []
        self._final: list[Tensor] = []

    def validate(self, taught: list[str], candidates: int) -> protocol.Validated:
        """On the classes that the site teaches, so that a withheld one enters no sum."""
        chosen, classes = (
            self._data.manifest.select("validation", taught),
            self._model.scope.classes,
        )
        reply: protocol.Validated
        if self._data.manifest.masks:
            sums = counting.summed_overlaps(self._overlaps(chosen, taught))
            reply = protocol.MaskValidation(structures=dict(zip(taught, sums, strict=True)))
        else:
            reply = calibration_sums(self._batches(chosen, classes), candidates, len(classes))
        if not self._strangeness:
            return reply
        return reply.model_copy(update={"strangeness": histogram(torch.cat(self._strangeness))})

    def test(self, clip: Clip | None = None, floor: int = 1) -> protocol.Tested:
        """`floor` is the site's own limit on how few cases a subgroup may have."""
        manifest = self._data.manifest
        chosen = manifest.select("test")
        patients = _patients(chosen)
        # Alike in every stage and run on these images, and unknown to whoever lacks them.
        seed = derive_seed(0, "draws", [manifest.digests[case.file] for case in chosen])
        count = (self._test_masks if manifest.masks else self._test_classes)(chosen, seed)
        subgroups = {}
        for column in self._settings.subgroups:
            values = np.array([dict(c.subgroups).get(column, "") for c in chosen], dtype=str)
            groups = counting.large_groups(values, patients, floor)
            subgroups[column] = {value: count(members) for value, members in groups.items()}
        fields = dict(count(np.ones(len(chosen), dtype=bool))) | self._sums(chosen, clip)
        reply = protocol.MaskEvaluation if manifest.masks else protocol.Evaluation
        return reply.model_validate(fields | {"subgroups": subgroups})

    def case_scores(self) -> str:
        """After `test`: a CSV table that names files and patients, for the site's own disk."""
        return to_csv(self._rows[0], self._rows[1:])

    def validation_positives(self, taught: list[str]) -> protocol.Histogram:
        positive, classes = self._settings.positive, self._model.scope.classes
        cases = self._data.manifest.select("validation", taught)
        concerned = {case.patient for case in cases if case.label in positive}
        chosen = [case for case in cases if case.patient in concerned]
        probabilities = self._probabilities(chosen)
        return counting.patient_ranking(
            _labels(chosen), probabilities, classes, _patients(chosen), positive
        ).positive

    def _test_classes(self, chosen: list[Case], seed: int) -> _Count:
        labels, patients, classes = _labels(chosen), _patients(chosen), self._model.scope.classes
        probabilities, positive = self._probabilities(chosen), self._settings.positive
        self._rows = [["file", "patient_id", "label", "answer", *(f"p({c})" for c in classes)]] + [
            [case.file, case.patient_id, case.label, classes[row.argmax()], *row.tolist()]
            for case, row in zip(chosen, probabilities, strict=True)
        ]
        return lambda among: counting.class_counts(
            labels[among],
            probabilities[among],
            classes,
            patients[among],
            seed,
            positive,
            self._settings.negative,
        )

    def _test_masks(self, chosen: list[Case], seed: int) -> _Count:
        """A structure that no mask at the site has is unknown there, and is not scored."""
        manifest = self._data.manifest
        outlined = {name for case in manifest.cases for name in manifest.classes_of(case)}
        scored = sorted(
            {*manifest.counts("test"), *outlined.intersection(self._model.scope.classes)}
        )
        found, patients = self._overlaps(chosen, scored), _patients(chosen)
        self._rows = [["file", "patient_id", "structure", "dice", "false_alarm"]] + [
            [case.file, case.patient_id, name, *((dice, None) if present else (None, int(alarm)))]
            for case, row in zip(chosen, found.tolist(), strict=True)
            for name, (present, dice, _, alarm) in zip(scored, row, strict=True)
        ]
        return lambda among: counting.mask_counts(found[among], scored, patients[among], seed)

    def _probabilities(self, chosen: list[Case]) -> NDArray[np.float64]:
        """[n, the model's classes], from its one candidate."""
        batches = self._batches(chosen, sorted({case.label for case in chosen}))
        none = torch.empty(0, len(self._model.scope.classes))
        return torch.cat([none, *(batch[0].cpu() for batch, _ in batches)]).double().numpy()

    def _batches(self, chosen: list[Case], classes: list[str]) -> Iterator[tuple[Tensor, Tensor]]:
        for frozen, targets in self._data.cases(chosen, classes).batches(
            self._settings.train.batch_size
        ):
            prediction = self._predict(frozen)
            self._check(prediction.probabilities, len(targets))
            if prediction.site_weights is not None:
                self._weights.append(prediction.site_weights.cpu())
            if prediction.strangeness is not None:
                self._strangeness.append(prediction.strangeness.cpu())
            self._final.append(frozen.final.cpu())
            yield prediction.probabilities, targets

    def _check(self, probabilities: Tensor, cases: int) -> None:
        """A user's own method would otherwise fail far from its mistake."""
        whose = f"The predictor of '{method_name(self._settings.method)}'"
        masks = bool(self._data.manifest.masks)
        shape, answers = list(probabilities.shape), len(self._model.scope.classes) + masks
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

    def _overlaps(self, chosen: list[Case], scored: list[str]) -> NDArray[np.float64]:
        """Of the structures `scored`, at each mask's own resolution."""
        known = self._model.scope.classes
        renamed = torch.tensor([0, *(scored.index(c) + 1 if c in scored else 0 for c in known)])
        answers = (each for batch, _ in self._batches(chosen, scored) for each in batch[0].cpu())

        def pairs() -> Iterator[tuple[Tensor, Tensor]]:
            for case, probabilities in zip(chosen, answers, strict=True):
                mask, geometry = self._data.truth(case, scored)
                yield mask, renamed.byte()[geometry.restore_mask(probabilities).int()]

        return overlaps(pairs(), len(scored))

    def _sums(self, chosen: list[Case], clip: Clip | None) -> dict[str, Any]:
        scope, tensors = self._model.scope, self._model.tensors
        sums: dict[str, Any] = {}
        if self._weights:
            weights, groups = torch.cat(self._weights), list(dict.fromkeys(scope.groups))
            members = one_hot(torch.tensor([groups.index(group) for group in scope.groups])).float()
            sums["routed"] = _winners(weights, scope.sites)
            sums["routed_groups"] = _winners(weights @ members, groups)
        if self._strangeness and THRESHOLD in tensors:
            sums["unfamiliar"] = int((torch.cat(self._strangeness) > tensors[THRESHOLD]).sum())
        if clip and chosen:
            ours = align(section("zero_shot", tensors), torch.cat(self._final))
            theirs = self._data.clip_embeddings(chosen, clip)
            sums["clip_cosine"] = float(cosine_similarity(ours, theirs).sum())
        return sums


def _patients(cases: list[Case]) -> NDArray[np.int64]:
    numbers: dict[str, int] = {}
    return np.array([numbers.setdefault(case.patient, len(numbers)) for case in cases], np.int64)


def _labels(cases: list[Case]) -> NDArray[np.str_]:
    return np.array([case.label for case in cases], dtype=str)


def _winners(weights: Tensor, names: list[str]) -> dict[str, int]:
    """By name. The order of first appearance would tell of single cases."""
    return dict(sorted(Counter(names[index] for index in weights.argmax(1).tolist()).items()))
