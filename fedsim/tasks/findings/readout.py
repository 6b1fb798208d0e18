"""How a model answers for each of several findings, and its loss."""

from collections.abc import Sequence
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, pad

from fedsim.backbone import Cases, upload
from fedsim.statistics.prototypes import cosine
from fedsim.tasks.classification.readout import ClassReadout
from fedsim.tasks.readout import Loss
from fedsim.tensors import Tensors

_HEAVIEST_SIDE = 25.0


class FindingReadout(ClassReadout):
    """A cosine for each finding. A row's last number is its bias."""

    def new(self, classes: Sequence[str]) -> Tensors:
        return {"rows": pad(super().new(classes)["rows"], (0, 1))}

    def _similarity(self, features: Tensor, rows: Tensor) -> Tensor:
        return cosine(features, rows[:, :-1]) + rows[:, -1]

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def labels_like(self, counts: Sequence[int], cases: int) -> Tensor:
        return (torch.arange(cases)[:, None] < torch.tensor(counts)).long()

    def loss(self, cases: Cases) -> Loss:
        weights_on = cache(partial(upload, side_weights(cases.labels)))

        def loss(logits: Tensor, truth: Tensor) -> Tensor:
            weights = (sides_of(truth) * weights_on(logits.device)).sum(2)
            return binary_cross_entropy_with_logits(logits, (truth == 1).to(logits), weights)

        return loss


def sides_of(truth: Tensor) -> Tensor:
    """[n, findings, 2]: whether a case lacks each, and whether it has it. Unknown is neither."""
    return torch.stack([truth == 0, truth == 1], dim=-1).float()


def side_weights(truth: Tensor) -> Tensor:
    """[findings, 2], under which the cases with a finding count as much as those without."""
    counts = sides_of(truth).sum(0)
    return (counts.mean(1, keepdim=True).clamp(min=1) / counts.clamp(min=1)).clamp(
        max=_HEAVIEST_SIDE
    )
