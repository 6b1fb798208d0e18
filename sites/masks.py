"""Read masks, and work out which structure each of their values stands for.

A value is a grey level such as "2", or a colour such as "#ff0000". Black is background.
"""

from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from fedsim.config import ImageSettings
from fedsim.errors import InputError, first_few
from fedsim.protocol import SOLE_STRUCTURE
from sites.case import Case
from sites.federation import SiteSpec
from sites.imaging import Scan, read_scan
from sites.imaging.volumes import nearest_axes
from sites.labels import class_name
from sites.mask_edges import Edges, inspect_edges, is_two_tone

_BACKGROUND = "background"
_MOST_STRUCTURES = 250
_COLOURED = 1 << 24


class MaskValues(NamedTuple):
    values: frozenset[str]
    """All but black."""
    bright: bool
    """Whether any pixel is at least half way to white."""
    soft: bool
    """Whether its edges are blurred, by JPEG or by resizing, so that its values mean nothing."""
    tones: frozenset[int]
    """Those that fill its areas, which blurring leaves alone."""


class Legend(BaseModel):
    """How one site's masks are read."""

    names: dict[str, str]
    """Each value's structure."""
    soft: bool = False
    """Masks are cut at half brightness, and what is left has the value 255."""

    def structures(self, mask: MaskValues) -> list[str]:
        return sorted({self.names[v] for v in _values(mask, soft=self.soft) if v in self.names})


def inspect_mask(root: Path, case: Case, image: Scan, settings: ImageSettings) -> MaskValues:
    """Raises InputError unless the case's mask is one, and fits `image`."""
    path = root / case.mask
    mask = _read(path, settings)
    _check_fit(path, mask, root / case.file, image)
    codes, brightness = _codes(path, mask, settings), mask.pixels.max(-1)
    found, bright = np.unique(codes), bool(brightness.max() >= 128)
    edges = Edges(False, frozenset())
    if not mask.is_volume and mask.display_range == (0, 255):
        edges = inspect_edges(_frame(mask, settings), codes)
    blurred = mask.format == "JPEG" or (bright and edges.blurred)
    soft = blurred and is_two_tone(brightness)
    if not soft and (blurred or len(found) > _MOST_STRUCTURES):
        raise InputError(
            f"{path} has {len(found)} values. It looks more like an image than a mask, or JPEG or "
            "resizing has blurred its labels. Export the mask as PNG or NIfTI, with one value for "
            "each structure, and resize it only by nearest neighbour."
        )
    values = frozenset(() if soft else map(_name, found[found != 0].tolist()))
    return MaskValues(values, bright, soft, edges.tones)


def make_legend(spec: SiteSpec, masks: Collection[MaskValues]) -> Legend:
    """From the site's `structures`; else one structure for each value, or for its only value."""
    soft = any(mask.soft for mask in masks)
    if soft and any(mask.values and not mask.bright for mask in masks):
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
    found = {value for mask in masks for value in _values(mask, soft=soft)}
    if not found:
        raise InputError(
            f"Every mask at {spec.path} is empty: black, or transparent. Check the table's mask "
            "column, and draw structures in another colour than black."
        )
    if not spec.structures:
        if len(found) > _MOST_STRUCTURES:
            raise InputError(
                f"The masks at {spec.path} hold {len(found)} values, and at most "
                f"{_MOST_STRUCTURES} structures are learnt. Group them under [structures] in "
                "federation.toml."
            )
        sole = len(found) == 1 or found == {"1", "255"}
        return Legend(
            names={value: SOLE_STRUCTURE if sole else value for value in found}, soft=soft
        )
    names = _given_names(spec)
    if unknown := sorted(found - names.keys()):
        why = " Masks with blurred edges have that value, whatever their colour." if soft else ""
        raise InputError(
            f"The masks at {spec.path} hold values that stand for no structure: "
            f"{first_few(unknown)}.{why} Add them under [structures] in federation.toml, to a "
            f"structure or to {_BACKGROUND}."
        )
    return Legend(names={v: name for v, name in names.items() if name != _BACKGROUND}, soft=soft)


def read_mask(
    root: Path, case: Case, legend: Legend, classes: list[str], settings: ImageSettings
) -> NDArray[np.uint8]:
    """At each pixel 1 + its structure's place in `classes`, or 0. The shape is the image's own."""
    path = root / case.mask
    mask = _read(path, settings)
    if legend.soft:
        codes = np.where(_frame(mask, settings).max(-1) >= 128, 255, 0)
    else:
        codes = _codes(path, mask, settings)
    labels = np.zeros(codes.shape, np.uint8)
    for value, name in legend.names.items():
        if name in classes:
            labels[codes == _code(value)] = 1 + classes.index(name)
    return labels


def _read(path: Path, settings: ImageSettings) -> Scan:
    return read_scan(path, volume=settings.volume, use_window=False)


def _values(mask: MaskValues, *, soft: bool) -> frozenset[str]:
    return frozenset(["255"] if mask.bright else []) if soft else mask.values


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
            if value == "0" and name != _BACKGROUND:
                raise InputError(
                    f"federation.toml gives the mask value 0 to '{name}', but black is always "
                    "background. Invert the masks."
                )
    return names


def _check_fit(path: Path, mask: Scan, image_path: Path, image: Scan) -> None:
    def extent(scan: Scan) -> tuple[int, ...]:
        return scan.pixels.shape if scan.is_volume else scan.pixels.shape[1:3]

    def show(numbers: Collection[float]) -> str:
        return " x ".join(f"{number:g}" for number in numbers)

    fault = None
    if extent(mask) != extent(image):
        fault = f"it is {show(extent(mask))} and the image {show(extent(image))}"
    elif len(mask.pixels) not in (1, len(image.pixels)):
        fault = f"it has {len(mask.pixels)} frames and the image {len(image.pixels)}"
    elif (
        image.is_volume
        and mask.spacing
        and image.spacing
        and not np.allclose(mask.spacing, image.spacing, rtol=0.02)
    ):
        fault = f"its voxels are {show(mask.spacing)} mm and the image's {show(image.spacing)}"
    elif _is_turned(mask, image):
        fault = "its header gives it another orientation and another place in space"
    if fault:
        raise InputError(
            f"The mask {path} does not fit {image_path}: {fault}. Export it on the image's grid."
        )


def _is_turned(mask: Scan, image: Scan) -> bool:
    """As when it was saved without the image's affine. Turning both to RAS would then part them."""
    if mask.affine is None or image.affine is None:
        return False
    turns, centres = [], []
    for affine in (mask.affine, image.affine):
        turns.append(nearest_axes(affine[:3, :3]))
        stored = np.take(image.pixels.shape, turns[-1][:, 0].astype(int))
        centres.append(affine[:3] @ [*(stored - 1) / 2, 1])
    apart = np.linalg.norm(centres[0] - centres[1]) > max(image.spacing or [1])
    return bool(apart) and not np.array_equal(turns[0], turns[1])


def _frame(mask: Scan, settings: ImageSettings) -> NDArray[np.float32]:
    """The one that stands for a cine loop. The mean of masks is none, so the middle serves."""
    return np.asarray(
        mask.pixels[{"first": 0, "last": -1}.get(settings.frame, len(mask.pixels) // 2)]
    )


def _codes(path: Path, mask: Scan, settings: ImageSettings) -> NDArray[np.int32]:
    pixels = mask.pixels[..., None] if mask.is_volume else _frame(mask, settings)
    whole = np.rint(pixels)
    if np.abs(pixels - whole).max() > 0.01 or not 0 <= whole.min() <= whole.max() < _COLOURED:
        raise InputError(
            f"{path} holds fractions or negative values, so it is no mask. Save it with one whole "
            "number for each structure, and resize it only by nearest neighbour."
        )
    channels = np.moveaxis(whole.astype(np.int32), -1, 0)
    if len(channels) == 1:
        return np.asarray(channels[0])
    red, green, blue = channels
    colour = _COLOURED | red << 16 | green << 8 | blue
    return np.asarray(np.where((red == green) & (red == blue), red, colour))


def _name(code: int) -> str:
    return f"#{code - _COLOURED:06x}" if code >= _COLOURED else str(code)


def _code(value: str) -> int:
    if not value.startswith("#"):
        return int(value)
    red, green, blue = bytes.fromhex(value[1:])
    return red if red == green == blue else _COLOURED | int(value[1:], 16)
