"""Which of a scan's values become black and white, by one rule for every format."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from fedsim.settings.sections import ImageSettings
from sites.imaging import Scan


def standing(scan: Scan, settings: ImageSettings) -> Scan:
    """The frame that stands for a cine loop, or all of those whose mean does."""
    return scan if settings.frame == "mean" else frame_of(scan, frame_index(scan.frames, settings))


def frame_of(scan: Scan, index: int) -> Scan:
    """Without a copy. A volume is its own one frame."""
    if scan.frames == 1:
        return scan
    cut = slice(index, index + 1)
    padding = None if scan.padding is None else scan.padding[cut]
    return replace(scan, pixels=scan.pixels[cut], padding=padding)


def frame_index(frames: int, settings: ImageSettings) -> int:
    """Of the frame that stands for a loop. The middle serves for a mean, which masks have not."""
    return {"first": 0, "last": frames - 1}.get(settings.frame, frames // 2)


_SOFT_TISSUE = (40.0, 400.0)
_DENSE, _NARROW = 700, 30
"""Hounsfield units: above the first there is only bone, and noise alone spans the second."""
_BYTE = (0.0, 255.0)
_LOWEST_INT16 = -32768
"""The usual padding. A converter keeps it, and drops the attribute that declares it."""

Scaling = Literal["fixed", "window", "percentiles", "unknown"]
"""What sets black and white. "unknown" is percentiles for want of knowing whether it is CT."""


def brightness(scan: Scan, settings: ImageSettings) -> NDArray[np.float32]:
    """Values from 0 to 1 at the scan's own size: rows x columns x channels, or x, y, z."""
    shown = standing(scan, settings)
    pixels, padding = shown.pixels, _padding(shown, settings)
    if not scan.is_volume:
        pixels = pixels.mean(0) if settings.frame == "mean" else pixels[0]
        padding = None if padding is None else np.asarray(padding.any(0))
    black, white = _fixed_range(scan, settings) or _percentiles(pixels, padding, settings)
    scaled = pixels - black  # The one copy of what may be a very large picture.
    scaled /= (white - black) or 1
    if padding is not None:
        scaled[padding] = 0
    return np.clip(scaled, 0, 1, out=scaled)


def scaling(scan: Scan, settings: ImageSettings) -> Scaling:
    """From version 2 this goes by the values, so that the file's format makes no difference."""
    if scan.display_range is not None:
        return "fixed"
    by_values = settings.version > 1
    modality = "" if by_values and scan.modality == "OT" else scan.modality
    stated = (settings.modality or "").upper()
    if by_values and scan.is_8_bit:
        return "percentiles" if scan.is_volume else "fixed"
    # NIfTI and TIFF do not say whether they hold Hounsfield units. A window given says so.
    if stated in ("", "CT") and (modality or ("CT" if settings.window else stated)) == "CT":
        return "window"
    if by_values and not scan.is_volume and _fits_a_byte(standing(scan, settings), settings):
        return "fixed"
    return "percentiles" if modality or stated else "unknown"


def unmet_window(scan: Scan, settings: ImageSettings) -> tuple[float, float] | None:
    """The file's own CT window, if the default one would hide most of what it is meant to show."""
    if settings.window or not scan.own_window or scaling(scan, settings) != "window":
        return None
    (centre, width), (usual, span) = scan.own_window, _SOFT_TISSUE
    shared = min(centre + width / 2, usual + span / 2) - max(centre - width / 2, usual - span / 2)
    return scan.own_window if 2 * shared < width and settings.version > 1 else None


def lacks_hounsfield_units(scan: Scan, settings: ImageSettings) -> bool:
    """Whether a file that is only taken for CT holds shifted or standardised values."""
    if scan.modality == "CT" or scaling(scan, settings) != "window":
        return False
    values, (centre, width) = scan.measured, settings.window or _SOFT_TISSUE
    shifted = values.min() >= 0 and (values > max(_DENSE, centre + width / 2)).mean() > 0.2
    return bool(shifted or (np.ptp(values) < _NARROW and (values % 1).any()))


def each_frame(scan: Scan, settings: ImageSettings) -> Iterator[tuple[int, Scan]]:
    """The frames that show something, by their place from 0, uncopied. A volume is one frame."""
    for index in range(scan.frames):
        if not is_blank(frame := frame_of(scan, index), settings):
            yield index, frame


def is_blank(scan: Scan, settings: ImageSettings) -> bool:
    """Whether what stands for the scan would reach the model as one flat colour."""
    scan = standing(scan, settings)
    pixels = scan.pixels
    if scaling(scan, settings) == "window" and (ends := _fixed_range(scan, settings)):
        return not max(ends[0], pixels.min()) < min(ends[1], pixels.max())
    planes = pixels[None] if scan.is_volume else pixels
    # Row by row, so that the first row with anything in it settles the matter.
    return all(
        (row == (plane.flat[0] if scan.is_volume else plane[0, 0])).all()
        for plane in planes
        for row in plane
    )


def _fixed_range(scan: Scan, settings: ImageSettings) -> tuple[float, float] | None:
    """The values of `pixels` that become black and white; None where percentiles decide."""
    if scan.display_range is not None:
        return scan.display_range if settings.version > 1 else _BYTE
    centre, width = settings.window or _SOFT_TISSUE
    ranges = {"fixed": _BYTE, "window": (centre - width / 2, centre + width / 2)}
    ends = ranges.get(scaling(scan, settings))
    if ends is None or scan.mirror is None or settings.version == 1:
        return ends
    return scan.mirror - ends[1], scan.mirror - ends[0]


def _padding(scan: Scan, settings: ImageSettings) -> NDArray[np.bool_] | None:
    if settings.version == 1:
        return None
    if scan.padding is not None or scan.display_range is not None:
        return scan.padding
    values = scan.measured
    return np.asarray(values == _LOWEST_INT16) if values.min() == _LOWEST_INT16 else None


def _fits_a_byte(scan: Scan, settings: ImageSettings) -> bool:
    padding = _padding(scan, settings)
    values = scan.measured if padding is None else scan.measured[~padding]
    inside = values.min(initial=0) >= _BYTE[0] and values.max(initial=0) <= _BYTE[1]
    return bool(inside) and np.array_equal(values, values.astype(np.uint8))


def _percentiles(
    pixels: NDArray[np.float32], padding: NDArray[np.bool_] | None, settings: ImageSettings
) -> tuple[float, float]:
    values = pixels if padding is None or padding.all() else pixels[~padding]
    black, white = map(float, np.percentile(values, settings.percentiles))
    if black < white:
        return black, white
    # Where nearly all is background, the percentiles meet and would wipe out the rest.
    values = values if values.min() < values.max() else pixels
    return float(values.min()), float(values.max())
