"""A shallow decoder from patch tokens to a mask, the same for images and volumes.

Each patch's tokens, from the trunk and from the top, unfold into a small map of their own. That
meets one strided convolution of the input, which knows where the edges are, and two more
convolutions give the logits.
"""

import math
from collections.abc import Sequence

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional
from torch.nn.functional import adaptive_avg_pool1d, gelu, group_norm, interpolate, layer_norm

from fedsim.protocol import BackboneShape
from fedsim.settings.sections import Section
from fedsim.tensors import Tensors, uniform

_UNFOLD, _GROUPS = 4, 4
# A side longer than this is shrunk, at most to the maps' resolution, before it is convolved.
_SIDE = 112
# Adam moves a weight by about its rate in a step. Without a gain on the last layer, a small site
# would end its stage before the logits had grown.
_GAIN = 8


class DecoderSettings(Section):
    channels: int | None = Field(None, ge=8, le=256, multiple_of=8)
    """By default 32 for images and 16 for volumes."""


def new_decoder(
    shape: BackboneShape, settings: DecoderSettings, generator: torch.Generator
) -> Tensors:
    """All but the last layer, whose input has as many channels as `norm` has columns."""
    axes, inputs = len(shape.grid), 2 * shape.width
    c = settings.channels or (32 if axes == 2 else 16)

    def kernel(out: int, into: int) -> Tensor:
        return uniform((out, into, *[3] * axes), into * 3**axes, generator)

    return {
        "unfold": uniform((inputs, c, *[_UNFOLD] * axes), inputs, generator),
        "stem": kernel(c // 2, 3 if axes == 2 else 1),
        "first": kernel(c, c + c // 2),
        "second": kernel(c, c),
        "norm": torch.zeros(3, 2, c),
    }


def new_outputs(channels: int, structures: int) -> Tensor:
    """The last layer [1 + structures, channels + 1]. Its bias starts in favour of background."""
    outputs = torch.zeros(1 + structures, channels + 1)
    outputs[1:, -1] = -math.log(20) / _GAIN
    return outputs


def decode(
    decoder: Tensors,
    outputs: Tensor,
    trunk: Tensor,
    top: Tensor,
    pixels: Tensor,
    grid: Sequence[int],
) -> Tensor:
    """Logits [n, len(outputs), *size] from tokens [n, patches, d] and `pixels` [n, c, *size]."""
    flat = len(grid) == 2
    convolve = functional.conv2d if flat else functional.conv3d
    unfold = functional.conv_transpose2d if flat else functional.conv_transpose3d
    mode = "bilinear" if flat else "trilinear"

    def activate(x: Tensor, layer: int) -> Tensor:
        gain, shift = decoder["norm"][layer]
        return gelu(group_norm(x, _GROUPS, 1 + gain, shift))

    tokens = torch.cat([layer_norm(part, part.shape[-1:]) for part in (trunk, top)], dim=2)
    x = activate(unfold(tokens.mT.unflatten(2, grid), decoder["unfold"], stride=_UNFOLD), 0)
    sides = [min(n, max(_SIDE, 2 * m)) for n, m in zip(pixels.shape[2:], x.shape[2:], strict=True)]
    small = shrunk(pixels, sides)
    edges = gelu(group_norm(convolve(small, decoder["stem"], stride=2, padding=1), _GROUPS))
    x = torch.cat([interpolate(x, edges.shape[2:], mode=mode), edges], dim=1)
    x = activate(convolve(x, decoder["first"], padding=1), 1)
    x = activate(convolve(x, decoder["second"], padding=1), 2)
    weight = outputs[:, :-1].reshape(len(outputs), -1, *[1] * len(grid))
    return interpolate(_GAIN * convolve(x, weight, outputs[:, -1]), pixels.shape[2:], mode=mode)


def shrunk(pixels: Tensor, sides: Sequence[int]) -> Tensor:
    """`interpolate(mode="area")` as one product with a matrix for each axis.

    Apple's MPS has that mode only for images, and only for sizes that divide.
    """
    for axis, side in enumerate(sides, start=2):
        if side != pixels.shape[axis]:
            means = adaptive_avg_pool1d(torch.eye(pixels.shape[axis]), side).to(pixels)
            pixels = (pixels.movedim(axis, -1) @ means).movedim(-1, axis)
    return pixels.contiguous()
