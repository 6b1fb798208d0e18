"""AdamW over named tensors, with a state that outlasts the process; and the best checkpoint."""

import math
from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor

from fedsim.backbone.cases import Cases
from fedsim.backbone.vit import Frozen
from fedsim.settings.sections import TrainSettings
from fedsim.tensors import Tensors, prefixed, section, snapshot

Objective = Callable[[Frozen, Tensor, float], Tensors]
"""From a batch, its targets and the stage's progress to named terms, with their sum as `loss`."""

# Decay would pull the scores to their threshold, and a cosine classifier has no scale to decay.
_UNDECAYED = ("scores", "classifier", "rows")


class Optimiser:
    def __init__(self, parameters: Tensors, settings: TrainSettings, state: Tensors) -> None:
        """Trains `parameters` in place. `state` is empty, or holds what `state()` gave."""
        self._parameters, self._settings = parameters, settings
        self._adam = torch.optim.AdamW(
            {
                "params": [parameter.requires_grad_()],
                "weight_decay": 0.0 if name.endswith(_UNDECAYED) else settings.weight_decay,
            }
            for name, parameter in parameters.items()
        )
        moments = (snapshot(section(f"optimiser.{name}", state)) for name in parameters)
        restored = {index: moment for index, moment in enumerate(moments) if moment}
        self._adam.load_state_dict(self._adam.state_dict() | {"state": restored})

    def run(
        self,
        cases: Cases,
        objective: Objective,
        span: tuple[float, float],
        generator: torch.Generator,
        rate_factor: float = 1.0,
    ) -> dict[str, float]:
        """One pass over `cases`, which takes the stage's progress across `span` within 0 to 1.

        The rate decays with the progress as a cosine. Returns the mean of each term.
        """
        settings, (start, end) = self._settings, span
        steps = cases.batch_count(settings.batch_size)
        totals: dict[str, Tensor | float] = defaultdict(float)
        for step, (frozen, targets) in enumerate(cases.batches(settings.batch_size, generator)):
            progress = start + (end - start) * step / steps
            for group in self._adam.param_groups:
                group["lr"] = rate_factor * settings.learning_rate * cosine_decay(progress)
            terms = objective(frozen, targets, progress)
            self._adam.zero_grad()
            terms["loss"].backward()
            torch.nn.utils.clip_grad_norm_(self._parameters.values(), settings.clip_norm)
            self._adam.step()
            for name, term in terms.items():
                totals[name] += term.detach() * len(targets)
        return {name: finite(float(total) / len(cases)) for name, total in totals.items()}

    def run_epoch(
        self, cases: Cases, objective: Objective, epoch: int, generator: torch.Generator
    ) -> dict[str, float]:
        epochs = self._settings.epochs
        return self.run(cases, objective, (epoch / epochs, (epoch + 1) / epochs), generator)

    def state(self) -> Tensors:
        state: Tensors = {}
        for name, parameter in self._parameters.items():
            state |= prefixed(f"optimiser.{name}", self._adam.state[parameter])
        return snapshot(state)


class Best:
    """The checkpoint with the lowest validation loss so far; of equals, the latest."""

    def __init__(self, state: Tensors) -> None:
        self.tensors = section("best", state)
        self._loss = float(state.get("best_loss", math.inf))

    def offer(self, tensors: Tensors, loss: float | None) -> dict[str, float]:
        """`loss` is None where there is no validation case. Returns it as a round's figure."""
        if loss is None or finite(loss) <= self._loss:
            self.tensors, self._loss = snapshot(tensors), math.inf if loss is None else loss
        return {} if loss is None else {"validation_loss": loss}

    def state(self) -> Tensors:
        loss = torch.tensor(self._loss, dtype=torch.float64)
        return prefixed("best", self.tensors) | {"best_loss": loss}


def cosine_decay(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2


def finite(loss: float) -> float:
    if not math.isfinite(loss):
        raise FloatingPointError("the loss is not finite")
    return loss
