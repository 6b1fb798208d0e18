"""What the two formats share: the limits, the file with the voxels, and the turn into a scan."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedsim.errors import InputError
from sites.imaging.formats import TextHeader
from sites.imaging.limits import check_size, make_room
from sites.imaging.scan import Scan, Unfit
from sites.imaging.volumes import choose_volume, to_ras, zero_undefined

_NO_ORIENTATION = Unfit(
    "The file states no orientation, so left and right may be swapped. "
    "Convert it from the original again, with its directions in the patient."
)


@dataclass(frozen=True, eq=False)
class Stored:
    path: Path
    format: str
    voxels: NDArray[Any]
    """[x, y, z, volumes], in the file's own order and type."""
    affine: NDArray[np.float64]
    """From those indices to RAS millimetres."""
    is_oriented: bool
    """A picture need not be: its first index is always the column."""

    def scan(self, volume: int | None) -> Scan:
        return self.scan_of(self.voxels[..., choose_volume(self.path, self.volumes, volume)])

    def scan_of(self, voxels: NDArray[Any]) -> Scan:
        """`voxels` [x, y, z] lie on the file's grid."""
        pixels = voxels.astype(np.float32)
        padding, undefined = zero_undefined(pixels, "voxels")
        scan = Scan(
            pixels=pixels,
            affine=self.affine,
            volumes=self.volumes,
            padding=padding,
            is_8_bit=voxels.dtype == np.uint8,
            format=self.format,
            notes=(*[_NO_ORIENTATION] * (not self.is_oriented and pixels.shape[2] > 1), *undefined),
        )
        return to_ras(scan, self.affine[:3, :3])

    @property
    def volumes(self) -> int:
        return int(self.voxels.shape[3])


def admitted_shape(path: Path, sides: Sequence[int], volumes: int) -> tuple[int, int, int, int]:
    """Of `Stored.voxels`, once it is known to be within the limits. All volumes are decoded."""
    if len(sides) < 2:
        raise InputError(f"{path} is not a volume: it has no extent in space. Leave it out.")
    x, y, z = (*sides, 1)[:3]
    check_size(path, x, y, z, volumes)
    make_room(path, math.prod((x, y, z, volumes)))
    return x, y, z, volumes


def voxel_file(path: Path, header: TextHeader) -> tuple[Path, int]:
    """With the place at which the voxels start in it."""
    if header.data_file is None:
        return path, header.size
    if (file := header.beside(path)) is None:
        raise InputError(
            f"{path} is only a header, and needs one file of voxels in the same folder. It names "
            f"'{header.data_file}'. Put that file beside it, or save both as one .nrrd or .mha."
        )
    return file, 0


def to_affine(
    path: Path, steps: ArrayLike, origin: ArrayLike, scale: ArrayLike
) -> NDArray[np.float64]:
    """Each row of `steps` is the move along one axis. `scale` leads from there to RAS in mm."""
    moves, start, affine = np.array(steps)[:3, :3], np.array(origin)[:3], np.eye(4)
    affine[: moves.shape[1], : len(moves)] = moves.T
    affine[: len(start), 3] = start
    if len(moves) == 2 and (area := np.linalg.norm(normal := np.cross(*affine[:3, :2].T))):
        affine[:3, 2] = normal / area
    affine[:3] *= np.reshape(scale, (3, 1))
    if not np.isfinite(affine).all() or np.linalg.det(affine) == 0:
        raise InputError(
            f"{path} is damaged: its directions or spacings give no grid. "
            "Convert it from the original again."
        )
    return affine
