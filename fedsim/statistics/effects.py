"""A linear discriminant for each site, which borrows from all sites what the classes look like.

The features of class c at site s are taken to be Gaussian, with one covariance for all, about

    mu_sc = site_s + class_c + rest_sc

The site's term takes up its scanner, so that a class which is common at one site is not recognised
by that site's look. The rest is what is peculiar to a class at one site. It is shrunk towards 0, so
a site with few cases of a class, or none, gets the others' picture of it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fedsim.statistics.moments import Moments
from fedsim.tensors import Tensors

_SITE_DOUBT = 1.0
"""In cases. Only where sites share no class does this little pull on their terms matter."""
_NOISE_REFUND = 0.75
_LEAST_SHRINKAGE = 0.02
_PRIOR_CASES, _UNSEEN_PRIOR = 4.0, 0.1


class _Fit(NamedTuple):
    means: Tensor
    """[sites * classes, f]."""
    noise: Tensor
    """[sites * classes]: the variance of each mean, in units of one case's."""
    sites: Tensor
    """[sites, f]: their terms."""


def solve_effects(cells: Moments, sites: int, trusts: Sequence[float]) -> list[Tensors]:
    """For each trust: `centre` [f], `weight` [sites, classes, f] and `bias` [sites, classes].

    The groups of `cells` are each site's classes in turn, and every class has a case somewhere.
    A trust is the number of cases at which a site's own mean counts as much as the others' picture.
    """
    counts, total = cells.counts.view(sites, -1), cells.counts.sum()
    centre = cells.counts @ cells.means / total
    means = cells.means - centre
    fits = [_fit(counts, means, trust) for trust in trusts]

    features = len(centre)
    freedom = (total - counts.count_nonzero()).clamp(min=1)
    within = cells.scatter / freedom
    # A floor under the variances keeps the system solvable with one case in each group.
    floor = 1e-3 * (within.diagonal().mean() + cells.counts @ means.square().mean(1) / total) + 1e-8
    shrinkage = (features / (features + total)).clamp(min=_LEAST_SHRINKAGE)
    shrunk = (1 - shrinkage) * within + shrinkage * within.diagonal().clamp(min=floor).diag()
    # Counting the gaps between sites as noise turns the weights away from them. An image then gets
    # much the same answer whichever site it is taken for, or if it comes from a new one.
    offsets = _fit(counts, means, torch.inf).sites
    shrunk += offsets.T * (counts.sum(1) / total) @ offsets
    precision = torch.cholesky_inverse(torch.linalg.cholesky(shrunk))

    # The squared distance of a new case from its true mean. It exceeds that of a training case,
    # to which the covariance was fitted, by the usual leave-one-out factor.
    seen = (precision * within).sum()
    distance = seen / (1 - (1 - shrinkage) * seen / freedom).clamp(min=shrinkage)

    def solution(fit: _Fit) -> Tensors:
        weight = fit.means @ precision
        # A mean of few cases is far from every new case, and its class would seldom be answered.
        refund = _NOISE_REFUND * distance * fit.noise.clamp(max=1)
        bias = ((refund - (weight * fit.means).sum(1)) / 2).view(counts.shape)
        weight = weight.view(*counts.shape, features)
        # What all classes share says nothing, and would cost float32 its digits.
        weight, bias = weight - weight.mean(1, keepdim=True), bias - bias.mean(1, keepdim=True)
        return {"centre": centre.float(), "weight": weight.float(), "bias": bias.float()}

    return [solution(fit) for fit in fits]


def effect_logits(solution: Tensors, features: Tensor, weights: Tensor) -> Tensor:
    """[n, classes], for features [n, f] of images with these weights [n, sites]."""
    by_site = torch.einsum("nf,scf->nsc", features - solution["centre"], solution["weight"])
    return (weights[:, :, None] * (by_site + solution["bias"])).sum(1)


def log_priors(counts: Tensor) -> Tensor:
    """[sites, classes]. Nearly equal for the classes that a site knows well; lower for the rest."""
    return ((counts + _UNSEEN_PRIOR * _PRIOR_CASES) / (counts + _PRIOR_CASES)).log().float()


def _fit(counts: Tensor, means: Tensor, trust: float) -> _Fit:
    """The best linear unbiased prediction of every cell's mean, from those that were observed."""
    (sites, classes), n = counts.shape, counts.flatten()
    own = n / (n + trust)
    site, label = torch.eye(sites).to(n), torch.eye(classes).to(n)
    design = torch.cat([site.repeat_interleave(classes, 0), label.repeat(sites, 1)], dim=1)
    weighted = design.T * n * (1 - own)
    doubt = torch.cat([n.new_full((sites,), _SITE_DOUBT), n.new_zeros(classes)]).diag()
    to_terms = torch.linalg.solve(weighted @ design + doubt, weighted)
    terms = to_terms @ means

    variance = n.clamp(min=1).reciprocal()
    of_sum = ((design @ (to_terms * variance @ to_terms.T)) * design).sum(1)
    with_own = (design * to_terms.T).sum(1) * variance
    noise = (1 - own) ** 2 * of_sum + 2 * own * (1 - own) * with_own + own**2 * variance
    return _Fit((design @ terms).lerp(means, own[:, None]), noise, terms[:sites])
