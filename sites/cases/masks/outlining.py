"""Draw the frames of a DICOM SEG, or the contours of an RTSTRUCT, on an image's voxels."""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from sites.cases.masks.placing import HALF_A_VOXEL, MisfitError, turned_affine
from sites.imaging import Scan
from sites.imaging.dicom.outlines import Frame, Outline

_OFF_THE_SLICE = 0.25
"""In slices. Further off, it was drawn on other slices than the image's."""
_HAIR = 0.01
_OUTSIDE = "its header puts what it outlines outside the image"


def on_grid(outlines: Iterable[Outline], grid: Scan) -> Iterator[tuple[str, NDArray[np.bool_]]]:
    """Each one's name and its voxels, in the order of `grid.pixels`, which is a volume."""
    into, shape = np.linalg.inv(turned_affine(grid)).astype(np.float64), grid.pixels.shape
    outlined = drawn = False
    for outline in outlines:
        voxels = np.zeros(shape, bool)
        for frame in outline.frames:
            _lay(frame, into, voxels)
        for corners in (each @ into[:3, :3].T + into[:3, 3] for each in outline.contours):
            if np.median(np.ptp(corners, axis=0)) > _HAIR:  # A line lies in several planes.
                _fill(corners, voxels)
                outlined = True
        drawn |= bool(voxels.any())
        yield outline.name, voxels
    if outlined and not drawn:
        raise MisfitError(_OUTSIDE)


def _lay(frame: Frame, into: NDArray[np.float64], voxels: NDArray[np.bool_]) -> None:
    """The frame may be cropped, turned or mirrored, but not resampled."""
    if frame.plane is None:
        raise MisfitError("its frames have no place in the patient")
    steps, start = (into @ frame.plane)[:3, :2], (into @ frame.plane)[:3, 3]
    whole = np.rint(steps).astype(int)
    drift = np.abs(steps - whole) @ (np.array(frame.inside.shape[::-1]) - 1)
    if (np.abs(whole).sum(0) != 1).any() or drift.max() > HALF_A_VOXEL:
        raise MisfitError("its pixels have another size or orientation than the image's")
    _slice_at(start[None, int(np.abs(whole).sum(1).argmin())])
    rows, columns = np.nonzero(frame.inside)
    places = whole @ [columns, rows] + np.rint(start).astype(int)[:, None]
    if places.min() < 0 or (places.max(1) >= voxels.shape).any():
        raise MisfitError(_OUTSIDE)
    voxels[tuple(places)] = True


def _fill(corners: NDArray[np.float64], voxels: NDArray[np.bool_]) -> None:
    """Flips the voxels whose centres lie inside, so a contour within another is a hole.

    A couch or a bolus may reach past its edge.
    """
    across = int(np.ptp(corners, axis=0).argmin())
    place = _slice_at(corners[:, across])
    if not 0 <= place < voxels.shape[across]:
        raise MisfitError(_OUTSIDE)
    plane = np.moveaxis(voxels, across, 0)[place]
    u, v = np.delete(corners, across, axis=1).T
    next_u, next_v, lines = np.roll(u, -1), np.roll(v, -1), np.arange(len(plane))[:, None]
    line, edge = np.nonzero((u <= lines) != (next_u <= lines))
    at = v[edge] + (line - u[edge]) * (next_v - v)[edge] / (next_u - u)[edge]
    crossings = np.zeros((len(plane), plane.shape[1] + 1), bool)
    np.logical_xor.at(crossings, (line, np.ceil(at).clip(0, plane.shape[1]).astype(int)), True)
    plane ^= np.logical_xor.accumulate(crossings, axis=1)[:, :-1]


def _slice_at(depths: NDArray[np.float64]) -> int:
    place = round(float(depths.mean()))
    if np.abs(depths - place).max() > _OFF_THE_SLICE:
        raise MisfitError("it was drawn between the image's slices, or at an angle to them")
    return place
