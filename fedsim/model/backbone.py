"""A frozen timm ViT, cut into a trunk that never changes and a top that adapters steer.

Shapes: n cases, s sequences, t tokens, d width. A case is one sequence of tokens, except for a
volume whose slabs pass one by one. Features are means over a case's sequences.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from fedsim.config import VolumeSettings
from fedsim.protocol import BackboneShape

if TYPE_CHECKING:
    from timm.models.vision_transformer import VisionTransformer


class Frozen(NamedTuple):
    """What the unadapted backbone makes of cases. It never changes, so sites cache it."""

    tokens: Tensor
    """[n, s, t, d]: the trunk's output."""
    style: Tensor
    """[n, depth, 2d]: mean and deviation of the patch tokens after each block."""
    final: Tensor
    """[n, 2d]: the class token and the mean patch token, after the last norm."""


class BlockDelta(NamedTuple):
    """What to add to a block's two attention projections, given their input [n * s, t, d]."""

    qkv: Callable[[Tensor], Tensor]
    proj: Callable[[Tensor], Tensor]


class Pretrained(NamedTuple):
    """A ViT, and what else its checkpoint says."""

    vit: "VisionTransformer"
    mean: Sequence[float]
    std: Sequence[float]
    positions: Tensor
    """[patches, d], at the size that the checkpoint was trained for."""
    fingerprint: str


class Backbone(nn.Module):
    """Wraps the ViT without changing it: deltas reach it through hooks that last one pass."""

    mean: Tensor
    std: Tensor

    def __init__(self, pretrained: Pretrained, top_blocks: int, volume: VolumeSettings) -> None:
        super().__init__()
        self.vit = vit = pretrained.vit.eval().requires_grad_(False)
        self.fingerprint = pretrained.fingerprint
        self.shape = BackboneShape(
            width=vit.embed_dim, depth=len(vit.blocks), top_blocks=top_blocks
        )
        self.register_buffer("mean", torch.tensor(pretrained.mean).view(3, 1, 1))
        self.register_buffer("std", torch.tensor(pretrained.std).view(3, 1, 1))
        self._positions, self._volume_settings = pretrained.positions, volume
        self._volume_embedding: nn.Module | None = None

    @property
    def device(self) -> torch.device:
        return self.mean.device

    @torch.no_grad()
    def encode(self, cases: Tensor) -> Frozen:
        """One unadapted pass, over values from 0 to 1.

        `cases` are RGB images [n, 3, rows, columns] or volumes [n, 1, slices, rows, columns].
        """
        vit = self.vit
        embedded = self._embed_volumes(cases) if cases.ndim == 5 else self._embed(cases)[:, None]
        by_case = embedded.shape[:2]
        tokens = x = vit.norm_pre(embedded.flatten(0, 1))
        style = []
        for number, block in enumerate(vit.blocks, start=1):
            x = block(x)
            patches = x[:, vit.num_prefix_tokens :].unflatten(0, by_case).flatten(1, 2)
            mean = patches.mean(1, keepdim=True)
            deviation = (patches - mean).square().mean(1).sqrt()
            style.append(torch.cat([mean[:, 0], deviation], dim=1))
            if number == self.shape.depth - self.shape.top_blocks:
                tokens = x
        x = vit.norm(x)
        final = torch.cat([self._pool(x), self._mean_patch(x)], dim=1).unflatten(0, by_case).mean(1)
        return Frozen(tokens.unflatten(0, by_case), torch.stack(style, dim=1), final)

    def top(self, tokens: Tensor, deltas: Sequence[BlockDelta]) -> Tensor:
        """Features [n, d] from the trunk's tokens, with one delta for each block of the top."""
        blocks: Any = self.vit.blocks[-self.shape.top_blocks :]
        with ExitStack() as hooks:
            for block, delta in zip(blocks, deltas, strict=True):
                hooks.enter_context(block.attn.qkv.register_forward_hook(_adding(delta.qkv)))
                hooks.enter_context(block.attn.proj.register_forward_hook(_adding(delta.proj)))
            if self.vit.global_pool == "token":
                # After the last attention only the class token matters, so only it goes on.
                for layer in (blocks[-1].attn.proj, blocks[-1].mlp):
                    hooks.enter_context(layer.register_forward_pre_hook(_class_token_only))
            features = self._pool(self.vit.norm(blocks(tokens.flatten(0, 1))))
        return features.view(*tokens.shape[:2], -1).mean(1)

    def _embed(self, images: Tensor) -> Tensor:
        return self.vit._pos_embed(self.vit.patch_embed((images - self.mean) / self.std))

    def _embed_volumes(self, volumes: Tensor) -> Tensor:
        if self._volume_embedding is None:
            self._volume_embedding = self._inflate().to(self.device)
        patches = self._volume_embedding(volumes)
        blank = volumes.new_zeros(1, 3, *self.vit.patch_embed.img_size)
        prefix = self._embed(blank)[:, : self.vit.num_prefix_tokens]
        return torch.cat([prefix.expand(*patches.shape[:2], -1, -1), patches], dim=2)

    def _inflate(self) -> nn.Module:
        from fedsim.model.volume import VolumeEmbedding

        # The 2D layer for a grey image, with the normalisation of its three channels folded in.
        layer = self.vit.patch_embed.proj
        weight = layer.weight / self.std
        bias = (0 if layer.bias is None else layer.bias) - (weight * self.mean).sum((1, 2, 3))
        grey = weight.sum(1, keepdim=True)
        return VolumeEmbedding(self._volume_settings, grey.cpu(), bias.cpu(), self._positions)

    def _pool(self, x: Tensor) -> Tensor:
        return x[:, 0] if self.vit.global_pool == "token" else self._mean_patch(x)

    def _mean_patch(self, x: Tensor) -> Tensor:
        pooled: Tensor = self.vit.fc_norm(x[:, self.vit.num_prefix_tokens :].mean(1))
        return pooled


def _adding(delta: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda _module, inputs, output: output + delta(inputs[0])


def _class_token_only(_module: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0][:, :1]
