"""Give each image weights over the sites, from its style: frozen statistics of its patch tokens.

The router tells *domains* apart, which are the sites or else their named groups. Within a group,
its weight is shared out by a discriminant between the sites.

The learned kind is DCRM-ViT's (DR): a bottleneck beside a gate channel, under a softmax classifier.

    bottleneck = up(ReLU(down(standardised style)))
    gate       = mean over the trunk's patch tokens of sigmoid(1x1 convolution)
    p          = softmax(classifier([bottleneck, gate]))

No site holds images of two domains, so the server trains it on draws from each site's Gaussian.
Draws have no tokens: the gate channel counts for nothing until sites send gradients for it.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import layer_norm, linear, one_hot

from fedsim.backbone import Backbone, Cases, Frozen
from fedsim.errors import InputError
from fedsim.protocol import BackboneShape, moment_shapes
from fedsim.settings.sections import Idle, Section, idle_if
from fedsim.statistics.discriminant import discriminant_logits
from fedsim.statistics.familiarity import strangeness
from fedsim.statistics.moments import as_reply, measure, pool
from fedsim.tensors import Shapes, Tensors, section, uniform

RouterKind = Literal["discriminant", "learned", "uniform"]
FIXED = ("centre", "scale")
"""The learned router's tensors that standardise the input, and are never trained."""

_BOTTLENECK, _JOINED, _GATES = 64, 128, 16


class RouterSettings(Section):
    kind: RouterKind = "discriminant"
    by: Literal["site", "group"] = "site"
    block: int | None = Field(None, ge=1)
    shrinkage: float = Field(0.1, ge=1e-3, le=1)

    def idle_keys(self) -> Idle:
        return idle_if(self.kind == "uniform", "router.kind is uniform", "shrinkage")


class Route(NamedTuple):
    domains: Tensor
    """[n, domains] weights."""
    sites: Tensor
    """[n, sites] weights."""
    strangeness: Tensor
    """[n]."""


class Router:
    def __init__(self, settings: RouterSettings, shape: BackboneShape) -> None:
        self.settings, self._features = settings, 2 * shape.width
        self.block = settings.block or max(1, 5 * shape.depth // 12)
        if self.block > shape.depth:
            raise InputError(
                f"router.block is {self.block}, but this backbone has only {shape.depth} blocks. "
                "Lower it."
            )

    def owners(self, groups: Sequence[str]) -> Tensor:
        """Each site's domain, given each site's group."""
        if self.settings.by == "site":
            return torch.arange(len(groups))
        names = list(dict.fromkeys(groups))
        return torch.tensor([names.index(group) for group in groups])

    def measure(self, cases: Cases, batch_size: int) -> Tensors:
        """Site: the mean and scatter of its styles."""
        batches = Cases(torch.zeros_like(cases.labels), cases.load).batches(batch_size)
        return as_reply(pool(measure(self.style(each), own, 1) for each, own in batches))

    def reply_shapes(self, prefix: str, sites: int = 1) -> Shapes:
        return moment_shapes(sites, self._features, f"{prefix}.")

    def logits(self, tensors: Tensors, backbone: Backbone, frozen: Frozen) -> Tensor:
        """[n, domains]."""
        style = self.style(frozen)
        if network := section("network", tensors):
            return router_logits(network, style, backbone.patches(frozen.tokens))
        if solution := section("domains", tensors):
            return discriminant_logits(solution, style)
        owners = tensors["owners"]  # A graph can be exported only without reading its values.
        domains = len(owners) if self.settings.by == "site" else int(owners.max()) + 1
        return style.new_zeros(len(style), domains)

    def route(self, tensors: Tensors, backbone: Backbone, frozen: Frozen) -> Route:
        style = self.style(frozen)
        sites = domains = self.logits(tensors, backbone, frozen).softmax(1)
        if self.settings.by == "group":
            outside = one_hot(tensors["owners"], domains.shape[1]).T == 0
            logits = style.new_zeros(len(style), outside.shape[1])
            if solution := section("sites", tensors):
                logits = discriminant_logits(solution, style)
            within = logits[:, None].masked_fill(outside, -torch.inf).softmax(2)
            sites = (domains[:, :, None] * within).sum(1)
        return Route(domains, sites, strangeness(section("familiar", tensors), style))

    def style(self, frozen: Frozen) -> Tensor:
        return frozen.style[:, self.block - 1]


def new_router(width: int, domains: int, generator: torch.Generator) -> Tensors:
    """A learned one, for a backbone of this `width`. It gives every domain the same weight."""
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
