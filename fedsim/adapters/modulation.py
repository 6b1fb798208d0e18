"""DCRM-ViT's modulation (RMB), attention bias (DAB) and synthesiser (PSN), set for each image.

For a token x in a block of the top, and for Q and V apart (K is untouched):

    delta = 2 sigmoid(x w + b) * ReLU(x E) (I + C) D        E [d, r], C [r, r], D [r, d]
    (E, D, w, b) = base + sum_d p_d offset_d                soft sharing
    C = PSN(e, p)                                           the synthesiser
    attention = softmax(Q K' / sqrt(d) + sum_d p_d B_d) V

The published formula multiplies vectors of different widths. Here the rescaling branch gives one
factor for each token. Tensors under `domain.` have a first axis of domains.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import layer_norm, linear

from fedsim.backbone import BlockDelta, Frozen, upload
from fedsim.protocol import BackboneShape
from fedsim.settings.sections import Idle, Section, Settings, idle_if
from fedsim.tensors import Tensors, prefixed, section, uniform


class ModulationSettings(Section):
    enabled: bool = True
    rank: int = Field(16, ge=1, le=256)
    rescale: bool = True
    pull: float = Field(1e-3, ge=0)
    drop_path: float = Field(0.1, ge=0, lt=1)


class SynthesiserSettings(Section):
    enabled: bool = False
    bottleneck: int = Field(120, ge=1, le=4096)

    def idle_keys(self) -> Idle:
        return idle_if(not self.enabled, "synthesiser.enabled is false", "bottleneck")


class BiasSettings(Section):
    enabled: bool = False


class _Synthesiser(SynthesiserSettings):
    enabled: bool = True


class _Bias(BiasSettings):
    enabled: bool = True


class ModulatedSettings(Settings):
    modulation: ModulationSettings = ModulationSettings()
    synthesiser: _Synthesiser = _Synthesiser()
    attention_bias: _Bias = _Bias()

    def idle_keys(self) -> Idle:
        off = not self.modulation.enabled
        parts = ("modulation.rank", "modulation.rescale", "synthesiser.*")
        idle = super().idle_keys() | idle_if(off, "modulation.enabled is false", *parts)
        decayed = [] if hasattr(self, "decoder") else ["train.weight_decay"]
        reason = "modulation.enabled and attention_bias.enabled are false"
        neither = off and not self.attention_bias.enabled
        return idle | idle_if(neither, reason, "modulation.pull", *decayed)


class Modulated(NamedTuple):
    deltas: list[BlockDelta]
    distance: Tensor
    """|theta - theta_base|^2 + |B_d - B_base|^2, as a mean over the images. B_base is 0."""


def new_modulation(
    shape: BackboneShape, settings: ModulatedSettings, domains: int, generator: torch.Generator
) -> Tensors:
    """Parameters that change nothing yet (D and B are 0). A part that is off has none."""
    blocks, d, r = shape.top_blocks, shape.width, settings.modulation.rank
    base: Tensors = {}
    tensors: Tensors = {}
    if settings.modulation.enabled:
        base["encoder"] = uniform((blocks, 2, d, r), d, generator)
        base["decoder"] = torch.zeros(blocks, 2, r, d)
        if settings.modulation.rescale:
            base["rescale"] = torch.zeros(blocks, 2, d + 1, 1)
        if settings.synthesiser.enabled:
            synthesiser = new_synthesiser(2 * d, (blocks, 2, r, r), settings.synthesiser, generator)
            synthesiser["domains"] = torch.zeros(domains, settings.synthesiser.bottleneck)
            tensors |= prefixed("synthesiser", synthesiser)
    offsets = {name: torch.zeros(domains, *tensor.shape) for name, tensor in base.items()}
    if settings.attention_bias.enabled:
        offsets["bias"] = torch.zeros(domains, blocks, shape.tokens, shape.tokens)
    return tensors | prefixed("base", base) | prefixed("domain", offsets)


def modulate(parameters: Tensors, frozen: Frozen, weights: Tensor, blocks: int) -> Modulated:
    """The deltas for images whose weights over the domains are `weights` [n, domains]."""
    domains = section("domain", parameters)
    moved = {name: torch.tensordot(weights, offset, dims=1) for name, offset in domains.items()}
    bias = moved.pop("bias", None)
    if synthesiser := section("synthesiser", parameters):
        moved["core"] = synthesise(synthesiser, frozen.final, weights @ synthesiser["domains"])
    squares = [offset.square().flatten(1).sum(1) for offset in moved.values()]
    if bias is not None:
        squares.append(weights @ domains["bias"].square().flatten(1).sum(1))
    own = moved | {name: base + moved[name] for name, base in section("base", parameters).items()}
    by_block = {name: tensor.unbind(1) for name, tensor in own.items()}
    deltas = [
        BlockDelta(
            qkv=_Modulation(**{name: by_block[name][block] for name in own}) if own else None,
            bias=None if bias is None else bias[:, block],
        )
        for block in range(blocks)
    ]
    return Modulated(deltas, sum(squares, weights.new_zeros(len(weights))).mean())


def drop_paths(
    deltas: list[BlockDelta], frozen: Frozen, rate: float, generator: torch.Generator
) -> list[BlockDelta]:
    """Skip each block for each image with probability `rate`, and scale up what is kept."""
    if not rate:
        return deltas
    kept = torch.rand(len(deltas), len(frozen.tokens), generator=generator) >= rate
    factors = upload(kept / (1 - rate), frozen.tokens.device)
    return [delta._replace(keep=keep) for delta, keep in zip(deltas, factors, strict=True)]


def new_synthesiser(
    features: int, output: Sequence[int], settings: SynthesiserSettings, generator: torch.Generator
) -> Tensors:
    """One that answers 0, in the shape `output`, for every image."""
    return {
        "down": uniform((settings.bottleneck, features), features, generator),
        "shift": torch.zeros(settings.bottleneck),
        "up": torch.zeros(*output, settings.bottleneck),
    }


def synthesise(synthesiser: Tensors, embedding: Tensor, shift: Tensor | float = 0.0) -> Tensor:
    """[n, *output] from frozen embeddings e [n, features], by a small hypernetwork:

        output = up(ReLU(down(norm(e)) + shift))

    `shift` carries the domain's weights p into it, where there are several domains.
    """
    normed = layer_norm(embedding, embedding.shape[1:])
    hidden = (linear(normed, synthesiser["down"], synthesiser["shift"]) + shift).relu()
    up = synthesiser["up"]
    # Adam moves every weight alike, so without the root a wider bottleneck would jump further.
    return (hidden @ up.flatten(0, -2).T).view(-1, *up.shape[:-1]) / math.sqrt(up.shape[-1])


@dataclass(frozen=True)
class _Modulation:
    """One block's parameters, each [n, 2, ...]: for each image, for Q and for V."""

    encoder: Tensor
    decoder: Tensor
    rescale: Tensor | None = None
    core: Tensor | None = None

    def __call__(self, x: Tensor) -> Tensor:
        tokens = x.reshape(len(self.encoder), -1, x.shape[-1])  # A case may be several sequences.
        query, value = (self._delta(tokens, side).view_as(x) for side in range(2))
        return torch.cat([query, torch.zeros_like(x), value], dim=-1)

    def _delta(self, tokens: Tensor, side: int) -> Tensor:
        hidden = (tokens @ self.encoder[:, side]).relu()
        if self.core is not None:
            hidden = hidden + hidden @ self.core[:, side]
        if self.rescale is not None:
            weight, shift = self.rescale[:, side, :-1], self.rescale[:, side, -1:]
            hidden = hidden * 2 * (tokens @ weight + shift).sigmoid()
        return hidden @ self.decoder[:, side]
