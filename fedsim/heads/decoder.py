"""A decoder from patch tokens to a mask, for images and volumes; and the mixing of several.

Each patch's tokens, from the trunk and from the top, unfold into a small map of their own. That
enters a small U-Net on the input. In the shallow decoder it meets just one strided convolution of
the input, and two more convolutions give the logits.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional
from torch.nn.functional import adaptive_avg_pool1d, gelu, group_norm, interpolate, layer_norm

from fedsim.backbone import upload
from fedsim.heads.unet import cells_of, new_unet, unet_features
from fedsim.protocol import BackboneShape
from fedsim.settings.sections import Idle, Section, idle_if
from fedsim.tensors import Tensors, uniform

_UNFOLD, _GROUPS = 4, 4
# A side longer than this is shrunk, at most to the maps' resolution, before it is convolved.
_SIDE = 112
# Adam moves a weight by about its rate in a step. Without a gain on the last layer, a small site
# would end its stage before the logits had grown.
_GAIN = 8
# A decoder with less weight than this cannot change a pixel's answer, and is not run.
_LEAST_WEIGHT = 1e-4
# A router's softmax can give exactly 0 to all who know a structure. They then count alike.
_TINY = 1e-30
# From so many patches along an image's side, the time for finer cells is better spent on steps.
_FINE_GRID = 14


class DecoderSettings(Section):
    channels: int | None = Field(None, ge=8, le=256, multiple_of=8)
    """By default 32 for images and 16 for volumes."""
    unet: bool = False
    cells: int | None = Field(None, ge=4, le=16, multiple_of=4)
    """Along a patch's side, at the U-Net's finest level. By default 8, or 4 for a fine grid."""

    def idle_keys(self) -> Idle:
        return idle_if(not self.unet, "decoder.unet is false", "cells")


def new_decoder(
    shape: BackboneShape, settings: DecoderSettings, structures: int, generator: torch.Generator
) -> Tensors:
    """Its last layer is `rows` [1 + structures, channels + 1], which first favours background."""
    axes, inputs = len(shape.grid), 2 * shape.width
    c = settings.channels or (32 if axes == 2 else 16)
    rows = torch.zeros(1 + structures, 1 + (c // 2 if settings.unet else c))
    rows[1:, -1] = -math.log(20) / _GAIN
    if settings.unet:
        cells = settings.cells or (4 if axes == 2 and min(shape.grid) >= _FINE_GRID else 8)
        unet = new_unet(inputs, c, cells, axes, generator)
        if structures > 1:  # From equal rows, one of two like structures takes both for good.
            rows[:, :-1] = uniform((len(rows), c // 2), c // 2, generator) / _GAIN
        return unet | {"rows": rows}

    def kernel(out: int, into: int) -> Tensor:
        return uniform((out, into, *[3] * axes), into * 3**axes, generator)

    return {
        "unfold": uniform((inputs, c, *[_UNFOLD] * axes), inputs, generator),
        "stem": kernel(c // 2, 3 if axes == 2 else 1),
        "first": kernel(c, c + c // 2),
        "second": kernel(c, c),
        "norm": torch.zeros(3, 2, c),
        "rows": rows,
    }


def decode(
    decoder: Tensors,
    trunk: Tensor,
    top: Tensor,
    pixels: Tensor,
    grid: Sequence[int],
    dropout: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """Logits [n, rows, *size] from tokens [n, patches, d] and `pixels` [n, c, *size]."""
    tokens = torch.cat([layer_norm(part, part.shape[-1:]) for part in (trunk, top)], dim=2)
    tokens = (dropout(tokens) if dropout else tokens).mT.unflatten(2, grid)
    if "detail" in decoder:
        x = unet_features(decoder, tokens, shrunk(pixels, [cells_of(decoder) * n for n in grid]))
    else:
        x = _shallow_features(decoder, tokens, pixels)
    rows, convolve = decoder["rows"], functional.conv2d if len(grid) == 2 else functional.conv3d
    weight = rows[:, :-1].reshape(len(rows), -1, *[1] * len(grid))
    return _resized(_GAIN * convolve(x, weight, rows[:, -1]), pixels.shape[2:])


def dropped(tokens: Tensor, share: float, generator: torch.Generator) -> Tensor:
    """[n, patches, d], where each case has lost a `share` of its channels, and half that of its
    patches."""
    n, patches, width = tokens.shape
    channels = torch.rand(n, 1, width, generator=generator) >= share
    places = torch.rand(n, patches, 1, generator=generator) >= share / 2
    gains = upload(channels / (1 - share), tokens.device)
    return tokens * gains * upload(places, tokens.device)


def _shallow_features(decoder: Tensors, tokens: Tensor, pixels: Tensor) -> Tensor:
    flat = pixels.ndim == 4
    convolve = functional.conv2d if flat else functional.conv3d
    unfold = functional.conv_transpose2d if flat else functional.conv_transpose3d

    def activate(x: Tensor, layer: int) -> Tensor:
        gain, shift = decoder["norm"][layer]
        return gelu(group_norm(x, _GROUPS, 1 + gain, shift))

    x = activate(unfold(tokens, decoder["unfold"], stride=_UNFOLD), 0)
    sides = [min(n, max(_SIDE, 2 * m)) for n, m in zip(pixels.shape[2:], x.shape[2:], strict=True)]
    small = shrunk(pixels, sides)
    edges = gelu(group_norm(convolve(small, decoder["stem"], stride=2, padding=1), _GROUPS))
    x = torch.cat([_resized(x, edges.shape[2:]), edges], dim=1)
    x = activate(convolve(x, decoder["first"], padding=1), 1)
    return activate(convolve(x, decoder["second"], padding=1), 2)


def _resized(x: Tensor, size: Sequence[int]) -> Tensor:
    return interpolate(x, size, mode="bilinear" if len(size) == 2 else "trilinear")


def shrunk(pixels: Tensor, sides: Sequence[int]) -> Tensor:
    """`interpolate(mode="area")` as one product with a matrix for each axis.

    Apple's MPS has that mode only for images, and only for sizes that divide.
    """
    for axis, side in enumerate(sides, start=2):
        if side != pixels.shape[axis]:
            means = upload(_means(pixels.shape[axis], side), pixels.device).to(pixels.dtype)
            pixels = (pixels.movedim(axis, -1) @ means).movedim(-1, axis)
    return pixels.contiguous()


@lru_cache(maxsize=8)
def _means(length: int, side: int) -> Tensor:
    return adaptive_avg_pool1d(torch.eye(length), side)


def mix_masks(
    decoded: Callable[[int, Tensor], Tensor],
    weights: Tensor,
    channels: Sequence[Tensor],
    unknown: Sequence[Tensor],
    shape: Sequence[int],
) -> Tensor:
    """Probabilities [n, *shape], under `weights` [n, decoders]. `shape` is 1 + structures, *size.

    Each decoder knows only its site's structures, and what it calls background is "none of mine".
    It keeps its own structures, whatever the others say. For each structure s that it does not
    know, it hands the share q_s of its background over to s:

        q_s = the mean of p_d(s) over the decoders d that know s, by their weights among themselves

    `decoded(d, cases)` gives decoder d's probabilities for those cases. `channels[d]` are their
    places in the answer, and `unknown[d]` the places that d has no say on.
    """
    silent = weights.new_zeros(len(channels), shape[0])
    for row, places in zip(silent, unknown, strict=True):
        row[places] = 1
    says = weights.clamp(min=_TINY)[:, :, None] * (1 - silent)
    says = says / says.sum(1, keepdim=True)
    answer = weights.new_zeros(len(weights), *shape)
    consensus, blanks = torch.zeros_like(answer), []
    needed = (says.amax(2) > _LEAST_WEIGHT).cpu()  # The one wait for the device.
    for index, places in enumerate(channels):
        if len(own := upload(_cases_for(needed[:, index]), weights.device)):
            local = decoded(index, own)
            if torch.compiler.is_exporting():
                local = torch.einsum("n,n...->n...", needed[:, index].to(local), local)
            weighted = torch.einsum("n,n...->n...", weights[own, index], local)
            answer[own[:, None], places] += weighted
            if any(map(len, unknown)):
                say = says[own, index][:, places]
                consensus[own[:, None], places] += torch.einsum("nc,nc...->nc...", say, local)
            if len(unknown[index]):
                blanks.append((own[:, None], unknown[index], weighted[:, :1].clone()))
    for own, places, blank in blanks:
        shares = consensus[own, places]
        handed = blank * shares / shares.sum(1, keepdim=True).clamp(min=1)
        answer[own, places] += handed
        answer[own[:, 0], 0] -= handed.sum(1)
    answer = answer.clamp(min=0)
    return answer / answer.sum(1, keepdim=True)


def _cases_for(needed: Tensor) -> Tensor:
    """A graph takes the same steps for every image, so there each decoder runs on all."""
    return torch.arange(len(needed)) if torch.compiler.is_exporting() else needed.nonzero()[:, 0]
