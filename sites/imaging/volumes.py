"""What DICOM and NIfTI share: the choice among volumes, the turn to RAS, and undefined values."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedsim.errors import InputError
from sites.imaging.libraries import load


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


def to_ras(
    voxels: NDArray[np.float32], axes: NDArray[np.float64]
) -> tuple[NDArray[np.float32], tuple[float, ...]]:
    """Swap and flip, without resampling, so that indices grow to right, anterior and superior.

    Column i of the 3 x 3 `axes` is one step along axis i of `voxels`, in RAS millimetres.
    Returns the voxels and their spacing.
    """
    load("nibabel")
    from nibabel.orientations import apply_orientation

    turn = nearest_axes(axes)
    spacing = np.linalg.norm(axes, axis=0)[np.argsort(turn[:, 0])]
    return np.ascontiguousarray(apply_orientation(voxels, turn)), tuple(spacing.tolist())


def nearest_axes(axes: NDArray[np.float64]) -> NDArray[np.float64]:
    """For each column of `axes`, the nearest RAS axis (0 to 2) and the direction (1 or -1)."""
    load("nibabel")
    from nibabel.orientations import io_orientation

    affine = np.eye(4)
    affine[:3, :3] = axes
    return np.asarray(io_orientation(affine), dtype=np.float64)


def zero_undefined(values: NDArray[np.float32], unit: str) -> list[str]:
    """Set NaN and infinity to 0 in place. Returns a note if there were any."""
    undefined = ~np.isfinite(values)
    if not (count := np.count_nonzero(undefined)):
        return []
    values[undefined] = 0
    return [f"{count} {unit} are NaN or infinite, and were set to 0."]
