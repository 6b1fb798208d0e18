"""A site's round for tensors that end in a readout: train, validate, and keep the best."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from fedsim.backbone.cases import Cases
from fedsim.backbone.vit import Frozen
from fedsim.heads.readout import Readout
from fedsim.settings.sections import TrainSettings
from fedsim.tensors import Tensors, snapshot
from fedsim.training.optimiser import Best, Optimiser


class Fitted(NamedTuple):
    latest: Tensors
    best: Tensors
    figures: dict[str, float]
    state: Tensors


def fit(
    parameters: Tensors,
    logits: Callable[[Frozen], Tensor],
    penalties: Callable[[], Tensors],
    *,
    readout: Readout,
    cases: Cases,
    validation: Cases,
    epochs: Iterable[int],
    settings: TrainSettings,
    state: Tensors,
    generator: torch.Generator,
) -> Fitted:
    """Train `parameters` in place. `logits` and `penalties` are computed from them."""
    optimiser, best, loss = Optimiser(parameters, settings, state), Best(state), readout.loss(cases)

    def objective(frozen: Frozen, targets: Tensor, _progress: float) -> Tensors:
        terms = {"task": loss(logits(frozen), targets)} | penalties()
        return {"loss": torch.stack(list(terms.values())).sum()} | terms

    @torch.no_grad()
    def validation_loss() -> float:
        held_out, batches = readout.loss(validation), validation.batches(settings.batch_size)
        total = sum(len(targets) * held_out(logits(frozen), targets) for frozen, targets in batches)
        return float(total) / len(validation)

    figures: dict[str, float] = {}
    for epoch in epochs:
        figures = optimiser.run_epoch(cases, objective, epoch, generator)
        figures |= best.offer(parameters, validation_loss() if len(validation) else None)
    return Fitted(snapshot(parameters), best.tensors, figures, optimiser.state() | best.state())
