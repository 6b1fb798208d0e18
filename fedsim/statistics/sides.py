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
