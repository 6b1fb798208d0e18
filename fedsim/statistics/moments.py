"""Statistics that add up across batches and sites to exactly those of the pooled cases."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fedsim.tensors import Tensors, section

_GAPS_IN_ONE_PRODUCT = 32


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
    """The moments of `features` [n, f], whose rows belong to `groups` [n] out of `total`.

    They stay on the features' device, if it has float64, and nothing waits for it.
    """
    features = (features.cpu() if features.is_mps else features).double()
    groups = groups.to(features.device)
    members = (torch.arange(total, device=features.device)[:, None] == groups).double()
    counts = members.sum(1)
    means = members @ features / counts.clamp(min=1)[:, None]
    centred = features - means[groups]
    return Moments(counts, means, centred.T @ centred)


def pool(parts: Iterable[Moments]) -> Moments:
    """The moments of all the parts' cases together. There must be at least one part."""
    first = next(rest := iter(parts))
    counts, means, gaps = first.counts, first.means, list[Tensor]()
    scatter = means.new_zeros(means.shape[1], means.shape[1]).add_(first.scatter)

    def add_gaps() -> None:
        rows = torch.cat([means[:0], *gaps])
        scatter.addmm_(rows.T, rows)
        gaps.clear()

    for part in rest:
        share = (part.counts / (counts + part.counts).clamp(min=1))[:, None]
        gap = part.means - means
        gaps.append(gap * (counts[:, None] * share).sqrt())
        counts, means = counts + part.counts, means + share * gap
        scatter += part.scatter
        if len(gaps) == _GAPS_IN_ONE_PRODUCT:
            add_gaps()
    add_gaps()
    return Moments(counts, means, scatter)


def gathered(replies: Sequence[Tensors], names: Iterable[str]) -> list[Tensors]:
    """With the scatters under each name summed in the last reply, and a bare 0 in the others.

    They pool to the same moments, and hold one matrix in place of one for each reply.
    """
    *others, last = (dict(reply) for reply in replies)
    for key in (f"{name}.scatter" for name in names):
        total = scatter_matrix(last[key]).clone()
        for reply in others:
            if reply[key].ndim:
                total += scatter_matrix(reply[key])
            reply[key] = total.new_zeros(())
        last[key] = total
    return [*others, last]


def as_reply(moments: Moments) -> Tensors:
    """What a site sends. The server knows the counts from its description."""
    scatter = moments.scatter.float().cpu()
    return {"means": moments.means.float().cpu(), "scatter": scatter[_triangle(scatter)]}


def scatter_matrix(sent: Tensor) -> Tensor:
    """[f, f] in float64, from the rows of its lower triangle. Older runs stored all of it."""
    if sent.ndim != 1:
        return sent.double()
    features = math.isqrt(2 * len(sent))
    lower = sent.new_zeros(features, features)
    lower.masked_scatter_(_triangle(lower), sent)
    return (lower + lower.tril(-1).T).double()


def _triangle(matrix: Tensor) -> Tensor:
    return torch.ones_like(matrix, dtype=torch.bool).tril()


def from_reply(reply: Tensors, counts: Sequence[int]) -> Moments:
    return Moments(
        torch.tensor(counts).double(), reply["means"].double(), scatter_matrix(reply["scatter"])
    )


def check_moments(reply: Tensors, name: str) -> None:
    """Raise ValueError unless the moments under `name`, if any, can be those of real features."""
    if not (moments := section(name, reply)):
        return
    scatter = scatter_matrix(moments["scatter"])
    rounding = 1e-5 * scatter.trace().abs() + 1e-12
    _, failed = torch.linalg.cholesky_ex(scatter + rounding * torch.eye(len(scatter)))
    if failed or not moments["means"].any():
        raise ValueError(f"its {name} statistics cannot have come from any images")
