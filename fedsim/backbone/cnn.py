"""A frozen convolutional network as a backbone. Each place of its last feature map is a patch.

Its top is the last blocks that keep that map's size. They have no attention, so the changes that
a delta brings act at each place alike, as 1x1 convolutions around the block:

    q, k, v = qkv(x)
    y = block(x + k) * (1 + q) + v + mlp(x)
    y = y + proj(y)

Unlike a ViT's, a block's input is not normed. So a change reads it in units of its root mean
square over the image, and all but q are scaled back.
"""

import math
from collections.abc import Container, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, pad

from fedsim.backbone.base import Backbone, Colours, Frozen
from fedsim.backbone.blocks import BlockDelta, UnfitError, reweighted
from fedsim.backbone.device import upload
from fedsim.protocol import BackboneShape
from fedsim.settings.sections import Precision

_ANOTHER = "set backbone.name to a ViT, such as facebook/dinov2-small"
_NO_PROMPTS = (
    "The method steers attention by prompts, and this backbone is a CNN, which has no attention. "
    f"Choose another method, or {_ANOTHER}."
)
_NO_BIAS = (
    "The method adds a bias to attention, and this backbone is a CNN, which has no attention. "
    f"Give --set attention_bias.enabled=false, or {_ANOTHER}."
)


class Layers(NamedTuple):
    """The library's own modules, in the order in which an image passes them."""

    stem: nn.Module
    blocks: list[nn.Module]
    pool: nn.Module
    """From the last feature map to the features [n, d]."""


class CnnBackbone(Backbone):
    def __init__(
        self,
        layers: Layers,
        maps: Sequence[torch.Size],
        top_blocks: int,
        fingerprint: str,
        colours: Colours,
        precision: Precision,
    ) -> None:
        """`maps` are the channels, rows and columns that each block gives."""
        width, rows, columns = maps[-1]
        shape = BackboneShape(
            width=width,
            depth=len(layers.blocks),
            top_blocks=top_blocks,
            grid=(rows, columns),
            tokens=rows * columns,
        )
        super().__init__(shape, fingerprint, colours, precision)
        self.stem, self.blocks, self.pool = layers.stem, nn.ModuleList(layers.blocks), layers.pool
        self._largest = max(each.numel() for each in maps)
        self.eval().requires_grad_(False)

    def bulk(self, *, is_volume: bool) -> int:
        # A ViT's block also holds four times its tokens, inside its MLP.
        return max(super().bulk(is_volume=is_volume), self._largest // 4)

    @torch.no_grad()
    def encode(
        self, cases: Tensor, blocks: int | None = None, styled: Container[int] | None = None
    ) -> Frozen:
        shape = self.shape_for(is_volume=cases.ndim == 5)
        trunk = shape.depth - shape.top_blocks
        passed = list(self.blocks)[: None if blocks is None else max(blocks, trunk)]
        styles, summaries = [], []
        with self._autocast():
            tokens = x = self.stem((self._in_own_channels(cases) - self.mean) / self.std)
        for number, block in enumerate(passed, 1):
            with self._autocast():
                x = block(x).float()
            room = 0, shape.width - x.shape[1]
            style = x.new_full((len(x), 2 * shape.width), torch.nan)
            if styled is None or number in styled:
                mean = x.mean((2, 3), keepdim=True)
                deviation = (x - mean).square_().mean((2, 3)).sqrt()
                style = torch.cat([pad(mean.flatten(1), room), pad(deviation, room)], dim=1)
            styles.append(style)
            summaries.append(pad(layer_norm(x.amax((2, 3)), x.shape[1:2]), room))
            if number == trunk:
                tokens = x
        final = x.new_empty(len(x), 0)
        if blocks is None:
            final = torch.cat([self.pool(x), summaries[-1]], dim=1)
        tokens = _as_tokens(tokens)[:, None].contiguous()
        return Frozen(tokens, torch.stack(styles, 1), final, cases, torch.stack(summaries, 1))

    def top(self, tokens: Tensor, deltas: Sequence[BlockDelta]) -> Tensor:
        x = self._steered(tokens, deltas)
        if tokens.shape[3] > self.shape.width:
            # In place of a dropped patch, the mean of the kept changes neither mean nor maximum.
            kept = tokens[:, 0, :, -1:]
            x = x.lerp((x * kept).sum(1, keepdim=True) / kept.sum(1, keepdim=True), 1 - kept)
        features: Tensor = self.pool(self._as_map(x))
        return features

    def top_prompts(self, tokens: Tensor, deltas: Sequence[BlockDelta]) -> Tensor:
        raise UnfitError(_NO_PROMPTS)

    def top_patches(self, tokens: Tensor, deltas: Sequence[BlockDelta]) -> Tensor:
        return layer_norm(self._steered(tokens, deltas), [self.shape.width])

    def patches(self, tokens: Tensor) -> Tensor:
        return tokens[:, 0, :, : self.shape.width]

    def thinned(self, frozen: Frozen, share: float, generator: torch.Generator) -> Frozen:
        """A convolution needs its neighbours. So all patches pass, and only the kept are pooled."""
        tokens = frozen.tokens
        if (count := math.ceil(share * tokens.shape[2])) == tokens.shape[2]:
            return frozen
        order = torch.rand(tokens.shape[:3], generator=generator).argsort(dim=2)
        kept = upload((order < count).to(tokens.dtype), tokens.device)
        return frozen._replace(tokens=torch.cat([tokens, kept[..., None]], dim=3))

    @torch.no_grad()
    def attention(self, tokens: Tensor, deltas: Sequence[BlockDelta]) -> Tensor:
        """How strongly it responds: each place's share of the last map's sum of squares."""
        energy = self._steered(tokens, deltas).square().sum(2) + 1e-12
        return energy / energy.sum(1, keepdim=True)

    def _steered(self, tokens: Tensor, deltas: Sequence[BlockDelta]) -> Tensor:
        """[n, patches, d]."""
        if tokens.shape[2] != self.shape.tokens:
            raise UnfitError(_NO_PROMPTS)
        x, blocks = self.patches(tokens), list(self.blocks)[-self.shape.top_blocks :]
        for block, delta in zip(blocks[: len(deltas)], deltas, strict=True):
            if delta.prompts is not None or delta.prefix is not None:
                raise UnfitError(_NO_PROMPTS)
            if delta.bias is not None:
                raise UnfitError(_NO_BIAS)
            with self._autocast():
                x = self._run(reweighted(block, delta), x, delta)
        return x

    def _run(self, block: nn.Module, x: Tensor, delta: BlockDelta) -> Tensor:
        unit = _root_mean_square(x)
        if delta.qkv is None:
            y = _as_tokens(block(self._as_map(x)))
        else:
            q, k, v = delta.qkv(x / unit).float().chunk(3, dim=2)
            y = _as_tokens(block(self._as_map(x + unit * k))) * (1 + q) + unit * v
        if delta.mlp is not None:
            y = y + unit * delta.mlp(x / unit)
        if delta.proj is not None:
            unit = _root_mean_square(y)
            y = y + unit * delta.proj(y / unit)
        return y if delta.keep is None else x.lerp(y, delta.keep[:, None, None])

    def _as_map(self, x: Tensor) -> Tensor:
        return torch.unflatten(x, 1, self.shape.grid).permute(0, 3, 1, 2)


def _as_tokens(maps: Tensor) -> Tensor:
    return maps.flatten(2).mT.float().contiguous()


def _root_mean_square(x: Tensor) -> Tensor:
    return (x.square().mean((1, 2), keepdim=True) + 1e-12).sqrt()
