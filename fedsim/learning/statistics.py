"""Statistics that add up across batches and sites to exactly those of the pooled cases."""

from collections.abc import Iterable
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor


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
