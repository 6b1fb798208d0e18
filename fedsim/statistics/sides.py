"""Discriminants for several findings, each between the cases that have it and those that lack it.

A site sends one scatter matrix of all its cases, and the means of each finding's two sides. A
finding's own scatter follows from those, and `solve_effects` does the rest.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from fedsim.statistics.effects import solve_effects
from fedsim.statistics.moments import Moments
from fedsim.tensors import Tensors

_NEVER = -1e4
"""The log odds of a finding for which no site could send both sides."""


def hidden_among(members: Tensor, fewest: int) -> Tensor:
    """The cases [n] to sum by `members` [n, groups], so that no combination of those sums is one of
    under `fewest` cases. Two findings that differ in one case would otherwise give it away.

    The leverages of the cases in such a combination add up to at least 1.
    """
    kept = torch.ones(len(members), dtype=torch.bool)
    while fewest > 1 and kept.any():
        own = members.double() * kept[:, None]
        leverages = (own @ torch.linalg.pinv(own.T @ own, rtol=1e-10, hermitian=True) * own).sum(1)
        if leverages.max() * (fewest - 1) < 1 - 1e-6:
            break
        kept &= leverages < leverages.max() - 1e-9
    return kept


def solve_sides(
    sites: Moments, counts: Tensor, means: Tensor, trusts: Sequence[float]
) -> list[Tensors]:
    """As `solve_effects`, with log odds for logits.

    `counts` is [sites, findings, 2] and `means` [sites, findings, 2, f], the absent side first.
    """
    total = sites.counts.sum()
    centre = sites.counts @ sites.means / total
    by_finding = []
    for sizes, own in zip(counts.double().unbind(1), means.double().unbind(1), strict=True):
        if not sizes.sum(0).all():
            bias = torch.tensor([0, _NEVER]).expand(len(sizes), 2)
            never = {"centre": centre.float(), "weight": torch.zeros(own.shape), "bias": bias}
            by_finding.append([never] * len(trusts))
            continue
        known = sizes.sum(1)
        between = (own[:, 1] - own[:, 0]) * (sizes.prod(1) / known.clamp(min=1)).sqrt()[:, None]
        # A site that does not record the finding has no term of its own to take up its scanner.
        unmet = (sites.means - centre) * (sites.counts * (known == 0)).sqrt()[:, None]
        scatter = (sites.scatter - between.T @ between + unmet.T @ unmet) * known.sum() / total
        cells = Moments(sizes.flatten(), own.flatten(0, 1), scatter)
        by_finding.append(solve_effects(cells, len(sizes), trusts))

    def joined(solutions: Sequence[Tensors]) -> Tensors:
        weight, bias = (
            torch.stack([each[key][:, 1] - each[key][:, 0] for each in solutions], dim=1)
            for key in ("weight", "bias")
        )
        moves = centre.float() - torch.stack([each["centre"] for each in solutions])
        return {"centre": centre.float(), "weight": weight, "bias": bias + (weight * moves).sum(2)}

    return [*map(joined, zip(*by_finding, strict=True))]
