"""A shrunk linear discriminant, solved from summed statistics: the router and the shared head.

With the within-group covariance S, shrinkage g and equal priors, group k scores

    x' w_k - mu_k' w_k / 2        w_k = ((1 - g) S + g diag(S))^-1 mu_k

after x and the means mu are centred on the mean of the means, which keeps float32 exact enough.
"""

import torch
from torch import Tensor

from fedsim.statistics.moments import Moments
from fedsim.tensors import Tensors


def solve_discriminant(moments: Moments, shrinkage: float) -> Tensors:
    """`centre` [features], `weight` [groups, features] and `bias` [groups]."""
    counts, means, scatter = moments
    covariance = scatter / (counts.sum() - len(counts)).clamp(min=1)
    centre = means.mean(0)
    means = means - centre
    # A floor under the variances keeps the system solvable with one case in each group.
    variance = covariance.diagonal()
    floor = 1e-3 * (variance.mean() + means.square().mean()) + 1e-8
    shrunk = (1 - shrinkage) * covariance + shrinkage * torch.diag(variance.clamp(min=floor))
    weight = torch.linalg.solve(shrunk, means.T).T
    bias = -0.5 * (weight * means).sum(1)
    return {"centre": centre.float(), "weight": weight.float(), "bias": bias.float()}


def discriminant_logits(solution: Tensors, features: Tensor) -> Tensor:
    """Log-probabilities [n, groups], up to a constant for each image."""
    return (features - solution["centre"]) @ solution["weight"].T + solution["bias"]
