"""Masks and overlays as files, in a folder that mirrors the inputs."""

import gzip
import os
from collections.abc import Callable, Sequence
from io import BytesIO
from itertools import takewhile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fedsim.errors import InputError
from fedsim.io.files import write_atomically
from sites.catalogue.case import Case
from sites.imaging import Scan
from sites.imaging.dicom.files import open_header, text
from sites.imaging.guard import load, reading
from sites.imaging.volumes import in_file_order
from sites.inference.inputs import ATTENTION_SUFFIX
from sites.inference.predict.pictures import png, structure_colour
from sites.inference.predict.seg import seg_of


class OutputFolder:
    """A file is named for its input's whole name, and never replaces one with other content."""

    def __init__(self, folder: Path, cases: Sequence[Case]) -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(
                f"Cannot make the folder {folder}: {error.strerror}. Name another."
            ) from error
        self._folder = folder
        levels = zip(*(_parts(case)[:-1] for case in cases), strict=False)
        self._shared = len([*takewhile(lambda names: len(set(names)) == 1, levels)])

    def write_attention(self, case: Case, picture: Image.Image) -> Path:
        return self._write(case, ATTENTION_SUFFIX, png(picture))

    def write_mask(self, case: Case, scan: Scan, mask: NDArray[np.uint8]) -> Path:
        if scan.is_volume:
            return self._write(case, ".mask.nii.gz", _nifti(scan, mask))
        if mask.ndim == 2:
            return self._write(case, ".mask.png", png(_coloured(mask)))
        file, (first, *rest) = BytesIO(), map(_coloured, mask)
        first.save(file, "TIFF", save_all=True, append_images=rest, compression="packbits")
        return self._write(case, ".mask.tif", file.getvalue())

    def write_seg(
        self, case: Case, scan: Scan, mask: NDArray[np.uint8], structures: Sequence[str]
    ) -> Path:
        """Raises `NoSegError`. A SEG says when it was made, so an equal one is known by its UID."""
        uid, content = seg_of(scan, mask, structures)

        def is_same(path: Path) -> bool:
            with reading(path):
                return text(open_header(path), "SOPInstanceUID") == uid

        return self._write(case, ".seg.dcm", content, is_same)

    def _write(
        self, case: Case, suffix: str, content: bytes, is_same: Callable[[Path], bool] | None = None
    ) -> Path:
        *folders, name = _parts(case)[self._shared :]
        path = self._folder.joinpath(*folders, name + suffix)
        try:
            # It may have been corrected by hand, or belong to another patient's image of this name.
            if not os.path.lexists(path):
                write_atomically(path, content, durable=False)
            elif not (is_same(path) if is_same else path.read_bytes() == content):
                raise InputError(
                    f"{path} exists already, with other content. Remove it, or name another folder."
                )
        except OSError as error:
            raise InputError(
                f"Cannot write {path}: {error.strerror}. Name another folder, or rename the image."
            ) from error
        return path


def _parts(case: Case) -> list[str]:
    """Of the absolute path, with no root, and with '..' worked out but links left as named."""
    path = Path(os.path.normpath(Path(case.file).absolute()))
    return [path.drive.strip(":\\"), *path.parts[1:]]


def _coloured(mask: NDArray[np.uint8]) -> Image.Image:
    """With a palette the values stay 0, 1, 2, and still show in a viewer."""
    picture = Image.fromarray(mask)
    colours = [(0, 0, 0), *map(structure_colour, range(1, 256))]
    picture.putpalette([round(255 * part) for colour in colours for part in colour])
    return picture


def _nifti(scan: Scan, mask: NDArray[np.uint8]) -> bytes:
    """On the image's own grid: the same voxel order and place in space."""
    load("nibabel")
    from nibabel.nifti1 import Nifti1Image

    image = Nifti1Image(in_file_order(scan, mask), scan.affine)
    image.header.set_xyzt_units("mm")
    return gzip.compress(image.to_bytes(), mtime=0)
