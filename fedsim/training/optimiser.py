"""AdamW or SGD over named tensors, with a state that outlasts the process. All descent is here."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from fedsim.backbone import memory_errors
from fedsim.tensors import Tensors, moved, prefixed, section, snapshot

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
        *,
        momentum: float | None = None,
        rate_factors: Mapping[str, float] | None = None,
    ) -> None:
        """Trains `parameters` in place. `state` is empty, or what `state()` gave.

        Given a `momentum` it is SGD. `rate_factors` go by the first part of a parameter's name.
        """
        self._parameters, self._clip_norm, self._momentum = parameters, clip_norm, momentum
        self._groups: dict[tuple[float, float], list[str]] = defaultdict(list)
        self._moments: dict[str, Tensors] = {}
        for name, parameter in parameters.items():
            decay = 0.0 if name.endswith(_UNDECAYED) else weight_decay
            self._groups[decay, (rate_factors or {}).get(name.partition(".")[0], 1.0)].append(name)
            if own := section(name, state):
                self._moments[name] = moved(snapshot(own), parameter.device)
            parameter.data = parameter.data.contiguous()  # The fused step goes by the memory.
            parameter.requires_grad_()
        self._most = math.inf
        """Cases in one pass."""

    @torch.enable_grad()
    def descend(
        self,
        losses: Losses[InputsT],
        batches: Iterable[Batch[InputsT]],
        rate: Callable[[float], float],
        select: Callable[[InputsT, slice], InputsT] | None = None,
        after_step: Callable[[], None] = lambda: None,
    ) -> dict[str, float]:
        """A step on each batch, at the `rate` for its progress. Returns the mean of each term.

        Given `select`, a batch that does not fit in memory is taken in parts, whose gradients add
        up to one step. Nothing waits for the device before the last step is under way.
        """
        names, total, cases = list[str](), torch.zeros(()), 0
        for batch in batches:
            for terms, count in self._differentiate(losses, batch, select):
                names, cases = list(terms), cases + count
                total = total.add(torch.stack([*terms.values()]), alpha=count)
            if self._clip_norm is not None:
                torch.nn.utils.clip_grad_norm_(self._parameters.values(), self._clip_norm)
            self.step(rate(batch.progress))
            with torch.no_grad():
                after_step()
        return dict(zip(names, (total / cases).tolist(), strict=True)) if cases else {}

    def _differentiate(
        self,
        losses: Losses[InputsT],
        batch: Batch[InputsT],
        select: Callable[[InputsT, slice], InputsT] | None,
    ) -> list[tuple[Tensors, int]]:
        """Leaves the gradients in the parameters. Returns each part's terms and cases."""
        size = len(batch.targets)

        def backward(part: Batch[InputsT]) -> tuple[Tensors, int]:
            terms, count = losses(self._parameters, part), len(part.targets)
            (terms["loss"] if count == size else terms["loss"] * (count / size)).backward()
            return {name: term.detach() for name, term in terms.items()}, count

        while True:
            for parameter in self._parameters.values():
                parameter.grad = None
            most = int(min(size, self._most))
            try:
                with memory_errors():
                    if select is None or most == size:
                        return [backward(batch)]
                    cuts = (slice(start, start + most) for start in range(0, size, most))
                    return [
                        backward(Batch(select(batch.inputs, c), batch.targets[c], batch.progress))
                        for c in cuts
                    ]
            except MemoryError:
                if select is None or most == 1:
                    raise
            self._most = -(-most // 2)
            logging.getLogger("fedsim").warning(
                "A batch of %d cases does not fit in memory, so each step takes %d at a time.",
                most,
                self._most,
            )

    @torch.no_grad()
    def step(self, rate: float) -> None:
        """Along the gradients that the parameters hold, in one call for each decay and rate."""
        for (decay, factor), names in self._groups.items():
            held = {n: grad for n in names if (grad := self._parameters[n].grad) is not None}
            if not held:
                continue
            moments = [self._moments_of(name) for name in held]
            parameters = [self._parameters[name] for name in held]
            slopes = [grad.contiguous() for grad in held.values()]
            if self._momentum is not None:
                sgd(
                    parameters,
                    slopes,
                    [own["velocity"] for own in moments],
                    fused=True,
                    weight_decay=decay,
                    momentum=self._momentum,
                    lr=factor * rate,
                    dampening=0.0,
                    nesterov=False,
                    maximize=False,
                )
                continue
            adamw(
                parameters,
                slopes,
                [own["exp_avg"] for own in moments],
                [own["exp_avg_sq"] for own in moments],
                [],
                [own["step"] for own in moments],
                fused=True,
                amsgrad=False,
                beta1=0.9,
                beta2=0.999,
                lr=factor * rate,
                weight_decay=decay,
                eps=1e-8,
                maximize=False,
            )

    def state(self) -> Tensors:
        state: Tensors = {}
        for name, moments in self._moments.items():
            state |= prefixed(name, moments)
        return snapshot(state)

    def _moments_of(self, name: str) -> Tensors:
        if name not in self._moments:
            like = self._parameters[name]
            keys = ("exp_avg", "exp_avg_sq") if self._momentum is None else ("velocity",)
            means = {key: like.new_zeros(like.shape) for key in keys}
            self._moments[name] = means | {"step": like.new_zeros((), dtype=torch.float32)}
        return self._moments[name]


@torch.enable_grad()
def gradients(loss: Callable[[], Tensor], parameters: Tensors) -> list[Tensor]:
    """Of the `loss` alone, whatever the parameters held before."""
    for parameter in parameters.values():
        parameter.grad = torch.zeros_like(parameter)
    loss().backward()
    return [torch.as_tensor(parameter.grad) for parameter in parameters.values()]


def constant(_progress: float) -> float:
    return 1.0


def cosine_decay(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2
