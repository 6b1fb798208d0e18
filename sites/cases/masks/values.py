"""Which values one mask holds, where they lie, and whether JPEG or resizing has blurred them.

A value is a grey level such as "2", or a colour such as "#ff0000". A code is that as a number.
A value may also be a segment's name in quotes, which has no code.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedsim.errors import InputError
from fedsim.settings.sections import ImageSettings
from sites.cases.masks.files import COLOURED, Drawing, read_drawing, rim
from sites.cases.masks.segments import is_striped, read_segments, segments_file, value_for
from sites.catalogue.case import Case
from sites.imaging import Scan

_MOST_CRISP_VALUES = 16
_FEWEST_BLURRED_VALUES = 3
# Labels are often counted from 1, beside a 255. Darker values than this are no sign of blurring.
_DARK = 32
_LEAST_AREA = 9
_BRIGHT = 64
"""A mask that stays below this holds numbers, not shades."""

BACKGROUND, BLACK = "background", "0"
MOST_STRUCTURES = 250
WHITES = (255, 65535)


class Layout(NamedTuple):
    """Where one mask's values lie."""

    file: str
    values: frozenset[str]
    """Black included."""
    corners: frozenset[str]
    outer: str | None
    """The value that holds most of its corners and most of its rim."""


class MaskValues(NamedTuple):
    layout: Layout
    cut: Layout
    """What it would be if it were cut at half its brightness."""
    soft: bool = False
    """Whether its edges are blurred, by JPEG or by resizing, so that its values mean nothing."""
    tones: frozenset[int] = frozenset()
    """What fills its areas, but black: one number for all values or colours that look alike."""
    first_channel: int | None = None
    needs_image: bool = False
    striped: frozenset[str] = frozenset()
    """The segments that leave out the slices between their outlines."""

    def read_as(self, *, soft: bool) -> Layout:
        return self.cut if soft else self.layout


def inspect_mask(root: Path, case: Case, image: Scan, settings: ImageSettings) -> MaskValues:
    """Raises InputError unless the case's mask is one, and fits `image`."""
    if file := segments_file(root / case.mask):
        segments = read_segments(file, root, case, settings, image)
        drawn = [(value, is_striped(inside)) for value, inside in segments]
        layout = Layout(case.mask, frozenset({BLACK, *dict(drawn)}), frozenset({BLACK}), BLACK)
        striped = frozenset(value for value, has_gaps in drawn if has_gaps)
        return MaskValues(layout, layout, needs_image=True, striped=striped)
    return values_of(root, case, read_drawing(root, case, settings, image))


def values_of(root: Path, case: Case, mask: Drawing) -> MaskValues:
    codes, brightness = codes_of(mask.pixels), mask.pixels.max(-1)
    found, top = np.unique(codes), float(brightness.max())
    blurred, tones = _edges(mask, codes, top)
    blurred = mask.format == "JPEG" or (top >= _BRIGHT and blurred)
    # Other files may hold many thin labels, so there only blurred white on black counts.
    blurred &= mask.is_8_bit or (top in WHITES and len(tones) <= 1)
    soft = blurred and _is_two_tone(brightness / _scale(top))
    if not soft and (blurred or len(found) > MOST_STRUCTURES):
        raise InputError(
            f"{root / case.mask} has {len(found)} values. It looks more like an image than a mask, "
            "or JPEG or resizing has blurred its labels. Export the mask as PNG or NIfTI, with one "
            "value for each structure, and resize it only by nearest neighbour."
        )
    halved = cut_at_half(brightness)
    cut = _layout(case.mask, halved, np.array([halved.min(), halved.max()]))
    layout = cut if soft else _layout(case.mask, codes, found)
    return MaskValues(layout, cut, soft, tones, mask.first_channel, mask.needs_image)


def codes_of(pixels: NDArray[np.float32]) -> NDArray[np.int32]:
    channels = np.moveaxis(pixels.astype(np.int32), -1, 0)
    if len(channels) == 1:
        return np.asarray(channels[0])
    red, green, blue = channels
    colour = COLOURED | red << 16 | green << 8 | blue
    return np.asarray(np.where((red == green) & (red == blue), red, colour))


def value_of(code: int) -> str:
    return f"#{code - COLOURED:06x}" if code >= COLOURED else str(code)


def code_of(value: str) -> int:
    if not value.startswith("#"):
        return int(value)
    red, green, blue = bytes.fromhex(value[1:])
    return red if red == green == blue else COLOURED | int(value[1:], 16)


def spelt_value(given: int | str) -> str:
    """Of an entry under [structures]."""
    if isinstance(given, int) or given.startswith("#"):
        return value_of(code_of(str(given)))
    return BLACK if given == BLACK else value_for(given)


def cut_at_half(brightness: NDArray[np.float32]) -> NDArray[np.int32]:
    top = brightness.max()
    return np.asarray(np.int32(255) * ((top >= _BRIGHT) & (brightness > top / 2)))


def _edges(mask: Drawing, codes: NDArray[np.int32], top: float) -> tuple[bool, frozenset[int]]:
    """Whether they are blurred, and the tones.

    A label fills an area. A value that blurring made lies only along edges.
    """
    if codes.ndim == 3 and top not in WHITES:  # Slow, and only white on black is cut.
        return False, frozenset()
    pixels = mask.pixels / _scale(top)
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
    return blurred, frozenset(tones[(tones > 0) & (areas >= _LEAST_AREA)].tolist())


def _is_two_tone(brightness: NDArray[np.float32]) -> bool:
    """Whether little of it lies between black and the brightest, and less than is near that."""
    top = brightness.max()
    between = ((brightness > 0.25 * top) & (brightness < 0.75 * top)).sum()
    most = min((brightness >= 0.75 * top).sum(), brightness.size / 4)
    return bool(top == 0 or (top >= _BRIGHT and between <= most))


def _scale(top: float) -> float:
    """What brings a mask within 8 bits."""
    return max(1, top / 255)


def _layout(file: str, codes: NDArray[np.int32], found: NDArray[np.int32]) -> Layout:
    corners = codes[np.ix_(*[[0, -1]] * codes.ndim)]
    usual = int(np.median(corners))  # A value that holds most of them is their median.
    surrounds = min((corners == usual).mean(), (rim(codes) == usual).mean()) > 0.5
    values, at_corners = (
        frozenset(map(value_of, each.ravel().tolist())) for each in (found, corners)
    )
    return Layout(file, values, at_corners, value_of(usual) if surrounds else None)
