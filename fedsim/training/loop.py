"""The one training loop. A method says what to train; how a site trains it is decided here.

That is the order of the cases, what is done to a batch before the loss sees it, the rate, when to
validate, which checkpoint to keep, and the state from which the next round goes on.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from fedsim.backbone.cases import Cases
from fedsim.backbone.vit import Backbone, Frozen
from fedsim.settings.sections import TrainSettings
from fedsim.tensors import Tensors, prefixed, section, snapshot
from fedsim.training.optimiser import Batch, Losses, Optimiser, cosine_decay

Span = tuple[float, float]
"""The stage's progress, from 0 to 1, at the start and the end of one pass over the cases."""


@dataclass(frozen=True)
class Objective:
    parameters: Tensors
    """On the backbone's device. They are trained in place."""
    losses: Losses[Frozen]
    validation_loss: Callable[[Cases], float] | None = None
    """Of the parameters as they stand, on at least one case. It chooses the best checkpoint."""
    unsent: tuple[str, ...] = ()
    """Parameters that only serve the training, and are no part of a checkpoint."""
    after_pass: Callable[[], None] = lambda: None
    rate_factor: float = 1.0


class Fitted(NamedTuple):
    latest: Tensors
    best: Tensors
    """Of the stage so far. Where nothing validates, or of equals, it is the latest."""
    figures: dict[str, float]
    """Of the last pass."""
    state: Tensors


def fit(
    objective: Objective,
    backbone: Backbone,
    cases: Cases,
    validation: Cases,
    *,
    passes: Iterable[Span],
    settings: TrainSettings,
    state: Tensors,
    generator: torch.Generator,
) -> Fitted:
    """Train for one round. `state` is empty, or holds what the round before left."""
    optimiser = Optimiser(
        objective.parameters, section("optimiser", state), settings.weight_decay, settings.clip_norm
    )
    checkpoint = {k: v for k, v in objective.parameters.items() if k not in objective.unsent}
    best, lowest = section("best", state), float(state.get("best_loss", math.inf))

    def batches(start: float, end: float) -> Iterator[Batch[Frozen]]:
        steps = cases.batch_count(settings.batch_size)
        for step, (frozen, targets) in enumerate(cases.batches(settings.batch_size, generator)):
            thinned = backbone.thinned(frozen, settings.patch_share, generator)
            yield Batch(thinned, targets, start + (end - start) * step / steps, generator)

    def rate(progress: float) -> float:
        return objective.rate_factor * settings.learning_rate * cosine_decay(progress)

    figures: dict[str, float] = {}
    for span in passes:
        figures = optimiser.descend(objective.losses, batches(*span), rate)
        objective.after_pass()
        if objective.validation_loss:
            loss = math.inf
            if len(validation):
                with torch.no_grad():
                    loss = figures["validation_loss"] = objective.validation_loss(validation)
            if loss <= lowest or not len(validation):
                best, lowest = snapshot(checkpoint), loss
        if not all(map(math.isfinite, figures.values())):
            raise FloatingPointError("the loss is not finite")
    state = prefixed("optimiser", optimiser.state())
    if best:
        state |= prefixed("best", best) | {"best_loss": torch.tensor(lowest, dtype=torch.float64)}
    latest = snapshot(checkpoint)
    return Fitted(latest, best or latest, figures, state)
