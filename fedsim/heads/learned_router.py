"""DCRM-ViT's router (DR): a bottleneck beside a gate channel, joined under a softmax classifier.

    bottleneck = up(ReLU(down(standardised style)))
    gate       = mean over the trunk's patch tokens of sigmoid(1x1 convolution)
    p          = softmax(classifier([bottleneck, gate]))

No site holds images of two domains, so the server trains it on draws from each site's Gaussian.
Draws have no tokens: the gate channel counts for nothing until sites send gradients for it.
"""

import torch
from torch import Tensor
from torch.nn.functional import layer_norm, linear

from fedsim.tensors import Tensors, uniform

FIXED = ("centre", "scale")
"""The tensors that standardise the input, and are never trained."""

_BOTTLENECK, _JOINED, _GATES = 64, 128, 16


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
