"""Images that a program holds in memory, and masks that it wants there.

Each image is saved without loss and read as any file is, so that both get the same answer.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, ImageSequence

from fedsim.errors import InputError
from sites.imaging.guard import load
from sites.inference.trained import TrainedModel

_MOST_CHANNELS = 4
_IN_PNG = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")


class Placement(NamedTuple):
    """Of a volume's voxels in the patient: by `spacing` and `axes`, or by `affine`."""

    spacing: Sequence[float] | None = None
    axes: str | None = None
    affine: Any = None


def is_image(value: object) -> bool:
    """Whether it is pixels. A column of paths has one dimension."""
    return isinstance(value, Image.Image) or getattr(value, "ndim", 0) > 1


def gives_masks(model: TrainedModel, images: Sequence[object]) -> bool:
    """Unasked: for images in memory, whose masks have no place among files."""
    return model.task.has_masks and any(map(is_image, images))


def save(image: Any, stem: Path, place: Placement, *, as_volume: bool) -> Path:
    """Raises InputError for what could be read in more than one way."""
    if not as_volume and any(each is not None for each in place):
        raise InputError("This model reads 2D images. Leave out spacing, axes and affine.")
    if isinstance(image, Image.Image):
        return _save_picture(image, stem)
    values = _as_array(image)
    if values.dtype.kind not in "iuf":
        raise InputError(
            f"{stem.name} holds {values.dtype}, and no pixel values. Give an array of numbers, or "
            "a list of paths."
        )
    if values.dtype.kind == "f":
        values = values.astype(np.float32)
    return _save_volume(values, stem, place) if as_volume else _save_array(values, stem)


def save_mask(mask: Any, stem: Path, place: Placement, *, as_volume: bool) -> Path:
    """All that is not 0 counts."""
    values = _as_array(ImageOps.exif_transpose(mask) if isinstance(mask, Image.Image) else mask)
    if values.dtype.kind not in "biuf" or (values.dtype.kind == "f" and (values % 1).any()):
        raise InputError(f"{stem.name} does not hold whole numbers. Give it as `mask > 0.5`.")
    if values.ndim != 2 + as_volume:
        raise InputError(
            f"{stem.name} has the shape {values.shape}. Give one value for each pixel."
        )
    return save((values != 0).astype(np.uint8) * 255, stem, place, as_volume=as_volume)


def read_mask(file: Path) -> NDArray[np.uint8]:
    """As `OutputFolder` wrote it: on its image's own grid, and a loop's frames first."""
    if file.suffix == ".gz":
        load("nibabel")
        from nibabel.nifti1 import Nifti1Image

        return np.asarray(Nifti1Image.from_filename(file).dataobj).astype(np.uint8)
    with Image.open(file) as stored:
        frames = np.stack([np.array(frame) for frame in ImageSequence.Iterator(stored)])
    return frames[0] if file.suffix == ".png" else frames


def _as_array(image: Any) -> NDArray[Any]:
    return np.asarray(image.detach().cpu() if hasattr(image, "detach") else image)


def _save_picture(picture: Image.Image, stem: Path) -> Path:
    if picture.format != "MPO" and getattr(picture, "n_frames", 1) > 1:
        raise InputError(
            f"{stem.name} has several frames. Give its file for all of them, or image.copy() for "
            "the current one."
        )
    picture = ImageOps.exif_transpose(picture)
    if picture.mode.startswith(("I", "F")) and picture.mode not in _IN_PNG:
        return _save_tiff(np.asarray(picture), stem)
    file = stem.with_suffix(".png")
    (picture if picture.mode in _IN_PNG else picture.convert("RGB")).save(file, compress_level=1)
    return file


def _save_array(values: NDArray[Any], stem: Path) -> Path:
    shape = values.shape
    channels = shape[2] if values.ndim == 3 else 1
    if values.ndim > 3 or channels not in (1, 3, 4) or min(shape[:2]) <= _MOST_CHANNELS:
        raise InputError(
            f"{stem.name} has the shape {shape}, and a picture is rows x columns, or rows x "
            "columns x 3 for RGB. If the channels come first, give np.moveaxis(array, 0, -1). "
            "If it is several pictures, give list(array)."
        )
    values = values.reshape(shape[:2]) if channels == 1 else values
    if values.dtype == np.uint8:
        return _save_picture(Image.fromarray(values), stem)
    is_grey = channels == 1 or bool((values[..., :3] == values[..., :1]).all())
    if values.dtype.kind == "f" and is_grey and 0 <= values.min() < values.max() <= 1:
        raise InputError(
            f"{stem.name} is grey and runs from 0 to 1, so it may be an 8-bit picture or measured "
            "values, which are scaled differently. Give (255 * array).round().astype('uint8') for "
            "the first, or PIL.Image.fromarray(array) for the second."
        )
    if channels > 1 and values.min() < 0:
        raise InputError(
            f"{stem.name} has colours below 0. Give the picture as it was before normalising: "
            "the model does that itself."
        )
    return _save_tiff(values, stem)


def _save_tiff(values: NDArray[Any], stem: Path) -> Path:
    from tifffile import imwrite

    file = stem.with_suffix(".tif")
    imwrite(file, values, photometric="rgb" if values.ndim == 3 else "minisblack")
    return file


def _save_volume(values: NDArray[Any], stem: Path, place: Placement) -> Path:
    load("nibabel")
    from nibabel.nifti1 import Nifti1Image

    if values.ndim != 3 or min(values.shape) == 1:
        raise InputError(
            f"{stem.name} has the shape {values.shape}, and this model reads volumes with three "
            "axes. If it is several volumes, give list(array)."
        )
    volume = Nifti1Image(values, _affine(place), dtype=values.dtype)
    volume.header.set_xyzt_units("mm")
    volume.to_filename(file := stem.with_suffix(".nii"))
    return file


def _affine(place: Placement) -> NDArray[np.float64]:
    spacing, axes, given = place
    if (spacing is None, axes is None) != (given is not None,) * 2:
        raise InputError(
            "An array does not say how it lies in the patient. Give spacing, in millimetres along "
            "each of its axes, and axes, such as 'RAS' if they run to the right, anterior and "
            "superior. Or give only its NIfTI affine."
        )
    affine = np.eye(4)
    try:
        if given is not None:
            affine[:] = np.asarray(given, float).reshape(4, 4)
        else:
            ends = [divmod("RLAPSI".index(letter), 2) for letter in "".join(axes or "").upper()]
            affine[:3, :3], steps = 0, np.asarray(spacing, float)
            for column, (axis, backwards), step in zip(range(3), ends, steps, strict=True):
                affine[axis, column] = max(float(step), 0) * (-1) ** backwards
        if not (np.isfinite(affine).all() and np.linalg.det(affine[:3, :3])):
            raise ValueError
    except (TypeError, ValueError):
        raise InputError(
            "Give spacing as three numbers above 0, and axes as three letters: one each of R or L, "
            "A or P, and S or I. Or give affine as a 4 x 4 matrix that has an inverse."
        ) from None
    return affine
