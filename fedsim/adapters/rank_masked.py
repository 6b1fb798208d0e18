"""DK-DDIL's rank-masked adapter (DAM), and the mixing of several in one pass.

    h = W x + scale * (r_max / sum(m)) * A diag(m) B x

on the Q, K, V and output projections of each block of the top. `scale` is our addition.
Shapes: n images, l blocks, 4 projections, d width, r ranks.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor
from torch.nn.functional import embedding, linear

from fedsim.backbone import BlockDelta, Product, upload
from fedsim.protocol import BackboneShape
from fedsim.settings.sections import Section
from fedsim.tensors import Tensors, uniform

# The paper calls tau learnable, but its equation gives it no gradient.
TAU = 0.5
# An adapter with less weight than this changes a feature by less than half precision can hold.
LEAST_WEIGHT = 1e-5


class AdapterSettings(Section):
    min_rank: int = Field(4, ge=1)
    max_rank: int = Field(16, ge=1, le=1024)
    scale: float = Field(0.25, gt=0)
    temperature: float = Field(1.0, gt=0)
    sparsity: float = Field(0.1, ge=0)

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min_rank > self.max_rank:
            raise ValueError("adapter.min_rank must not exceed adapter.max_rank")
        return self


def new_adapter(
    shape: BackboneShape, settings: AdapterSettings, generator: torch.Generator
) -> Tensors:
    """An adapter that changes nothing yet (A is 0), with every rank just switched on."""
    blocks, d, r = shape.top_blocks, shape.width, settings.max_rank
    return {
        "A": torch.zeros(blocks, 4, d, r),
        "B": uniform((blocks, 4, r, d), d, generator),
        "scores": torch.empty(blocks, 4, r).uniform_(0.001, 0.02, generator=generator),
    }


def rank_mask(scores: Tensor, settings: AdapterSettings) -> Tensor:
    """m = [soft > tau] + soft - stopgrad(soft), with at least the `min_rank` best ranks on."""
    soft = torch.sigmoid(scores / settings.temperature)
    best = scores.topk(settings.min_rank, dim=-1).indices
    hard = (soft > TAU).to(soft.dtype).scatter(-1, best, 1.0)
    return hard + (soft - soft.detach())


def sparsity_loss(scores: Tensor, settings: AdapterSettings) -> Tensor:
    """L_reg = lambda_reg * mean(sigmoid(s))."""
    return settings.sparsity * torch.sigmoid(scores).mean()


@dataclass(frozen=True)
class LowRank(Product):
    """x -> up diag(gate) down x, with `down` [r, d], `up` [out, r] and perhaps `gate` [n, r]."""

    down: Tensor
    up: Tensor
    gate: Tensor | None = None

    def factors(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        hidden = linear(rows, self.down)
        if self.gate is not None:
            # A case may be several sequences, which all take its gate.
            hidden = (hidden.unflatten(0, (len(self.gate), -1)) * self.gate[:, None]).flatten(0, 1)
        return hidden, self.up.T


def adapter_deltas(
    adapter: Tensors, settings: AdapterSettings, gains: Tensor | None = None
) -> list[BlockDelta]:
    """One adapter's deltas, differentiable in A, B and the scores.

    `gains` [n, l, 4, r] scale each rank for each image.
    """
    blocks = _factors(adapter, settings)
    if gains is None:
        return [BlockDelta(*block) for block in blocks]
    return [
        BlockDelta(replace(qkv, gate=gain[:, :3].flatten(1)), replace(proj, gate=gain[:, 3]))
        for (qkv, proj), gain in zip(blocks, gains.unbind(1), strict=True)
    ]


class AdapterBank:
    """Finished adapters side by side, without their switched-off ranks."""

    def __init__(self, adapters: Sequence[Tensors], settings: AdapterSettings) -> None:
        by_block = zip(*(_factors(adapter, settings) for adapter in adapters), strict=True)
        self._blocks = [
            [_stack(by_site) for by_site in zip(*block, strict=True)] for block in by_block
        ]

    def mix(self, weights: Tensor, gains: Tensor | None = None) -> list[BlockDelta]:
        """Deltas for h = W x + sum_d p_d * delta_d(x), given the weights p [n, sites].

        `gains` [n, sites, l, 4, r] scale each rank for each image. Only the adapters that have
        weight for an image are multiplied, so the cost does not grow with the sites.
        """
        weights = weights * (weights >= LEAST_WEIGHT)
        needed = weights.cpu() > 0  # The one wait for the device.

        def gated(stack: _Stack, block: int, projections: slice) -> _Mixture:
            ranks = _needed_ranks(needed[:, stack.owner])
            chosen = torch.stack([ranks, stack.owner[ranks], stack.places[ranks]])
            ranks, owner, places = upload(chosen, weights.device)
            gate = weights.take_along_dim(owner, dim=1)
            if gains is not None:
                gate = gate * gains[:, :, block, projections].flatten(1).take_along_dim(places, 1)
            return _Mixture(stack, ranks, gate)

        return [
            BlockDelta(gated(qkv, block, slice(3)), gated(proj, block, slice(3, 4)))
            for block, (qkv, proj) in enumerate(self._blocks)
        ]


class _Stack(NamedTuple):
    """Factors with a row for each rank. On the CPU: its site, and its place among all ranks."""

    down: Tensor
    up: Tensor
    owner: Tensor
    places: Tensor


@dataclass(frozen=True)
class _Mixture(Product):
    """Some `ranks` of a stack: [n, r], or [1, r] for all images. `gate` is [n, r]."""

    stack: _Stack
    ranks: Tensor
    gate: Tensor

    def factors(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        hidden = rows.unflatten(0, (len(self.ranks), -1)) @ _rows(self.stack.down, self.ranks).mT
        hidden = hidden.unflatten(1, (len(self.gate) // len(self.ranks), -1))
        gated: Tensor = hidden * self.gate.view(*hidden.shape[:2], 1, self.gate.shape[1])
        return gated.flatten(1, 2), _rows(self.stack.up, self.ranks)


def _rows(matrix: Tensor, rows: Tensor) -> Tensor:
    """`matrix[rows]`, in a third of the time."""
    return embedding(rows, matrix)


def _needed_ranks(needed: Tensor) -> Tensor:
    """From [n, all ranks]: those that any image needs, or each image's own if that is far fewer.

    An image that needs fewer than another is padded with ranks whose gate is 0.
    """
    if torch.compiler.is_exporting():  # A graph takes the same steps for every image.
        return torch.arange(needed.shape[1])[None]
    shared, most = needed.any(0).nonzero().T, int(needed.sum(1).max())
    if shared.shape[1] <= 2 * most:
        return shared
    return needed.byte().argsort(dim=1, descending=True, stable=True)[:, :most]


def _factors(adapter: Tensors, settings: AdapterSettings) -> list[tuple[LowRank, LowRank]]:
    """For each block, Q, K and V as one pair of factors (timm fuses them), and the output's."""
    mask = rank_mask(adapter["scores"], settings)
    gain = settings.scale * settings.max_rank / mask.sum(-1, keepdim=True) * mask
    ranks = gain.shape[2]
    qkv_down, proj_down = adapter["B"].flatten(1, 2).split(3 * ranks, dim=1)
    qkv_up, proj_up = (adapter["A"] * gain[:, :, None]).split(3, dim=1)
    diagonal = torch.diag_embed(qkv_up.movedim(1, -1), dim1=1, dim2=3)  # [l, 3, d, 3, r]
    qkv = map(LowRank, qkv_down.unbind(), diagonal.flatten(3).flatten(1, 2).unbind())
    proj = map(LowRank, proj_down.unbind(), proj_up.squeeze(1).unbind())
    return list(zip(qkv, proj, strict=True))


def _stack(by_site: Sequence[LowRank]) -> _Stack:
    down = torch.cat([factors.down for factors in by_site])
    up = torch.cat([factors.up.T for factors in by_site])
    on = up.any(dim=1).nonzero()[:, 0].cpu()
    return _Stack(down[on], up[on], on // len(by_site[0].down), on)
