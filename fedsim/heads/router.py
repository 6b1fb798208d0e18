"""Give each image weights over the sites, from its style: frozen statistics of its patch tokens.

The router tells *domains* apart, which are the sites or else their named groups. Within a group,
its weight is shared out by a discriminant between the sites.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import one_hot

from fedsim.backbone.cases import Cases
from fedsim.backbone.vit import Backbone, Frozen
from fedsim.errors import InputError
from fedsim.fingerprints import derive_seed
from fedsim.heads.learned_router import router_logits, train_on_draws
from fedsim.protocol import BackboneShape
from fedsim.settings.sections import Idle, Section, idle_if
from fedsim.statistics.discriminant import discriminant_logits, solve_discriminant
from fedsim.statistics.familiarity import solve_familiarity, strangeness
from fedsim.statistics.moments import Moments, as_reply, measure, pool
from fedsim.tensors import Shapes, Tensors, prefixed, section

RouterKind = Literal["discriminant", "learned", "uniform"]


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
    def __init__(self, settings: RouterSettings, shape: BackboneShape, seed: int) -> None:
        self._settings, self._features, self._seed = settings, 2 * shape.width, seed
        self.block = settings.block or max(1, 5 * shape.depth // 12)
        if self.block > shape.depth:
            raise InputError(
                f"router.block is {self.block}, but this backbone has only {shape.depth} blocks. "
                "Lower it."
            )

    def owners(self, groups: Sequence[str]) -> Tensor:
        """Each site's domain, given each site's group."""
        if self._settings.by == "site":
            return torch.arange(len(groups))
        names = list(dict.fromkeys(groups))
        return torch.tensor([names.index(group) for group in groups])

    def measure(self, cases: Cases, batch_size: int) -> Tensors:
        """Site: the mean and scatter of its styles."""
        return as_reply(
            pool(
                measure(self._style(frozen), torch.zeros(len(targets), dtype=torch.long), 1)
                for frozen, targets in cases.batches(batch_size)
            )
        )

    def reply_shapes(self, prefix: str) -> Shapes:
        f = self._features
        return {f"{prefix}.means": (1, f), f"{prefix}.scatter": (f, f)}

    def solve(self, sites: Sequence[Moments], groups: Sequence[str]) -> Tensors:
        """Server: the router, from each site's moments."""
        settings, owners = self._settings, self.owners(groups)
        by_site = _placed(sites, torch.arange(len(sites)))
        tensors = {"owners": owners} | prefixed("familiar", solve_familiarity(by_site))
        if settings.kind == "learned":
            generator = torch.Generator().manual_seed(derive_seed(self._seed, "router"))
            network = train_on_draws(sites, owners, settings.shrinkage, generator)
            tensors |= prefixed("network", network)
        elif settings.kind == "discriminant":
            solution = solve_discriminant(_placed(sites, owners), settings.shrinkage)
            tensors |= prefixed("domains", solution)
        if settings.by == "group" and settings.kind != "uniform":
            tensors |= prefixed("sites", solve_discriminant(by_site, settings.shrinkage))
        return tensors

    def logits(self, tensors: Tensors, backbone: Backbone, frozen: Frozen) -> Tensor:
        """[n, domains]."""
        style = self._style(frozen)
        if network := section("network", tensors):
            return router_logits(network, style, backbone.patches(frozen.tokens))
        if solution := section("domains", tensors):
            return discriminant_logits(solution, style)
        return style.new_zeros(len(style), int(tensors["owners"].max()) + 1)

    def route(self, tensors: Tensors, backbone: Backbone, frozen: Frozen) -> Route:
        style = self._style(frozen)
        sites = domains = self.logits(tensors, backbone, frozen).softmax(1)
        if self._settings.by == "group":
            outside = one_hot(tensors["owners"]).T == 0
            logits = style.new_zeros(len(style), outside.shape[1])
            if solution := section("sites", tensors):
                logits = discriminant_logits(solution, style)
            within = logits[:, None].masked_fill(outside, -torch.inf).softmax(2)
            sites = (domains[:, :, None] * within).sum(1)
        return Route(domains, sites, strangeness(section("familiar", tensors), style))

    def _style(self, frozen: Frozen) -> Tensor:
        return frozen.style[:, self.block - 1]


def _placed(sites: Sequence[Moments], places: Tensor) -> Moments:
    total = int(places.max()) + 1
    return pool(site.placed(place[None], total) for site, place in zip(sites, places, strict=True))
