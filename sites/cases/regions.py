"""Where in an image the model is to look: within its mask, or within its box."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedsim.errors import InputError, first_few
from fedsim.settings.sections import ImageSettings
from sites.cases.masks.files import read_drawing
from sites.cases.masks.segments import read_segments, segments_file, value_for
from sites.cases.masks.values import (
    BACKGROUND,
    BLACK,
    code_of,
    codes_of,
    cut_at_half,
    spelt_value,
    values_of,
)
from sites.catalogue.case import Bounds, Case, Crop
from sites.catalogue.values.labels import tidy_label
from sites.imaging import Scan
from sites.imaging.volumes import in_file_order

_WHY = "The whole image cannot stand in, as that could tell its label."


@dataclass(frozen=True, eq=False, kw_only=True)
class Marked(Scan):
    """The whole scan. Only preprocessing crops it, so that maps can be laid back over it."""

    region: Bounds
    """Along the rows and columns of `pixels`, or its x, y and z. Without the margin."""


def marked(root: Path, case: Case, scan: Scan, settings: ImageSettings) -> Scan:
    """With its region, if the case is to be cropped. Raises InputError if it has none."""
    if not (crop := case.crop):
        return scan
    path, notes = root / case.file, scan.notes
    if crop.box == () or (crop.box is None and not case.mask):
        kind = "mask" if crop.box is None else "box"
        raise InputError(f"{path} has no {kind} to be cropped to. {_WHY} Give it one in its row.")
    if crop.box:
        inside = _in_box(path, crop.box, scan)
    else:
        inside, values = _in_mask(root, case, crop, scan, settings)
        if values[1:]:
            notes += (f"Its region holds several structures: {first_few(values)}.",)
    if not inside.any():
        what = "outlines none of the site's [structures]" if _chosen(crop) else "is empty"
        raise InputError(
            f"The mask {root / case.mask} {what}, so {case.file} has no region. {_WHY} Outline "
            "it, or leave it out."
        )
    axes = range(inside.ndim)
    held = (np.flatnonzero(inside.any(tuple(a for a in axes if a != axis))) for axis in axes)
    region = tuple((int(own[0]), int(own[-1]) + 1) for own in held)
    return replace(Marked(**vars(scan), region=region), notes=notes)


def window(scan: Marked, margin: float) -> Bounds:
    """The region, with `margin` times its longest side around it, as far as the scan goes."""
    steps = scan.spacing or [1.0] * len(scan.region)
    more = margin * max((b - a) * step for (a, b), step in zip(scan.region, steps, strict=True))
    return tuple(
        (max(0, start - round(more / step)), min(side, stop + round(more / step)))
        for (start, stop), step, side in zip(scan.region, steps, grid(scan), strict=True)
    )


def grid(scan: Scan) -> tuple[int, ...]:
    return scan.pixels.shape if scan.is_volume else scan.pixels.shape[1:3]


def _in_box(path: Path, box: Bounds, scan: Scan) -> NDArray[np.bool_]:
    if scan.is_volume and scan.format == "DICOM":
        raise InputError(
            f"{path} is a DICOM volume, whose slices viewers number in either direction, so a box "
            "is ambiguous. Give it a mask, with region.by=mask."
        )
    inside = np.zeros(grid(scan), bool)
    view = in_file_order(scan, inside) if scan.is_volume else inside.T
    if len(box) != view.ndim or any(b > n for (_, b), n in zip(box, view.shape, strict=True)):
        whole = _as_text((0, side) for side in view.shape)
        raise InputError(
            f"The box {_as_text(box)} does not fit {path}, all of which is {whole}. Correct it."
        )
    view[tuple(slice(*ends) for ends in box)] = True
    return inside


def _as_text(box: Iterable[tuple[int, int]]) -> str:
    return " ".join(f"{axis}={a}:{b}" for axis, (a, b) in zip("xyz", box, strict=False))


def _in_mask(
    root: Path, case: Case, crop: Crop, scan: Scan, settings: ImageSettings
) -> tuple[NDArray[np.bool_], list[str]]:
    """And the values that make it up, unless the site has named them.

    Each mask is read by itself, so that no other patient's bears on it, and `predict` needs one.
    """
    chosen, blank = _chosen(crop), _values(crop, background=True)

    def counts(value: str) -> bool:
        return value in chosen if chosen else value not in blank

    if file := segments_file(root / case.mask):
        inside, values = np.zeros(grid(scan), bool), []
        for value, own in read_segments(file, root, case, settings, scan):
            if counts(value):
                inside |= own
                values.append(value)
        return inside, [] if chosen else values
    drawing = read_drawing(root, case, settings, scan)
    found = values_of(root, case, drawing)
    if (outer := found.layout.outer or BLACK) != BLACK and not {outer, BLACK} & blank:
        raise InputError(
            f"The background of the mask {root / case.mask} is in doubt: {outer} fills its edge. "
            f"Name it under [structures] in federation.toml, as in {BACKGROUND} = 0."
        )
    if outer == BLACK or outer not in blank:
        blank.add(BLACK)
    codes = cut_at_half(drawing.pixels.max(-1)) if found.soft else codes_of(drawing.pixels)
    values = sorted(filter(counts, found.layout.values))
    return np.isin(codes, [*map(code_of, values)]), [] if chosen else values


def _chosen(crop: Crop) -> set[str]:
    """A segment that is called as its structure is need not be listed."""
    names = {value_for(name) for name, _ in crop.structures if tidy_label(name) != BACKGROUND}
    return names | _values(crop, background=False)


def _values(crop: Crop, *, background: bool) -> set[str]:
    return {
        spelt_value(value)
        for name, values in crop.structures
        if (tidy_label(name) == BACKGROUND) == background
        for value in values
    }
