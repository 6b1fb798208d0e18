"""AdamW over named tensors, with a state that outlasts the process. Every descent is made here."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from fedsim.tensors import Tensors, prefixed, section, snapshot

InputsT = TypeVar("InputsT")

# Decay would pull the scores to their threshold, and a cosine classifier has no scale to decay.
_UNDECAYED = ("scores", "classifier", "rows")


class Batch(NamedTuple, Generic[InputsT]):
    inputs: InputsT
    targets: Tensor
    progress: float
    """Of the stage, from 0 to 1."""


Losses = Callable[[Tensors, Batch[InputsT]], Tensors]
"""From the parameters and a batch to named terms, each a mean. The one called `loss` descends."""


class Optimiser:
    def __init__(
        self,
        parameters: Tensors,
        state: Tensors,
        weight_decay: float = 0.0,
        clip_norm: float | None = None,
    ) -> None:
        """Trains `parameters` in place. `state` is empty, or what `state()` gave."""
        self._parameters, self._clip_norm = parameters, clip_norm
        self._adam = torch.optim.AdamW(
            {
                "params": [parameter.requires_grad_()],
                "weight_decay": 0.0 if name.endswith(_UNDECAYED) else weight_decay,
            }
            for name, parameter in parameters.items()
        )
        moments = (snapshot(section(name, state)) for name in parameters)
        restored = {index: moment for index, moment in enumerate(moments) if moment}
        self._adam.load_state_dict(self._adam.state_dict() | {"state": restored})

    @torch.enable_grad()
    def descend(
        self,
        losses: Losses[InputsT],
        batches: Iterable[Batch[InputsT]],
        rate: Callable[[float], float],
    ) -> dict[str, float]:
        """A step on each batch, at the `rate` for its progress. Returns the mean of each term."""
        totals: dict[str, Tensor | float] = defaultdict(float)
        cases = 0
        for batch in batches:
            terms = losses(self._parameters, batch)
            self._adam.zero_grad()
            terms["loss"].backward()
            if self._clip_norm is not None:
                torch.nn.utils.clip_grad_norm_(self._parameters.values(), self._clip_norm)
            self.step(rate(batch.progress))
            cases += len(batch.targets)
            for name, term in terms.items():
                totals[name] += term.detach() * len(batch.targets)
        return {name: float(total) / cases for name, total in totals.items()}

    def step(self, rate: float) -> None:
        """Along the gradients that the parameters hold."""
        for group in self._adam.param_groups:
            group["lr"] = rate
        self._adam.step()

    def state(self) -> Tensors:
        state: Tensors = {}
        for name, parameter in self._parameters.items():
            state |= prefixed(name, self._adam.state[parameter])
        return snapshot(state)


@torch.enable_grad()
def gradients(loss: Callable[[], Tensor], parameters: Tensors) -> list[Tensor]:
    """Of the `loss` alone, whatever the parameters held before."""
    for parameter in parameters.values():
        parameter.grad = torch.zeros_like(parameter)
    loss().backward()
    return [torch.as_tensor(parameter.grad) for parameter in parameters.values()]


def cosine_decay(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2
