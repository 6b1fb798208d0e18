"""Read masks, and work out which structure each of their values stands for.

A value is a grey level such as "2", or a colour such as "#ff0000".
"""

from collections.abc import Collection
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from fedsim.errors import InputError, first_few
from fedsim.protocol import SOLE_STRUCTURE
from fedsim.settings.sections import ImageSettings
from sites.cases.masks.background import BACKGROUND, BLACK, Layout, backgrounds
from sites.cases.masks.edges import BRIGHT, Edges, inspect_edges, is_two_tone, rim
from sites.cases.masks.files import COLOURED, Drawing, frame, read_drawing
from sites.cases.reading import reread_case
from sites.catalogue.case import Case
from sites.catalogue.federation import SiteSpec
from sites.catalogue.values.labels import class_name
from sites.imaging import Scan

_MOST_STRUCTURES = 250
_WHITES = (255, 65535)
_ON = frozenset(["1", *map(str, _WHITES)])
"""What programs write for a mask's one structure."""


class MaskValues(NamedTuple):
    layout: Layout
    cut: Layout
    """What it would be if it were cut at half its brightness."""
    soft: bool = False
    """Whether its edges are blurred, by JPEG or by resizing, so that its values mean nothing."""
    tones: frozenset[int] = frozenset()
    """Those that fill its areas, which blurring leaves alone."""
    first_channel: int | None = None
    needs_image: bool = False

    def read_as(self, *, soft: bool) -> Layout:
        return self.cut if soft else self.layout


class Legend(BaseModel):
    """How one site's masks are read."""

    names: dict[str, str]
    """Each value's structure."""
    soft: bool = False
    """Masks are cut at half their brightness, and what is left has the value 255."""
    needs_image: bool = False
    """Some mask can be laid on its image's grid only with the image at hand."""
    version: Literal[1, 2] = 1
    """A run keeps the one that it began with. Under 1, masks are read as a viewer shows them."""

    def structures(self, mask: MaskValues) -> list[str]:
        values = mask.read_as(soft=self.soft).values
        return sorted({self.names[value] for value in values if value in self.names})


def inspect_mask(root: Path, case: Case, image: Scan, settings: ImageSettings) -> MaskValues:
    """Raises InputError unless the case's mask is one, and fits `image`."""
    mask = read_drawing(root, case, settings, image)
    codes, brightness = _codes(mask.pixels), mask.pixels.max(-1)
    found, top = np.unique(codes), float(brightness.max())
    edges = _edges(mask, codes, top)
    blurred = mask.format == "JPEG" or (top >= BRIGHT and edges.blurred)
    # Other files may hold many thin labels, so there only blurred white on black counts.
    blurred &= mask.is_8_bit or (top in _WHITES and len(edges.tones) <= 1)
    soft = blurred and is_two_tone(brightness / _scale(top))
    if not soft and (blurred or len(found) > _MOST_STRUCTURES):
        raise InputError(
            f"{root / case.mask} has {len(found)} values. It looks more like an image than a mask, "
            "or JPEG or resizing has blurred its labels. Export the mask as PNG or NIfTI, with one "
            "value for each structure, and resize it only by nearest neighbour."
        )
    halved = _cut(brightness)
    cut = _layout(case.mask, halved, np.array([halved.min(), halved.max()]))
    layout = cut if soft else _layout(case.mask, codes, found)
    return MaskValues(layout, cut, soft, edges.tones, mask.first_channel, mask.needs_image)


def make_legend(spec: SiteSpec, masks: Collection[MaskValues]) -> Legend:
    """From the site's `structures`; else one structure for each value, or for its only value."""
    soft, names = any(mask.soft for mask in masks), _given_names(spec)
    _check_alike(spec, masks, soft=soft)
    layouts = [mask.read_as(soft=soft) for mask in masks]
    blank = backgrounds(spec, layouts, names)
    found = {value for layout in layouts for value in layout.values} - blank
    names = {value: name for value, name in names.items() if name != BACKGROUND}
    if not found:
        raise InputError(
            f"Every mask at {spec.path} is empty: it holds nothing but the background, "
            f"{first_few(sorted(blank))}. Check the table's mask column, and any [structures]."
        )
    if names and (unknown := sorted(found - names.keys())):
        why = " Masks with blurred edges have that value, whatever their colour." if soft else ""
        raise InputError(
            f"The masks at {spec.path} hold values that stand for no structure: "
            f"{first_few(unknown)}.{why} Add them under [structures] in federation.toml, to a "
            f"structure or to {BACKGROUND}."
        )
    if not names and len(found) > _MOST_STRUCTURES:
        raise InputError(
            f"The masks at {spec.path} hold {len(found)} values, and at most "
            f"{_MOST_STRUCTURES} structures are learnt. Group them under [structures] in "
            "federation.toml."
        )
    sole = len(found) == 1 or (found <= _ON and all(len(m.values & _ON) < 2 for m in layouts))
    return Legend(
        names=names or {value: SOLE_STRUCTURE if sole else value for value in sorted(found)},
        soft=soft,
        needs_image=any(mask.needs_image for mask in masks),
        version=2,
    )


def read_mask(
    root: Path, case: Case, legend: Legend, classes: list[str], settings: ImageSettings
) -> NDArray[np.uint8]:
    """At each pixel 1 + its structure's place in `classes`, or 0. The shape is the image's own."""
    if legend.version == 1:
        then = settings.model_copy(update={"version": 1, "use_file_window": False})
        shown = reread_case(root, Case(case.mask, ""), then)
        pixels = shown.pixels[..., None] if shown.is_volume else frame(shown.pixels, settings)
        codes = 255 * (pixels.max(-1) >= 128) if legend.soft else _codes(np.rint(pixels))
    else:
        image = reread_case(root, case, settings) if legend.needs_image else None
        pixels = read_drawing(root, case, settings, image).pixels
        codes = _cut(pixels.max(-1)) if legend.soft else _codes(pixels)
    labels = np.zeros(codes.shape, np.uint8)
    for value, name in legend.names.items():
        if name in classes:
            labels[codes == _code(value)] = 1 + classes.index(name)
    return labels


def _check_alike(spec: SiteSpec, masks: Collection[MaskValues], *, soft: bool) -> None:
    if soft and any(mask.cut.values == {BLACK} != mask.layout.values for mask in masks):
        raise InputError(
            f"{spec.path} mixes masks with blurred edges and masks with small values, such as 1. "
            "Save them all as PNG, with one value for each structure."
        )
    if soft and len({tone for mask in masks for tone in mask.tones}) > 1:
        raise InputError(
            f"The masks at {spec.path} hold several colours or greys, and some have blurred edges, "
            "so their structures cannot be told apart. Export them all as PNG, with one value for "
            "each structure, and resize them only by nearest neighbour."
        )
    examples = {mask.first_channel: mask.layout.file for mask in masks}
    if 0 in examples and 1 in examples:
        raise InputError(
            f"The channels of {spec.path / examples[0]} fill it, as if one were the background, "
            f"and those of {examples[1]} do not. Save each mask as one volume, with a value for "
            "each structure."
        )


def _given_names(spec: SiteSpec) -> dict[str, str]:
    names: dict[str, str] = {}
    for given, values in spec.structures.items():
        name = class_name(given, spec.aliases)
        for value in (_name(_code(str(value))) for value in values):
            if names.setdefault(value, name) != name:
                raise InputError(
                    f"federation.toml gives the mask value {value} to both '{names[value]}' and "
                    f"'{name}'. Keep it for one."
                )
    return names


def _edges(mask: Drawing, codes: NDArray[np.int32], top: float) -> Edges:
    if codes.ndim == 3 and top not in _WHITES:  # Slow, and only white on black is cut.
        return Edges(False, frozenset())
    return inspect_edges(mask.pixels / _scale(top), codes)


def _scale(top: float) -> float:
    """What brings a mask within 8 bits."""
    return max(1, top / 255)


def _cut(brightness: NDArray[np.float32]) -> NDArray[np.int32]:
    top = brightness.max()
    return np.asarray(np.int32(255) * ((top >= BRIGHT) & (brightness > top / 2)))


def _layout(file: str, codes: NDArray[np.int32], found: NDArray[np.int32]) -> Layout:
    corners = codes[np.ix_(*[[0, -1]] * codes.ndim)]
    usual = int(np.median(corners))  # A value that holds most of them is their median.
    surrounds = min((corners == usual).mean(), (rim(codes) == usual).mean()) > 0.5
    values, at_corners = (frozenset(map(_name, each.ravel().tolist())) for each in (found, corners))
    return Layout(file, values, at_corners, _name(usual) if surrounds else None)


def _codes(pixels: NDArray[np.float32]) -> NDArray[np.int32]:
    channels = np.moveaxis(pixels.astype(np.int32), -1, 0)
    if len(channels) == 1:
        return np.asarray(channels[0])
    red, green, blue = channels
    colour = COLOURED | red << 16 | green << 8 | blue
    return np.asarray(np.where((red == green) & (red == blue), red, colour))


def _name(code: int) -> str:
    return f"#{code - COLOURED:06x}" if code >= COLOURED else str(code)


def _code(value: str) -> int:
    if not value.startswith("#"):
        return int(value)
    red, green, blue = bytes.fromhex(value[1:])
    return red if red == green == blue else COLOURED | int(value[1:], 16)
