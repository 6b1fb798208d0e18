"""Lay a mask on its image's grid, by what their headers say."""

from itertools import product

import numpy as np
from numpy.typing import NDArray

from sites.imaging import Scan
from sites.imaging.volumes import (
    affine_of,
    as_picture,
    in_file_order,
    is_flat,
    is_unplaced,
    nearest_axes,
    to_ras,
)

# Within half a voxel, the nearest voxel is still the same one.
HALF_A_VOXEL = 0.501
_SAME_MM = 0.05


class MisfitError(Exception):
    """Says how the mask differs from its image."""


def on_volume(mask: Scan, image: Scan) -> NDArray[np.float32]:
    """The mask's voxels [x, y, z]. One that was cropped or padded is put back in its place."""
    shape, target = np.array(mask.pixels.shape), np.array(image.pixels.shape)
    same_size = np.array_equal(shape, target)
    if not mask.is_volume:
        raise other_size(mask.pixels.shape[1:3], image.pixels.shape)
    if same_size and _lacks_only_the_tilt(mask, image):
        return mask.pixels
    ours, theirs = turned_affine(mask), turned_affine(image)
    corners = np.array(list(product(*((0, side - 1) for side in shape))))
    into = np.linalg.solve(theirs, ours)
    moves = corners @ into[:3, :3].T + into[:3, 3] - corners
    offset = np.rint(moves.mean(0)).astype(int)
    if np.abs(moves - offset).max() > HALF_A_VOXEL or (same_size and offset.any()):
        raise _difference(mask, image, moves)
    if same_size:
        return mask.pixels
    # Whoever cuts an array and keeps its header, or writes none, has not said where the cut was.
    if not _origin(mask).any() or np.allclose(_origin(mask), _origin(image), atol=_SAME_MM):
        raise other_size(mask.pixels.shape, image.pixels.shape)
    start, stop = offset.clip(0, target), (offset + shape).clip(0, target)
    inside = mask.pixels[tuple(map(slice, start - offset, stop - offset))]
    if (start == stop).any() or np.count_nonzero(inside) < np.count_nonzero(mask.pixels):
        raise MisfitError("its header puts what it outlines outside the image")
    placed = np.zeros(image.pixels.shape, np.float32)
    placed[tuple(map(slice, start, stop))] = inside
    return placed


def on_picture(mask: Scan, image: Scan) -> NDArray[np.float32]:
    """The mask as [frames, rows, columns, channels]. Its frames are not counted here."""
    pixels = _as_frames(mask, image)[..., None] if mask.is_volume else mask.pixels
    if pixels.shape[1:3] != image.pixels.shape[1:3]:
        raise other_size(pixels.shape[1:3], image.pixels.shape[1:3])
    planes = [plane for plane in (mask.plane, image.plane) if plane is not None]
    if len(planes) == 2 and np.ptp(planes, axis=0).max() > _SAME_MM:
        raise MisfitError("its header gives it another place in the patient")
    return pixels


def _as_frames(mask: Scan, image: Scan) -> NDArray[np.float32]:
    """A picture's mask in a NIfTI file, as ITK's editors and nibabel write them."""
    stored, (rows, columns) = in_file_order(mask), image.pixels.shape[1:3]
    if is_unplaced(mask):
        if stored.shape[:2] == (columns, rows) == (rows, columns):
            raise MisfitError(
                "it is square and its header gives no orientation, so its rows cannot be told "
                "from its columns, as they could in a PNG"
            )
        return np.moveaxis(stored, 2, 0) if stored.shape[:2] == (rows, columns) else stored.T
    if not is_flat(mask):
        if np.diag(affine_of(mask))[:2].max() >= 0:
            raise MisfitError("it is a volume and the image is not")
        return stored.T
    if image.plane is None:
        return as_picture(mask).pixels[..., 0]
    plane = image.plane.copy()
    if not _origin(mask).any():  # An editor that took the image for a mere picture.
        plane[:3, 3] = 0
    grid = grid_of(image, plane)
    return in_file_order(grid, on_volume(mask, grid)).T


def grid_of(picture: Scan, plane: NDArray[np.float64]) -> Scan:
    """An empty volume of one slice, whose file order is column, row."""
    rows, columns = picture.pixels.shape[1:3]
    grid = Scan(pixels=np.zeros((columns, rows, 1), np.float32), affine=plane)
    return to_ras(grid, plane[:3, :3])


def _origin(scan: Scan) -> NDArray[np.float64]:
    return affine_of(scan)[:3, 3]


def turned_affine(scan: Scan) -> NDArray[np.float64]:
    """From the indices of `scan.pixels`, which are turned to RAS, to millimetres."""
    from nibabel.orientations import inv_ornt_aff

    turn = nearest_axes(affine_of(scan)[:3, :3])
    return np.asarray(affine_of(scan) @ inv_ornt_aff(turn, in_file_order(scan).shape))


def _lacks_only_the_tilt(mask: Scan, image: Scan) -> bool:
    """Editors stack a tilted gantry's slices straight, from the same first slice."""
    axes = affine_of(image)[:3, :3]
    row, column, step = (axes / np.linalg.norm(axes, axis=0)).T
    first_slices = np.delete([affine_of(mask), affine_of(image)], 2, axis=2)
    return bool(
        max(abs(step @ row), abs(step @ column)) > 0.01
        and np.ptp(first_slices, axis=0).max() < _SAME_MM
        and step @ affine_of(mask)[:3, 2] > 0
    )


def _difference(mask: Scan, image: Scan, moves: NDArray[np.float64]) -> MisfitError:
    """`moves` [corners, 3] lead from the mask's corners to their places, in the image's voxels."""
    if mask.pixels.shape != image.pixels.shape:
        return other_size(mask.pixels.shape, image.pixels.shape)
    ours, theirs = np.array(mask.spacing), np.array(image.spacing)
    if (np.abs(ours / theirs - 1) * (np.array(mask.pixels.shape) - 1)).max() > HALF_A_VOXEL:
        return MisfitError(f"its voxels are {_show(ours)} mm and the image's {_show(theirs)}")
    turns = [nearest_axes(affine[:3, :3]) for affine in (affine_of(mask), affine_of(image))]
    if np.ptp(moves, axis=0).max() > HALF_A_VOXEL or not np.array_equal(turns[0], turns[1]):
        return MisfitError("its header gives it another orientation and another place in space")
    apart = np.linalg.norm(moves.mean(0) * theirs)
    return MisfitError(f"its header gives it another origin, {apart:.3g} mm from the image's")


def other_size(mask: tuple[int, ...], image: tuple[int, ...]) -> MisfitError:
    return MisfitError(f"it is {_show(np.array(mask))} and the image {_show(np.array(image))}")


def _show(numbers: NDArray[np.float64]) -> str:
    return " x ".join(f"{number:g}" for number in numbers)
