"""Prototypes: the mean of a class's L2-normalised features, one for each (site, class)."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot


class Memory(NamedTuple):
    """Earlier sites' prototypes [m, d] and their classes [m]; -1 is a class this site lacks."""

    prototypes: Tensor
    labels: Tensor


class PrototypeMeter:
    """Gathers prototypes batch by batch."""

    def __init__(self, classes: int, width: int, device: torch.device) -> None:
        self._sums = torch.zeros(classes, width, device=device)
        self._counts = torch.zeros(classes, device=device)

    def add(self, features: Tensor, labels: Tensor) -> None:
        # A product, since index_add gives different sums from run to run on CUDA.
        members = one_hot(labels, len(self._counts)).float()
        self._sums += members.T @ normalize(features.detach(), dim=1)
        self._counts += members.sum(0)

    def prototypes(self) -> Tensor:
        return self._sums / self._counts.clamp(min=1)[:, None]


def cosine(features: Tensor, prototypes: Tensor) -> Tensor:
    """[n, m] cosines between features [n, d] and prototypes [m, d]."""
    return normalize(features, dim=1) @ normalize(prototypes, dim=1).T


def check_prototypes(prototypes: Tensor) -> None:
    lengths = prototypes.norm(dim=1)
    if lengths.min() == 0 or lengths.max() > 1.001:
        raise ValueError("its prototypes are not means of unit vectors")
