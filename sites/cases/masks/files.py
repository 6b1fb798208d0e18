"""Read what was drawn in a mask's file, which is not always what a viewer shows of it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from fedsim.errors import InputError
from fedsim.settings.sections import ImageSettings
from sites.cases.intensities import frame_index
from sites.cases.masks.placing import MisfitError, on_picture, on_volume
from sites.catalogue.case import Case
from sites.imaging import Scan, read_scan
from sites.imaging.guard import reading
from sites.imaging.volumes import as_picture

COLOURED = 1 << 24
"""Whole numbers stay below this, so that colours can be numbered from it."""
_KEY_FRAMES = 2


class Drawing(NamedTuple):
    pixels: NDArray[np.float32]
    """Whole numbers on the image's grid: [rows, columns, 1 or 3], or [x, y, z, 1]."""
    format: str
    is_8_bit: bool
    """Whether it is an ordinary picture."""
    first_channel: int | None
    """If each structure had a channel: the first one's value, which is 0 if they fill the mask."""
    needs_image: bool
    """Whether it cannot be read again without its image."""


def read_drawing(root: Path, case: Case, settings: ImageSettings, image: Scan | None) -> Drawing:
    """Without `image`, it is taken as it lies."""
    path = root / case.mask
    file = _read(path, 0)
    with fitting(root, case):
        if file.volumes > 1:
            mask, first = _of_volumes(path, file, settings, image.volumes if image else 1)
        else:
            mask, first = _with_transparency(path, file)
        pixels = mask.pixels if image is None else placed(mask, root / case.file, image, settings)
        if image and not image.is_volume and len(pixels) not in (1, image.frames):
            pixels, first = _of_frames(pixels, image.frames), 0
    return Drawing(
        pixels[..., None] if pixels.ndim == 3 else standing(path, pixels, settings),
        file.format,
        file.display_range == (0, 255),
        first,
        needs_image=file.volumes > 1 or pixels is not mask.pixels,
    )


@contextmanager
def fitting(root: Path, case: Case) -> Iterator[None]:
    """Inside, a misfit is an `InputError` that names both files."""
    try:
        yield
    except MisfitError as error:
        raise InputError(
            f"The mask {root / case.mask} does not fit {root / case.file}: {error}. "
            "Export it on the image's grid, with the image's header."
        ) from None


def _read(path: Path, volume: int | None) -> Scan:
    scan = read_scan(path, volume=volume, use_window=False)
    values = scan.measured
    whole = np.rint(values)
    # A NIfTI file that stores labels in steps finer than 1 misses each by up to half a step.
    tolerance = 0.01 + (scan.step / 2 if scan.step < 1 else 0)
    if np.abs(values - whole).max() > tolerance or not 0 <= whole.min() <= whole.max() < COLOURED:
        raise InputError(
            f"{path} holds fractions or negative values, so it is no mask. Save it with one whole "
            "number for each structure, and resize it only by nearest neighbour."
        )
    return replace(scan, pixels=whole, mirror=None)


def standing(
    path: Path, frames: NDArray[np.float32], settings: ImageSettings
) -> NDArray[np.float32]:
    """In a loop with only its key frames outlined, a blank frame is not a healthy one."""
    frame = np.asarray(frames[frame_index(len(frames), settings)])
    drawn = np.flatnonzero(np.ptp(frames, axis=(1, 2)).any(-1))
    if 0 < len(drawn) <= _KEY_FRAMES and not np.ptp(frame, axis=(0, 1)).any():
        raise InputError(
            f"{path} is drawn only in frame {' and '.join(map(str, drawn + 1))} of {len(frames)}, "
            "not in the one that stands for the loop. Save an outlined frame and its mask as "
            "pictures, or choose another image.frame."
        )
    return frame


def placed(mask: Scan, path: Path, image: Scan, settings: ImageSettings) -> NDArray[np.float32]:
    """On the grid of `image`, whose file is `path`."""
    if image.is_volume:
        return on_volume(mask, image)
    if mask.is_volume and image.affine is not None:  # It must be turned as its flat image was.
        flat = read_scan(path, volume=settings.volume)
        return as_picture(replace(flat, pixels=on_volume(mask, flat))).pixels
    return on_picture(mask, image)


def _of_volumes(
    path: Path, first: Scan, settings: ImageSettings, in_image: int
) -> tuple[Scan, int | None]:
    """A 4D mask has a channel for each structure, or else a volume for each of its image's."""
    labels = _numbered(_read(path, index).pixels for index in range(first.volumes))
    if labels is not None and labels.all():
        return replace(first, pixels=labels - 1), 0
    if labels is not None and first.volumes != in_image:
        return replace(first, pixels=labels), 1
    if settings.volume is None or in_image not in (1, first.volumes):
        raise InputError(
            f"{path} holds {first.volumes} volumes that overlap, or have several values each. "
            "A voxel can have one structure: save the mask as one volume, with a value for each."
        )
    return _read(path, settings.volume), None


def _of_frames(frames: NDArray[np.float32], in_image: int) -> NDArray[np.float32]:
    """Frames that fill a picture between them are its channels."""
    labels = _numbered(frames) if in_image == 1 else None
    if labels is None or not labels.all():
        raise MisfitError(f"it has {len(frames)} frames and the image {in_image}")
    return labels[None] - 1


def _numbered(channels: Iterable[NDArray[np.float32]]) -> NDArray[np.float32] | None:
    """The channel that is on at each place, from 1. None if they overlap or are not two-valued."""
    labels = None
    for number, channel in enumerate(channels, start=1):
        labels, on = np.zeros(channel.shape, np.float32) if labels is None else labels, channel > 0
        if labels[on].any() or (channel[on] != channel.max()).any():
            return None
        labels[on] = number
    return labels


def _with_transparency(path: Path, mask: Scan) -> tuple[Scan, int | None]:
    """`mask` was laid over black, which loses what is drawn in black, or in alpha alone."""
    if mask.format not in ("PNG", "TIFF") or mask.frames > 1 or (rgba := _rgba(path)) is None:
        return mask, None
    colours, alpha = rgba[..., :3], rgba[..., 3]
    if alpha.all():
        return mask, None
    if mask.pixels.any():
        black = (alpha == 255) & ~colours.any(-1)
        if black.any() and not rim(black).any():
            raise InputError(
                f"{path} is drawn both in black and in colour on a transparent ground, so black "
                "may be a structure or background. Draw it without black."
            )
        return mask, None
    labels = _numbered(np.moveaxis(rgba, -1, 0))
    if labels is not None and labels.all() and colours[..., 0].any():
        return replace(mask, pixels=labels[None, ..., None] - 1), 0
    if np.ptp(colours[alpha == 0], axis=0).any():
        raise InputError(
            f"{path} has a drawing in its transparent part, which may be meant or erased. "
            "Save it without transparency, with one value for each structure."
        )
    return replace(mask, pixels=alpha[None, ..., None]), None


def _rgba(path: Path) -> NDArray[np.float32] | None:
    """Of a picture with transparency. Some TIFF files that are read otherwise are beyond Pillow."""
    with (
        reading(path),
        suppress(UnidentifiedImageError, SyntaxError, ValueError),
        path.open("rb") as file,
        Image.open(file) as stored,
    ):
        if stored.has_transparency_data and not stored.mode.startswith("I"):
            return np.asarray(ImageOps.exif_transpose(stored).convert("RGBA"), np.float32)
    return None


def rim(array: NDArray[Any]) -> NDArray[Any]:
    """The values along its edges or faces. An axis that is all edge has none."""
    axes = [axis for axis, side in enumerate(array.shape) if side > 2] or [0]
    return np.concatenate([array.take([0, -1], axis).ravel() for axis in axes])
