"""Score a model on a site's own cases. Only sums and counts come out, never a row for a case."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity, one_hot

from fedsim import protocol
from fedsim.learning.alignment import align
from fedsim.learning.calibration import calibration_sums
from fedsim.methods.base import Model, Predictor
from fedsim.metrics.overlap import overlaps
from fedsim.model.clip import Clip
from fedsim.model.familiarity import THRESHOLD, histogram
from fedsim.tensors import section
from sites.case import Case
from sites.dataset import Dataset


class Scorer:
    """For one pass over one split, by `validate` or by `test`."""

    def __init__(self, data: Dataset, model: Model, predict: Predictor, batch_size: int) -> None:
        self._data, self._model, self._predict, self._size = data, model, predict, batch_size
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
            reply = protocol.MaskValidation(structures=self._overlaps(chosen, taught))
        else:
            reply = calibration_sums(self._batches(chosen, classes), candidates, len(classes))
        if not self._strangeness:
            return reply
        return reply.model_copy(update={"strangeness": histogram(torch.cat(self._strangeness))})

    def test(self, clip: Clip | None) -> protocol.Tested:
        manifest = self._data.manifest
        chosen, own = manifest.select("test"), list(manifest.counts("test"))
        if manifest.masks:
            structures = self._overlaps(chosen, sorted({*own, *self._model.scope.classes}))
            return protocol.MaskEvaluation(structures=structures, **self._sums(chosen, clip))
        confusion: dict[str, Counter[str]] = {label: Counter() for label in own}
        for probabilities, labels in self._batches(chosen, own):
            answers = probabilities[0].argmax(1).tolist()
            for label, answer in zip(labels.tolist(), answers, strict=True):
                confusion[own[label]][self._model.scope.classes[answer]] += 1
        counts = {label: _sorted(row) for label, row in confusion.items()}
        return protocol.Evaluation(confusion=counts, **self._sums(chosen, clip))

    def _batches(self, chosen: list[Case], classes: list[str]) -> Iterator[tuple[Tensor, Tensor]]:
        for frozen, targets in self._data.cases(chosen, classes).batches(self._size):
            prediction = self._predict(frozen)
            if not prediction.probabilities.isfinite().all():
                raise FloatingPointError("the model's probabilities are not finite")
            if prediction.site_weights is not None:
                self._weights.append(prediction.site_weights.cpu())
            if prediction.strangeness is not None:
                self._strangeness.append(prediction.strangeness.cpu())
            self._final.append(frozen.final.cpu())
            yield prediction.probabilities, targets

    def _overlaps(self, chosen: list[Case], scored: list[str]) -> dict[str, protocol.Overlap]:
        """Of the structures `scored`, at each mask's own resolution."""
        known = self._model.scope.classes
        renamed = torch.tensor([0, *(scored.index(c) + 1 if c in scored else 0 for c in known)])
        answers = (each for batch, _ in self._batches(chosen, scored) for each in batch[0].cpu())

        def pairs() -> Iterator[tuple[Tensor, Tensor]]:
            for case, probabilities in zip(chosen, answers, strict=True):
                mask, geometry = self._data.truth(case, scored)
                yield mask, renamed.byte()[geometry.restore_mask(probabilities).int()]

        return dict(zip(scored, overlaps(pairs(), len(scored)), strict=True))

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


def _winners(weights: Tensor, names: list[str]) -> dict[str, int]:
    return _sorted(Counter(names[index] for index in weights.argmax(1).tolist()))


def _sorted(counts: Counter[str]) -> dict[str, int]:
    """The order of first appearance would tell of single cases."""
    return dict(sorted(counts.items()))
