"""Tell a picture of labels from one whose edges JPEG or resizing has blurred.

A label fills an area. A value that blurring made lies only along edges.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_MOST_CRISP_VALUES = 16
_FEWEST_BLURRED_VALUES = 3
# Labels are often counted from 1, beside a 255. Darker values than this are no sign of blurring.
_DARK = 32
_LEAST_AREA = 9
BRIGHT = 64
"""A mask that stays below this holds numbers, not shades."""


class Edges(NamedTuple):
    blurred: bool
    tones: frozenset[int]
    """What fills its areas, but black: one number for all values or colours that look alike."""


def inspect_edges(pixels: NDArray[np.float32], codes: NDArray[np.int32]) -> Edges:
    """For 8-bit `pixels` [*size, channels], whose `codes` differ as their colours do."""
    inside = np.ones(codes.shape, bool)
    for axis in (axis for axis, side in enumerate(codes.shape) if side > 2):
        along, same = np.moveaxis(codes, axis, 0), np.moveaxis(inside, axis, 0)
        same[[0, -1]] = False
        same[1:-1] &= (along[1:-1] == along[:-2]) & (along[1:-1] == along[2:])
    lit = pixels.max(-1) >= _DARK
    filling = len(np.unique(codes[inside & lit]))
    thin = len(np.unique(codes[lit])) - filling
    many = len(np.unique(codes)) > _MOST_CRISP_VALUES
    sole = filling == 1 + lit.all()  # Where nothing is dark, the background fills an area too.
    blurred = thin > filling and (many or (thin >= _FEWEST_BLURRED_VALUES and bool(sole)))
    # Each channel is off, half on or on.
    levels = np.rint(pixels[inside & lit] / 127.5) * np.ones(3)
    tones, areas = np.unique((levels @ [9, 3, 1]).astype(int), return_counts=True)
    return Edges(blurred, frozenset(tones[(tones > 0) & (areas >= _LEAST_AREA)].tolist()))


def is_two_tone(brightness: NDArray[np.float32]) -> bool:
    """Whether little of it lies between black and the brightest, and less than is near that."""
    top = brightness.max()
    between = ((brightness > 0.25 * top) & (brightness < 0.75 * top)).sum()
    most = min((brightness >= 0.75 * top).sum(), brightness.size / 4)
    return bool(top == 0 or (top >= BRIGHT and between <= most))


def rim(array: NDArray[Any]) -> NDArray[Any]:
    """The values along its edges or faces. An axis that is all edge has none."""
    axes = [axis for axis, side in enumerate(array.shape) if side > 2] or [0]
    return np.concatenate([array.take([0, -1], axis).ravel() for axis in axes])
