"""How a classifier answers, and its loss."""

from collections.abc import Sequence
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from fedsim.backbone import Backbone, BlockDelta, Cases, Frozen, upload
from fedsim.statistics.prototypes import cosine
from fedsim.tasks.readout import Loss, Readout
from fedsim.tensors import Tensors


class ClassReadout(Readout):
    """A cosine classifier."""

    temperatures = (1.0, 0.5, 2.0, 4.0)

    def new(self, classes: Sequence[str]) -> Tensors:
        rows = [torch.randn(self._shape.width, generator=self._generator(c)) for c in classes]
        # Short rows turn quickly under Adam, so that their random start soon stops mattering.
        return {"rows": 0.25 * normalize(torch.stack(rows), dim=1)}

    def logits(
        self,
        tensors: Tensors,
        backbone: Backbone,
        frozen: Frozen,
        deltas: Sequence[BlockDelta],
        places: Tensor | None = None,
    ) -> Tensor:
        rows = tensors["rows"]
        if places is not None:
            rows = rows.index_select(0, upload(places, rows.device))
        features = backbone.top(frozen.tokens, deltas)
        return self._settings.train.logit_scale * self._similarity(features, rows)

    def _similarity(self, features: Tensor, rows: Tensor) -> Tensor:
        return cosine(features, rows)

    def loss(self, cases: Cases) -> Loss:
        weights = class_weights(cases.labels, balance=self._settings.train.balance_classes)
        weights_on = cache(partial(upload, weights))
        return lambda logits, labels: (
            cross_entropy(logits, labels, reduction="none") * weights_on(logits.device)[labels]
        ).mean()


def class_weights(labels: Tensor, *, balance: bool) -> Tensor:
    """A weight for each class, whose mean over the cases is 1."""
    counts = torch.bincount(labels)
    balanced = counts.sum() / (counts.count_nonzero() * counts.clamp(min=1))
    return balanced if balance else torch.ones_like(balanced)
