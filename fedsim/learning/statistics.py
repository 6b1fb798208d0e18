"""Statistics that add up across batches and sites to exactly those of the pooled cases."""

from collections.abc import Iterable, Sequence
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from fedsim.tensors import Tensors, section


class Moments(NamedTuple):
    """Counts [groups], means [groups, f] and the scatter about those means [f, f], in float64."""

    counts: Tensor
    means: Tensor
    scatter: Tensor

    def placed(self, groups: Tensor, total: int) -> "Moments":
        """The same moments among `total` groups, where ours are those at `groups`."""
        counts = self.counts.new_zeros(total).index_copy(0, groups, self.counts)
        means = self.means.new_zeros(total, self.means.shape[1]).index_copy(0, groups, self.means)
        return Moments(counts, means, self.scatter)


def measure(features: Tensor, groups: Tensor, total: int) -> Moments:
    """The moments of `features` [n, f], whose rows belong to `groups` [n] out of `total`."""
    features, groups = features.cpu().double(), groups.cpu()
    counts = torch.bincount(groups, minlength=total).double()
    sums = features.new_zeros(total, features.shape[1]).index_add(0, groups, features)
    means = sums / counts.clamp(min=1)[:, None]
    centred = features - means[groups]
    return Moments(counts, means, centred.T @ centred)


def pool(parts: Iterable[Moments]) -> Moments:
    """The moments of all the parts' cases together."""
    return reduce(_merge, parts)


def _merge(a: Moments, b: Moments) -> Moments:
    counts = a.counts + b.counts
    share = (b.counts / counts.clamp(min=1))[:, None]
    gap = b.means - a.means
    between = (gap * a.counts[:, None] * share).T @ gap
    return Moments(counts, a.means + share * gap, a.scatter + b.scatter + between)


def as_reply(moments: Moments) -> Tensors:
    """What a site sends. The server knows the counts from its description."""
    return {"means": moments.means.float(), "scatter": moments.scatter.float()}


def from_reply(reply: Tensors, counts: Sequence[int]) -> Moments:
    return Moments(
        torch.tensor(counts).double(), reply["means"].double(), reply["scatter"].double()
    )


def check_moments(reply: Tensors, name: str) -> None:
    """Raise ValueError unless the moments under `name`, if any, can be those of real features."""
    if not (moments := section(name, reply)):
        return
    scatter = moments["scatter"].double()
    rounding = 1e-5 * scatter.trace().abs() + 1e-12
    _, failed = torch.linalg.cholesky_ex(scatter + rounding * torch.eye(len(scatter)))
    if failed or (scatter - scatter.T).abs().max() > rounding or not moments["means"].any():
        raise ValueError(f"its {name} statistics cannot have come from any images")
