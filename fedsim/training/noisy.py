"""Learning under differential privacy. All that is learnt here comes from `Patients.total`."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from fedsim.backbone import Frozen, upload
from fedsim.privacy.patients import Labelled, Patients
from fedsim.settings.sections import TrainSettings
from fedsim.tensors import Tensors
from fedsim.training.loop import Span
from fedsim.training.optimiser import Optimiser, cosine_decay, gradients

PartT = TypeVar("PartT")

_BOUND, _MOMENTUM = 0.35, 0.6
_FEWEST_STEPS, _FASTEST_RATE = 16, 150.0
_NOISE_IN_A_WEIGHT = 1.5
"""What all steps' noise adds up to. Weights learn until they hold this much of it."""


class Centre(NamedTuple):
    mean: Tensor
    spread: float
    """The mean squared distance of a case from it."""
    doubt: float
    """The squared length that its noise is expected to have."""


def noisy_centre(
    patients: Patients[PartT], points: Callable[[PartT], Tensor], width: int, n: int, share: float
) -> Centre:
    """Of `points` [cases, width] no longer than 1, for about `n` patients.

    It takes two steps. The second starts near the answer, where a tighter bound needs less noise.
    """

    def step(before: Centre, share: float) -> Centre:
        bound, for_mean = math.sqrt(before.spread), 0.8 * share
        gap = patients.total(lambda p: points(p).mean(0) - before.mean, (width,), bound, for_mean)
        doubt = width * (patients.deviation(bound, for_mean) / n) ** 2
        trust = max(1 - doubt / max(float((gap / n).square().sum()), 1e-12), 0.0)
        mean = before.mean + trust * gap / n

        def distance(part: PartT) -> Tensor:
            return (points(part) - mean).square().sum(1).mean()

        spread = float(patients.total(distance, (), 1.0, share - for_mean)) / n
        least = patients.deviation(1.0, share - for_mean) / n
        return Centre(mean, min(max(spread, least), 1.0), doubt)

    return step(step(Centre(torch.zeros(width), 1.0, 1.0), 0.4 * share), 0.6 * share)


def noisy_descent(
    patients: Patients[PartT],
    gradient: Callable[[Tensor, PartT], Tensor],
    shape: tuple[int, ...],
    n: int,
    share: float,
    most_steps: int,
) -> Tensor:
    """Linear weights for inputs of length 1, from 0, with all of about `n` patients in each step.

    The less noise there is for each patient, the further it goes: first faster, then for longer.
    """
    way = _NOISE_IN_A_WEIGHT * n / patients.deviation(_BOUND, share)
    steps = min(max(round(way / _FASTEST_RATE), _FEWEST_STEPS), most_steps)
    rate = min(way / steps, _FASTEST_RATE)
    weight = speed = torch.zeros(shape)
    for _ in range(steps):
        total = patients.total(partial(gradient, weight), shape, _BOUND, share / steps)
        speed = (total / n).lerp(speed, _MOMENTUM)
        weight = weight - rate * speed
    return weight


def fit_noisily(
    parameters: Tensors,
    loss: Callable[[Frozen, Tensor], Tensor],
    patients: Patients[Labelled],
    n: int,
    settings: TrainSettings,
    passes: list[Span],
) -> None:
    """DP-SGD (Abadi and others, 2016) on `parameters`, in place, for about `n` patients.

    Each patient is in one batch of a pass. The optimiser starts anew, so a round leaves no state.
    """
    optimiser, sizes = Optimiser(parameters, {}, settings.weight_decay), _sizes(parameters)
    steps, device = -(-n // settings.batch_size), next(iter(parameters.values())).device

    def gradient(part: Labelled) -> Tensor:
        return parameters_to_vector(gradients(partial(loss, *part), parameters))

    for start, end in passes:
        for step, lot in enumerate(patients.lots(steps, 1 / len(passes))):
            total = lot.total(gradient, (sum(sizes),), settings.clip_norm, 1.0)
            mean = upload(total * steps / n, device)
            for parameter, own in zip(parameters.values(), mean.split(sizes), strict=True):
                parameter.grad = own.view_as(parameter)
            progress = start + (end - start) * step / steps
            optimiser.step(settings.learning_rate * cosine_decay(progress))


def _sizes(parameters: Tensors) -> list[int]:
    return [parameter.numel() for parameter in parameters.values()]
