"""A frozen timm ViT, cut into a trunk that never changes and a top that adapters steer.

Shapes: n cases, s sequences, t tokens, d width. A case is one sequence of tokens, except for a
volume whose slabs pass one by one. Features are means over a case's sequences.
"""

import math
from collections.abc import Container, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, interpolate, layer_norm

from fedsim.backbone.blocks import (
    BlockDelta,
    attention_weights,
    class_token,
    has_shortcut,
    prompted,
    reweighted,
    run_block,
)
from fedsim.backbone.device import upload
from fedsim.protocol import BackboneShape
from fedsim.settings.sections import Precision, VolumeSettings

if TYPE_CHECKING:
    from timm.models.vision_transformer import VisionTransformer

_LUMA = (0.299, 0.587, 0.114)  # ITU-R 601, by which Pillow makes a picture grey.


class Frozen(NamedTuple):
    """What the unadapted backbone makes of cases. It never changes, so sites cache it."""

    tokens: Tensor
    """[n, s, t, d]: the trunk's output."""
    style: Tensor
    """[n, depth, 2d]: mean and deviation of the patch tokens after each block."""
    final: Tensor
    """[n, 2d]: the pooled feature, mostly the class token, and the mean patch token; normed."""
    pixels: Tensor
    """The input itself. Where only a decoder would read it, a site gives [n, 0]."""
    summaries: Tensor
    """[n, depth, d]: the normed class token after each block, or without one the patches' maximum.
    Unless the settings say `reads_summaries`, a site gives [n, 0]."""

    def select(self, indices: Tensor | list[int] | slice) -> "Frozen":
        return Frozen(*(field[indices] for field in self))


class Pretrained(NamedTuple):
    """A ViT, and what else its checkpoint says."""

    vit: "VisionTransformer"
    mean: Sequence[float]
    """For each channel that it reads, three or one, of values from 0 to 1."""
    std: Sequence[float]
    positions: Tensor
    """[patches, d], at the size that the checkpoint was trained for."""
    fingerprint: str
    own_head: bool
    """Whether timm's head pools the tokens. If not, it is the class token or else the mean."""
    patch_norm: nn.Module | None
    """For a volume's patches, before their positions are added."""


class Backbone(nn.Module):
    """Wraps the ViT and never changes it, so any number of passes may share one backbone."""

    mean: Tensor
    std: Tensor

    def __init__(
        self, pretrained: Pretrained, top_blocks: int, volume: VolumeSettings, precision: Precision
    ) -> None:
        super().__init__()
        self.vit = vit = pretrained.vit.eval().requires_grad_(False)
        self.fingerprint = pretrained.fingerprint
        self.shape = BackboneShape(
            width=vit.embed_dim,
            depth=len(vit.blocks),
            top_blocks=top_blocks,
            grid=vit.patch_embed.grid_size,
            tokens=vit.num_prefix_tokens + vit.patch_embed.num_patches,
        )
        self.register_buffer("mean", torch.tensor(pretrained.mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(pretrained.std).view(-1, 1, 1))
        self._pretrained, self._volume_settings = pretrained, volume
        self._volume_embedding: nn.Module | None = None
        self._precision = precision

    @property
    def device(self) -> torch.device:
        return self.mean.device

    @property
    def in_bfloat16(self) -> bool:
        """Whether the blocks multiply in bfloat16. Tokens and features stay float32 either way."""
        if self._precision == "auto":  # On CUDA cards that have it in hardware.
            device = self.device
            return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8
        return self._precision == "bfloat16"

    def shape_for(self, *, is_volume: bool) -> BackboneShape:
        """`shape` is that for images. Volumes have another grid of patches."""
        if not is_volume:
            return self.shape
        volume = self._volume_settings
        columns, rows, slabs = (n // p for n, p in zip(volume.size, volume.patch, strict=True))
        patches = rows * columns * (1 if volume.embedding == "slices" else slabs)
        tokens = self.vit.num_prefix_tokens + patches
        return self.shape.model_copy(update={"grid": (slabs, rows, columns), "tokens": tokens})

    @torch.no_grad()
    def encode(
        self, cases: Tensor, blocks: int | None = None, styled: Container[int] | None = None
    ) -> Frozen:
        """One unadapted pass, over values from 0 to 1.

        `cases` are RGB images [n, 3, rows, columns] or volumes [n, 1, slices, rows, columns].
        Given `blocks`, it stops after so many, or after the trunk, and `final` is [n, 0].
        Given `styled`, the style after any other block, counted from 1, is NaN.
        """
        vit, trunk = self.vit, self.shape.depth - self.shape.top_blocks
        embedded = self._embed_volumes(cases) if cases.ndim == 5 else self._embed(cases)[:, None]
        by_case = embedded.shape[:2]
        tokens = x = vit.norm_pre(embedded.flatten(0, 1))
        passed = list(vit.blocks)[: None if blocks is None else max(blocks, trunk)]
        means, variances = x.new_full((2, len(passed), len(cases), self.shape.width), torch.nan)
        summaries = x.new_empty(len(passed), len(x), self.shape.width)
        for index, block in enumerate(passed):
            with self._autocast():
                x = run_block(block, x, BlockDelta())
            if styled is None or index + 1 in styled:
                patches = self.patches(x.unflatten(0, by_case))
                centred = patches - torch.mean(patches, 1, out=means[index])[:, None]
                torch.mean(centred.mul_(centred), 1, out=variances[index])
            summaries[index] = x[:, 0] if vit.num_prefix_tokens else x.amax(1)
            if index + 1 == trunk:
                tokens = x
        style = torch.cat([means.transpose(0, 1), variances.sqrt().transpose(0, 1)], dim=2)
        summaries = layer_norm(summaries, summaries.shape[2:]).unflatten(1, by_case).mean(2)
        final = x.new_empty(len(cases), 0)
        if blocks is None:
            x = vit.norm(x)
            final = torch.cat([self._pool(x), self._mean_patch(x)], dim=1)
            final = final.unflatten(0, by_case).mean(1)
        tokens = tokens.unflatten(0, by_case)
        return Frozen(tokens, style, final, cases, summaries.transpose(0, 1).contiguous())

    def top(self, tokens: Tensor, deltas: Sequence[BlockDelta]) -> Tensor:
        """Features [n, d] from the trunk's tokens, with one delta for each block of the top.

        Patches may be missing, and other tokens may follow them. Given fewer deltas, it stops
        after so many blocks, and pools what they leave.
        """
        last = self._last(deltas)
        run = class_token if self._pools_first_token and has_shortcut(last) else run_block
        with self._autocast():
            x = run(last, self._up_to_last(tokens, deltas), deltas[-1])
            features = self._pool(self.vit.norm(x[:, : tokens.shape[2]]))
        return features.view(*tokens.shape[:2], -1).mean(1)

    def top_prompts(self, tokens: Tensor, deltas: Sequence[BlockDelta]) -> Tensor:
        """As `top`, but the mean of what becomes of the deltas' prompts."""
        with self._autocast():
            x = run_block(self._last(deltas), self._up_to_last(tokens, deltas), deltas[-1])
            prompts: Tensor = self.vit.norm(x[:, tokens.shape[2] :])
        return prompts.unflatten(0, tokens.shape[:2]).mean((1, 2))

    def thinned(self, frozen: Frozen, share: float, generator: torch.Generator) -> Frozen:
        """With only a `share` of each sequence's patches, drawn at random: patch dropout."""
        tokens, prefix = frozen.tokens, self.vit.num_prefix_tokens
        kept = prefix + math.ceil(share * (tokens.shape[2] - prefix))
        if kept == tokens.shape[2]:
            return frozen
        draws = torch.rand(tokens.shape[:3], generator=generator)
        draws[:, :, :prefix] = torch.arange(-prefix, 0)
        chosen = upload(draws.argsort(dim=2)[:, :, :kept, None], tokens.device)
        return frozen._replace(tokens=tokens.gather(2, chosen.expand(-1, -1, -1, tokens.shape[3])))

    def top_patches(self, tokens: Tensor, deltas: Sequence[BlockDelta]) -> Tensor:
        """As `top`, but every patch's token: [n, patches, d]."""
        with self._autocast():
            x = run_block(self._last(deltas), self._up_to_last(tokens, deltas), deltas[-1])
            return self.patches(self.vit.norm(x[:, : tokens.shape[2]]).view_as(tokens))

    def patches(self, tokens: Tensor) -> Tensor:
        """[n, patches, d] out of [n, s, t, d], in the order of the grid."""
        return tokens[:, :, self.vit.num_prefix_tokens :].flatten(1, 2)

    @torch.no_grad()
    def attention(self, tokens: Tensor, deltas: Sequence[BlockDelta]) -> Tensor:
        """[n, patches]: where the pooled token looks in the last block, as a mean over the heads.

        Each case's weights add up to 1.
        """
        with self._autocast():
            x = self._up_to_last(tokens, deltas)
            weights = attention_weights(self._last(deltas), x, deltas[-1]).mean(1)
        weights = weights[:, : tokens.shape[2], : tokens.shape[2]]
        pooled = self.vit.global_pool == "token"
        rows = weights[:, :1] if pooled else weights[:, self.vit.num_prefix_tokens :]
        looks = self.patches(rows.mean(1).view(*tokens.shape[:3], 1))[..., 0]
        return looks / looks.sum(1, keepdim=True)

    @property
    def _pools_first_token(self) -> bool:
        distilled = self._pretrained.own_head and hasattr(self.vit, "dist_token")
        return self.vit.global_pool == "token" and not distilled

    def _last(self, deltas: Sequence[BlockDelta]) -> nn.Module:
        return reweighted(self.vit.blocks[len(deltas) - 1 - self.shape.top_blocks], deltas[-1])

    def _up_to_last(self, tokens: Tensor, deltas: Sequence[BlockDelta]) -> Tensor:
        """What the last block reads: [n * s, t, d]."""
        x, blocks = tokens.flatten(0, 1), list(self.vit.blocks)[-self.shape.top_blocks :]
        for block, delta in zip(blocks[:-1][: len(deltas) - 1], deltas[:-1], strict=True):
            x = run_block(reweighted(block, delta), prompted(x, delta), delta)
        return prompted(x, deltas[-1])

    def _autocast(self) -> AbstractContextManager[Any]:
        return (
            torch.autocast(self.device.type, torch.bfloat16) if self.in_bfloat16 else nullcontext()
        )

    def _embed(self, images: Tensor) -> Tensor:
        if images.shape[2:] != (size := self.vit.patch_embed.img_size):
            images = interpolate(images, size, mode="bicubic", antialias=True).clamp(0, 1)
        if len(self.mean) == 1:
            images = (images * images.new_tensor(_LUMA).view(3, 1, 1)).sum(1, keepdim=True)
        embed = self.vit.patch_embed
        if embed.dynamic_img_pad:  # It pads with the mean colour.
            return self.vit._pos_embed(embed((images - self.mean) / self.std))
        grid = conv2d(images, *self._patch_layer(), stride=embed.proj.stride).movedim(1, -1)
        return self.vit._pos_embed(embed.norm(grid.flatten(1, 2) if embed.flatten else grid))

    def _patch_layer(self) -> tuple[Tensor, Tensor]:
        """Its weight and bias, with the normalisation of the channels folded in."""
        layer = self.vit.patch_embed.proj
        weight = layer.weight / self.std
        shift = -(weight * self.mean).sum((1, 2, 3))
        return weight, shift if layer.bias is None else layer.bias + shift

    def _embed_volumes(self, volumes: Tensor) -> Tensor:
        if self._volume_embedding is None:
            self._volume_embedding = self._inflate().to(self.device)
        patches = self._volume_embedding(volumes)
        blank = volumes.new_zeros(1, 3, *self.vit.patch_embed.img_size)
        prefix = self._embed(blank)[:, : self.vit.num_prefix_tokens]
        return torch.cat([prefix.expand(*patches.shape[:2], -1, -1), patches], dim=2)

    def _inflate(self) -> nn.Module:
        from fedsim.backbone.volume import VolumeEmbedding

        weight, bias = self._patch_layer()
        grey = weight.sum(1, keepdim=True)
        positions, norm = self._pretrained.positions, self._pretrained.patch_norm
        return VolumeEmbedding(self._volume_settings, grey.cpu(), bias.cpu(), positions, norm)

    def _pool(self, x: Tensor) -> Tensor:
        if self._pretrained.own_head:
            return self.vit.forward_head(x, pre_logits=True).float()
        return x[:, 0] if self.vit.global_pool == "token" else self._mean_patch(x)

    def _mean_patch(self, x: Tensor) -> Tensor:
        pooled: Tensor = self.vit.fc_norm(x[:, self.vit.num_prefix_tokens :].mean(1))
        return pooled
