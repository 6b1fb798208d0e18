"""The one training loop. A method says what to train; how a site trains it is decided here.

That is the order of the cases, what is done to a batch before the loss sees it, the rate, when to
validate, which checkpoint to keep, and the state from which the next round goes on.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from fedsim.backbone import Backbone, Cases, Frozen
from fedsim.settings.sections import TrainSettings
from fedsim.tensors import Tensors, moved, prefixed, section, snapshot
from fedsim.training.optimiser import Batch, Losses, Optimiser, cosine_decay

Span = tuple[float, float]
"""The stage's progress, from 0 to 1, at the start and the end of one pass over the cases."""


@dataclass(frozen=True)
class Lesson:
    """What a site has for one round."""

    backbone: Backbone
    cases: Cases
    validation: Cases
    received: Tensors
    state: Tensors
    """Empty, or what the round before left."""
    settings: TrainSettings
    passes: Sequence[Span]
    is_last: bool
    generator: torch.Generator

    def start(self) -> Tensors:
        """A copy of what was received, on the backbone's device."""
        return moved(snapshot(self.received), self.backbone.device)


@dataclass(frozen=True)
class Objective:
    """What a method trains."""

    parameters: Tensors
    """On the backbone's device. They are trained in place."""
    losses: Losses[Frozen]
    validation_loss: Callable[[Cases], float] | None = None
    """Of the parameters as they stand, on at least one case. It chooses the best checkpoint."""
    unsent: tuple[str, ...] = ()
    """Parameters that only serve the training, and are no part of a checkpoint."""
    after_pass: Callable[[], None] = lambda: None
    after_step: Callable[[], None] = lambda: None
    rate_factor: float = 1.0
    rate_factors: Mapping[str, float] | None = None
    """Further ones, by the first part of a parameter's name."""
    decay: Callable[[float], float] = cosine_decay
    """From the stage's progress to the share of the rate that holds then."""
    momentum: float | None = None
    """That of SGD, for a method whose paper uses it. Otherwise it is AdamW."""


class RoundResult(NamedTuple):
    """`reply` and `figures` go to the server; `state` stays on the site's disk."""

    reply: Tensors
    figures: dict[str, float]
    state: Tensors


def fit(objective: Objective, lesson: Lesson) -> RoundResult:
    """The reply is the latest checkpoint, and after the stage's last round the best one.

    Of equals, or where nothing validates, the latest is the best. The figures are the last pass's.
    """
    settings, generator, state = lesson.settings, lesson.generator, lesson.state
    cases, validation = lesson.cases, lesson.validation
    optimiser = Optimiser(
        objective.parameters,
        section("optimiser", state),
        settings.weight_decay,
        settings.clip_norm,
        momentum=objective.momentum,
        rate_factors=objective.rate_factors,
    )
    checkpoint = {k: v for k, v in objective.parameters.items() if k not in objective.unsent}
    # A stored run may bring a best checkpoint that this objective could never replace.
    best = section("best", state) if objective.validation_loss else {}
    lowest = float(state.get("best_loss", math.inf))

    def batches(start: float, end: float) -> Iterator[Batch[Frozen]]:
        steps = cases.batch_count(settings.batch_size)
        for step, (frozen, targets) in enumerate(cases.batches(settings.batch_size, generator)):
            thinned = lesson.backbone.thinned(frozen, settings.patch_share, generator)
            yield Batch(thinned, targets, start + (end - start) * step / steps)

    def rate(progress: float) -> float:
        return objective.rate_factor * settings.learning_rate * objective.decay(progress)

    figures: dict[str, float] = {}
    for span in lesson.passes:
        figures = optimiser.descend(
            objective.losses, batches(*span), rate, Frozen.select, objective.after_step
        )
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
    return RoundResult(best if best and lesson.is_last else snapshot(checkpoint), figures, state)
