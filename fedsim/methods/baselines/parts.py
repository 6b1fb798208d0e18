"""Heads, losses and measurements that several baselines use."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import kl_div, linear, one_hot

from fedsim.backbone import Cases, Frozen
from fedsim.statistics.prototypes import cosine
from fedsim.tensors import Tensors

KD_HEAT = 2.0


def linear_logits(features: Tensor, head: Tensor) -> Tensor:
    """`head` [outputs, d + 1] has the bias last."""
    return linear(features, head[:, :-1], head[:, -1])


def cosine_logits(features: Tensor, own: Tensors) -> Tensor:
    return own["readout.scale"] * cosine(features, own["readout.weight"])


def distilled(logits: Tensor, teacher: Tensor) -> Tensor:
    """KD: the mean divergence from the teacher's answers, with both softened."""
    ours, theirs = ((each / KD_HEAT).log_softmax(1) for each in (logits, teacher))
    return kl_div(ours, theirs, reduction="batchmean", log_target=True)


def features_of(cases: Cases, features: Callable[[Frozen], Tensor]) -> Tensor:
    return torch.cat([*cases.each(lambda frozen, _: features(frozen))])


def class_means(features: Tensor, labels: Tensor) -> Tensor:
    members = one_hot(labels).to(features)
    return members.T @ features / members.sum(0)[:, None]
