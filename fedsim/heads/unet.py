"""A small U-Net on an image or a volume, whose middle level also reads the patch tokens.

Its finest level has some `cells` along each side of a patch, and the other two a half and a quarter
of them. The tokens know what lies where, and the finest level knows where the edges are.
"""

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.functional import gelu, group_norm

from fedsim.tensors import Tensors, uniform

_GROUPS = 4
# A norm follows each layer, so the larger its first weights are, the more slowly it learns. In an
# image the tokens know much already, and haste drowns that. A volume is learnt from its voxels.
_SPREAD = {2: 2.0, 3: 0.5}


def new_unet(inputs: int, c: int, cells: int, axes: int, generator: torch.Generator) -> Tensors:
    """For tokens of `inputs` channels. It has `c` at its middle level, and gives half as many."""
    half = c // 2
    shapes = {  # Channels in and out, and the kernel's side. Where that is even, it enlarges.
        "detail": (3 if axes == 2 else 1, half, 3),
        "stem": (half, half, 3),
        "unfold": (inputs, c, cells // 2),
        "first": (c + half, c, 3),
        "down": (c, 2 * c, 3),
        "wide": (2 * c, 2 * c, 3),
        "up": (2 * c, c, 2),
        "second": (c, c, 3),
        "rise": (c, half, 2),
    }
    unet = {}
    for name, (into, out, side) in shapes.items():
        channels, read = ((out, into), into * side**axes) if side % 2 else ((into, out), into)
        unet[name] = uniform((*channels, *[side] * axes), read, generator) * _SPREAD[axes]
        if name != "up":
            unet[f"{name}_norm"] = torch.zeros(2, out)
    if axes == 3:  # Or brightness alone would decide at first, and the few steps be lost on it.
        unet["rise"] *= 4
        unet["rise_norm"][0] = 1
    return unet


def cells_of(unet: Tensors) -> int:
    return 2 * unet["unfold"].shape[-1]


def unet_features(unet: Tensors, tokens: Tensor, pixels: Tensor) -> Tensor:
    """[n, c / 2, *cells] from `tokens` [n, inputs, *grid] and `pixels` [n, channels, *cells]."""
    flat = pixels.ndim == 4
    convolve = functional.conv2d if flat else functional.conv3d
    enlarge = functional.conv_transpose2d if flat else functional.conv_transpose3d

    def activate(name: str, x: Tensor) -> Tensor:
        gain, shift = unet[f"{name}_norm"]
        return gelu(group_norm(x, _GROUPS, 1 + gain, shift))

    def layer(name: str, x: Tensor, stride: int = 1) -> Tensor:
        return activate(name, convolve(x, unet[name], stride=stride, padding=1))

    fine = layer("detail", pixels - 0.5)
    unfolded = activate("unfold", enlarge(tokens, unet["unfold"], stride=cells_of(unet) // 2))
    middle = layer("first", torch.cat([unfolded, layer("stem", fine, stride=2)], dim=1))
    coarse = layer("wide", layer("down", middle, stride=2))
    middle = layer("second", middle + enlarge(coarse, unet["up"], stride=2))
    return activate("rise", fine + enlarge(middle, unet["rise"], stride=2))
