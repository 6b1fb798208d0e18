"""A frozen timm ViT, cut into a trunk that never changes and a top that adapters steer.

Shapes: n images, t tokens, d width.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from fedsim.protocol import BackboneShape

if TYPE_CHECKING:
    from timm.models.vision_transformer import VisionTransformer


class Frozen(NamedTuple):
    """What the unadapted backbone makes of images. It never changes, so sites cache it."""

    tokens: Tensor
    """[n, t, d]: the trunk's output."""
    style: Tensor
    """[n, depth, 2d]: mean and deviation of the patch tokens after each block."""
    final: Tensor
    """[n, 2d]: the class token and the mean patch token, after the last norm."""


class BlockDelta(NamedTuple):
    """What to add to a block's two attention projections, as functions of their input."""

    qkv: Callable[[Tensor], Tensor]
    proj: Callable[[Tensor], Tensor]


class Backbone(nn.Module):
    """Wraps the ViT without changing it: deltas reach it through hooks that last one pass."""

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        vit: "VisionTransformer",
        top_blocks: int,
        mean: Sequence[float],
        std: Sequence[float],
        fingerprint: str,
    ) -> None:
        super().__init__()
        self.vit = vit.eval().requires_grad_(False)
        self.fingerprint = fingerprint
        self.shape = BackboneShape(
            width=vit.embed_dim, depth=len(vit.blocks), top_blocks=top_blocks
        )
        self.register_buffer("mean", torch.tensor(mean).view(3, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(3, 1, 1))

    @property
    def device(self) -> torch.device:
        return self.mean.device

    @torch.no_grad()
    def encode(self, images: Tensor) -> Frozen:
        """One unadapted pass over RGB images [n, 3, size, size] with values from 0 to 1."""
        vit = self.vit
        x = vit.norm_pre(vit._pos_embed(vit.patch_embed((images - self.mean) / self.std)))
        tokens, style = x, []
        for number, block in enumerate(vit.blocks, start=1):
            x = block(x)
            patches = x[:, vit.num_prefix_tokens :]
            mean = patches.mean(1, keepdim=True)
            deviation = (patches - mean).square().mean(1).sqrt()
            style.append(torch.cat([mean[:, 0], deviation], dim=1))
            if number == self.shape.depth - self.shape.top_blocks:
                tokens = x
        x = vit.norm(x)
        final = torch.cat([self._pool(x), self._mean_patch(x)], dim=1)
        return Frozen(tokens, torch.stack(style, dim=1), final)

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
            return self._pool(self.vit.norm(blocks(tokens)))

    def _pool(self, x: Tensor) -> Tensor:
        return x[:, 0] if self.vit.global_pool == "token" else self._mean_patch(x)

    def _mean_patch(self, x: Tensor) -> Tensor:
        pooled: Tensor = self.vit.fc_norm(x[:, self.vit.num_prefix_tokens :].mean(1))
        return pooled


def _adding(delta: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda _module, inputs, output: output + delta(inputs[0])


def _class_token_only(_module: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0][:, :1]
