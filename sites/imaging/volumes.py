"""What the volumes' readers share: the choice among volumes, the turn to RAS, undefined values."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedsim.errors import InputError
from sites.imaging.guard import load
from sites.imaging.scan import Scan, Unfit

LPS = (-1.0, -1.0, 1.0)
"""The signs that turn the coordinates of DICOM and ITK into RAS."""


def choose_volume(path: Path, count: int, volume: int | None) -> int:
    if count == 1:
        return 0
    if volume is not None and 0 <= volume < count:
        return volume
    problem = "" if volume is None else f", so there is no volume {volume}"
    raise InputError(
        f"{path} is 4D: it holds {count} volumes (times, echoes or duplicates){problem}. "
        f"Choose one with --set image.volume=N, from 0 to {count - 1}."
    )


def to_ras(scan: Scan, axes: NDArray[np.float64]) -> Scan:
    """Swap and flip, without resampling, so that indices grow to right, anterior and superior.

    Column i of the 3 x 3 `axes` is one step along axis i of the voxels, in RAS millimetres.
    """
    load("nibabel")
    from nibabel.orientations import apply_orientation

    turn = nearest_axes(axes)
    spacing = np.linalg.norm(axes, axis=0)[np.argsort(turn[:, 0])]
    return replace(
        scan,
        pixels=np.ascontiguousarray(apply_orientation(scan.pixels, turn)),
        padding=None if scan.padding is None else apply_orientation(scan.padding, turn),
        spacing=tuple(spacing.tolist()),
    )


def nearest_axes(axes: NDArray[np.float64]) -> NDArray[np.float64]:
    """For each column of `axes`, the nearest RAS axis (0 to 2) and the direction (1 or -1)."""
    load("nibabel")
    from nibabel.orientations import io_orientation

    affine = np.eye(4)
    affine[:3, :3] = axes
    return np.asarray(io_orientation(affine), dtype=np.float64)


def affine_of(volume: Scan) -> NDArray[np.float64]:
    assert volume.affine is not None
    return volume.affine


def in_file_order(scan: Scan, voxels: NDArray[Any] | None = None) -> NDArray[Any]:
    """A volume's voxels, or others on its grid, as NIfTI stores them: `to_ras` undone."""
    voxels = scan.pixels if voxels is None else voxels
    turn = nearest_axes(affine_of(scan)[:3, :3])
    backwards = tuple(axis for axis, direction in turn.astype(int) if direction < 0)
    return np.flip(voxels, backwards).transpose(turn[:, 0].astype(int))


def is_flat(scan: Scan) -> bool:
    """Whether it is a picture in a format for volumes."""
    return scan.is_volume and 1 in scan.pixels.shape


def is_unplaced(scan: Scan) -> bool:
    """Programs that know no orientation write none, or an affine that only scales."""
    scale = np.diag(affine_of(scan))
    only_scales = scale.min() > 0 and np.array_equal(affine_of(scan), np.diag(scale))
    return only_scales or any(isinstance(note, Unfit) for note in scan.notes)


def as_picture(scan: Scan) -> Scan:
    """A flat volume as a DICOM viewer shows that plane.

    Where the file does not say how it lies, its first index is the column and its second the row.
    """
    assert scan.spacing is not None
    flat = 2 - scan.pixels.shape[::-1].index(1)
    steps = [step for axis, step in enumerate(scan.spacing) if axis != flat]

    def turned(voxels: NDArray[Any]) -> NDArray[Any]:
        if is_unplaced(scan):
            plane = in_file_order(scan, voxels).take(0, flat)
        else:
            plane = np.flip(voxels.take(0, flat))
        return np.ascontiguousarray(plane.T)[None, :, :, None]

    return replace(
        scan,
        pixels=turned(scan.pixels),
        padding=None if scan.padding is None else turned(scan.padding),
        spacing=tuple(reversed(steps)),
        notes=tuple(note for note in scan.notes if not isinstance(note, Unfit)),
    )


def zero_undefined(
    values: NDArray[np.float32], unit: str
) -> tuple[NDArray[np.bool_] | None, list[str]]:
    """Set NaN and infinity to 0 in place. Returns where they were and a note, if there were any."""
    undefined = ~np.isfinite(values)
    if not (count := np.count_nonzero(undefined)):
        return None, []
    values[undefined] = 0
    return undefined, [f"{count} {unit} are NaN or infinite, and were set to 0."]
