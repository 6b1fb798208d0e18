"""DCRM-ViT's router (DR): a bottleneck beside a gate channel, joined under a softmax classifier.

    bottleneck = up(ReLU(down(standardised style)))
    gate       = mean over the trunk's patch tokens of sigmoid(1x1 convolution)
    p          = softmax(classifier([bottleneck, gate]))

No site holds images of two domains, so the server trains it on draws from each site's Gaussian.
Draws have no tokens: the gate channel counts for nothing until sites send gradients for it.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, layer_norm, linear

from fedsim.statistics.moments import Moments, pool
from fedsim.tensors import Tensors, snapshot, uniform

FIXED = ("centre", "scale")
"""The tensors that standardise the input, and are never trained."""

_BOTTLENECK, _JOINED, _GATES = 64, 128, 16
_STEPS, _DRAWS, _RATE = 200, 64, 2e-3


def new_router(width: int, domains: int, generator: torch.Generator) -> Tensors:
    """For a backbone of this `width`. It gives every domain the same weight."""
    features = 2 * width
    return {
        "centre": torch.zeros(features),
        "scale": torch.ones(features),
        "down": uniform((_BOTTLENECK, features), features, generator),
        "shift": torch.zeros(_BOTTLENECK),
        "up": uniform((_JOINED, _BOTTLENECK), _BOTTLENECK, generator),
        "gate": uniform((_GATES, width), width, generator),
        "classifier": torch.zeros(domains, _JOINED + _GATES),
        "bias": torch.zeros(domains),
    }


def router_logits(router: Tensors, style: Tensor, patches: Tensor | None) -> Tensor:
    """[n, domains] from styles [n, 2d] and, unless they are draws, tokens [n, patches, d]."""
    standard = (style - router["centre"]) / router["scale"]
    bottleneck = linear(linear(standard, router["down"], router["shift"]).relu(), router["up"])
    gate = style.new_zeros(len(style), _GATES)
    if patches is not None:
        gate = linear(layer_norm(patches, patches.shape[-1:]), router["gate"]).sigmoid().mean(1)
    return linear(torch.cat([bottleneck, gate], dim=1), router["classifier"], router["bias"])


def train_on_draws(
    sites: Sequence[Moments], owners: Tensor, shrinkage: float, generator: torch.Generator
) -> Tensors:
    """A router that tells the domains apart, where site i belongs to the domain `owners[i]`."""
    features = sites[0].means.shape[1]
    router = new_router(features // 2, int(owners.max()) + 1, generator)
    total = pool(sites)
    variance = total.scatter.diagonal() / total.counts
    variance = variance + 1e-3 * variance.mean() + 1e-8
    router |= {"centre": total.means[0].float(), "scale": variance.sqrt().float()}
    means = torch.stack([site.means for site in sites]).float()
    # Shrinking towards the overall variance also gives a site of few cases a full Gaussian.
    roots = torch.stack(
        [
            torch.linalg.cholesky(
                (1 - shrinkage) * site.scatter / site.counts + shrinkage * variance.diag()
            ).float()
            for site in sites
        ]
    )
    trained = [router[name].requires_grad_() for name in router if name not in (*FIXED, "gate")]
    optimiser = torch.optim.Adam(trained, _RATE)
    labels, balance = owners.repeat_interleave(_DRAWS), 1 / torch.bincount(owners)
    with torch.enable_grad():
        for _ in range(_STEPS):
            draws = (
                means + torch.randn(len(sites), _DRAWS, features, generator=generator) @ roots.mT
            )
            logits = router_logits(router, draws.flatten(0, 1), None)
            optimiser.zero_grad()
            cross_entropy(logits, labels, weight=balance).backward()
            optimiser.step()
    return snapshot(router)
