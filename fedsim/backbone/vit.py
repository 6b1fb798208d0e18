"""A frozen timm ViT as a backbone: a `VisionTransformer`, an `Eva` or a `Beit`."""

import math
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import torch
from timm.layers import PatchEmbed
from torch import Tensor, nn
from torch.nn.functional import conv2d, interpolate, layer_norm

from fedsim.backbone.base import Backbone, Colours, Frozen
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


class Pretrained(NamedTuple):
    """A ViT, and what else its checkpoint says."""

    vit: Any
    colours: Colours
    positions: Tensor
    """[patches, d], at the size that the checkpoint was trained for."""
    fingerprint: str
    own_head: bool
    """Whether timm's head pools the tokens. If not, it is the class token or else the mean."""
    patch_norm: nn.Module | None
    """For a volume's patches, before their positions are added."""
    is_relative: bool
    """Whether its attention needs the tokens' places: for rotary angles, or for offsets."""


class VitBackbone(Backbone):
    def __init__(
        self, pretrained: Pretrained, top_blocks: int, volume: VolumeSettings, precision: Precision
    ) -> None:
        vit = pretrained.vit.eval().requires_grad_(False)
        shape = BackboneShape(
            width=vit.embed_dim,
            depth=len(vit.blocks),
            top_blocks=top_blocks,
            grid=vit.patch_embed.grid_size,
            tokens=vit.num_prefix_tokens + vit.patch_embed.num_patches,
        )
        super().__init__(shape, pretrained.fingerprint, pretrained.colours, precision)
        self.vit: Any = vit
        self._pretrained, self._volume_settings = pretrained, volume
        self._volume_embedding: nn.Module | None = None

    def shape_for(self, *, is_volume: bool) -> BackboneShape:
        if not is_volume or self._pretrained.is_relative or self._is_hybrid:
            return super().shape_for(is_volume=is_volume)
        volume = self._volume_settings
        columns, rows, slabs = (n // p for n, p in zip(volume.size, volume.patch, strict=True))
        patches = rows * columns * (1 if volume.embedding == "slices" else slabs)
        tokens = self.vit.num_prefix_tokens + patches
        return self.shape.model_copy(update={"grid": (slabs, rows, columns), "tokens": tokens})

    @torch.no_grad()
    def encode(
        self, cases: Tensor, blocks: int | None = None, styled: Container[int] | None = None
    ) -> Frozen:
        self.shape_for(is_volume=cases.ndim == 5)
        vit, trunk = self.vit, self.shape.depth - self.shape.top_blocks
        embedded = self._embed_volumes(cases) if cases.ndim == 5 else self._embed(cases)[:, None]
        by_case = embedded.shape[:2]
        x, places = self._apart(embedded)
        tokens = x = vit.norm_pre(x) if hasattr(vit, "norm_pre") else x
        passed = list(vit.blocks)[: None if blocks is None else max(blocks, trunk)]
        means, variances = x.new_full((2, len(passed), len(cases), self.shape.width), torch.nan)
        summaries = x.new_empty(len(passed), len(x), self.shape.width)
        for index, block in enumerate(passed):
            with self._autocast():
                x = run_block(block, x, BlockDelta(), places)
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
        last = self._last(deltas)
        run = class_token if self._pools_first_token and has_shortcut(last) else run_block
        with self._autocast():
            x = run(last, *self._up_to_last(tokens, deltas))
            features = self._pool(self.vit.norm(x[:, : tokens.shape[2]]))
        return features.view(*tokens.shape[:2], -1).mean(1)

    def top_prompts(self, tokens: Tensor, deltas: Sequence[BlockDelta]) -> Tensor:
        with self._autocast():
            x = run_block(self._last(deltas), *self._up_to_last(tokens, deltas))
            prompts = self.vit.fc_norm(self.vit.norm(x[:, tokens.shape[2] :]).mean(1))
        return torch.unflatten(prompts, 0, tokens.shape[:2]).mean(1)

    def thinned(self, frozen: Frozen, share: float, generator: torch.Generator) -> Frozen:
        tokens, prefix = frozen.tokens, self.vit.num_prefix_tokens
        kept = prefix + math.ceil(share * (tokens.shape[2] - prefix))
        if kept == tokens.shape[2]:
            return frozen
        draws = torch.rand(tokens.shape[:3], generator=generator)
        draws[:, :, :prefix] = torch.arange(-prefix, 0)
        chosen = upload(draws.argsort(dim=2)[:, :, :kept, None], tokens.device)
        tokens = tokens.gather(2, chosen.expand(-1, -1, -1, tokens.shape[3]))
        if self._pretrained.is_relative and tokens.shape[3] == self.shape.width:
            tokens = torch.cat([tokens, chosen.to(tokens.dtype)], dim=3)
        return frozen._replace(tokens=tokens)

    def top_patches(self, tokens: Tensor, deltas: Sequence[BlockDelta]) -> Tensor:
        with self._autocast():
            x = run_block(self._last(deltas), *self._up_to_last(tokens, deltas))
            normed = self.vit.norm(x[:, : tokens.shape[2]])
        return self.patches(normed.unflatten(0, tokens.shape[:2]))

    def patches(self, tokens: Tensor) -> Tensor:
        return tokens[:, :, self.vit.num_prefix_tokens :, : self.shape.width].flatten(1, 2)

    @torch.no_grad()
    def attention(self, tokens: Tensor, deltas: Sequence[BlockDelta]) -> Tensor:
        """Where the pooled token looks, as a mean over the heads."""
        with self._autocast():
            weights = attention_weights(self._last(deltas), *self._up_to_last(tokens, deltas))
        weights = weights.mean(1)[:, : tokens.shape[2], : tokens.shape[2]]
        pooled = self.vit.global_pool == "token"
        rows = weights[:, :1] if pooled else weights[:, self.vit.num_prefix_tokens :]
        looks = self.patches(rows.mean(1).view(*tokens.shape[:3], 1))[..., 0]
        return looks / looks.sum(1, keepdim=True)

    @property
    def _is_hybrid(self) -> bool:
        """Whether a CNN makes its patches."""
        return not isinstance(self.vit.patch_embed, PatchEmbed)

    @property
    def _pools_first_token(self) -> bool:
        distilled = self._pretrained.own_head and hasattr(self.vit, "dist_token")
        return self.vit.global_pool == "token" and not distilled

    def _last(self, deltas: Sequence[BlockDelta]) -> nn.Module:
        return reweighted(self.vit.blocks[len(deltas) - 1 - self.shape.top_blocks], deltas[-1])

    def _up_to_last(
        self, tokens: Tensor, deltas: Sequence[BlockDelta]
    ) -> tuple[Tensor, BlockDelta, Tensor | None]:
        """What the last block reads, [n * s, t, d], with its delta and the tokens' places."""
        (x, places), blocks = self._apart(tokens), list(self.vit.blocks)[-self.shape.top_blocks :]
        for block, delta in zip(blocks[:-1][: len(deltas) - 1], deltas[:-1], strict=True):
            x = run_block(reweighted(block, delta), prompted(x, delta), delta, places)
        return prompted(x, deltas[-1]), deltas[-1], places

    def _apart(self, tokens: Tensor) -> tuple[Tensor, Tensor | None]:
        """The sequences, and their tokens' places if attention needs them."""
        x, shape = tokens.flatten(0, 1), self.shape
        if not self._pretrained.is_relative:
            return x, None
        if x.shape[2] > shape.width:
            return x[..., :-1].contiguous(), x[..., -1].long()
        if x.shape[1] < shape.tokens:
            raise ValueError("this backbone must know each patch's place: drop them by `thinned`")
        return x, torch.arange(shape.tokens, device=x.device)[None]

    def _embed(self, images: Tensor) -> Tensor:
        vit, embed = self.vit, self.vit.patch_embed
        if images.shape[2:] != (size := embed.img_size):
            images = interpolate(images, size, mode="bicubic", antialias=True).clamp(0, 1)
        images = self._in_own_channels(images)
        if self._is_hybrid or embed.dynamic_img_pad:  # They pad with the mean colour.
            x = embed((images - self.mean) / self.std)
        else:
            grid = conv2d(images, *self._patch_layer(), stride=embed.proj.stride).movedim(1, -1)
            x = embed.norm(grid.flatten(1, 2) if embed.flatten else grid)
        if not hasattr(vit, "_pos_embed"):  # Beit does this in its forward pass.
            tokens = torch.cat([vit.cls_token.expand(len(x), -1, -1), x], dim=1)
            return tokens if vit.pos_embed is None else tokens.add(vit.pos_embed)
        placed: Tensor | tuple[Tensor, Tensor] = vit._pos_embed(x)  # Eva adds its angles.
        return placed[0] if isinstance(placed, tuple) else placed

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
            pooled: Tensor = self.vit.forward_head(x, pre_logits=True)
            return pooled.float()
        return x[:, 0] if self.vit.global_pool == "token" else self._mean_patch(x)

    def _mean_patch(self, x: Tensor) -> Tensor:
        pooled: Tensor = self.vit.fc_norm(x[:, self.vit.num_prefix_tokens :].mean(1))
        return pooled
