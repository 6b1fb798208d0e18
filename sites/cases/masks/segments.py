"""Masks whose structures have names and may overlap: DICOM SEG, RTSTRUCT and Slicer's .seg.nrrd."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedsim.settings.sections import ImageSettings
from sites.cases.masks.files import fitting, placed, standing
from sites.cases.masks.outlining import on_grid
from sites.cases.masks.placing import MisfitError, grid_of, other_size
from sites.catalogue.case import Case
from sites.catalogue.values.labels import tidy_label
from sites.imaging import Scan, read_scan
from sites.imaging.dicom.outlines import Outline, has_outlines, read_outlines
from sites.imaging.formats import detect_format, scan_files
from sites.imaging.guard import reading
from sites.imaging.itk import nrrd
from sites.imaging.volumes import as_picture, in_file_order

_Segments = Iterator[tuple[str, NDArray[np.bool_]]]

_NUMBERED = re.compile(r"(?:segment[ _]?)?(\d+)", re.ASCII | re.IGNORECASE)


def value_for(name: str) -> str:
    """The name in quotes. An editor's own name, such as Segment_1, says no more than its number."""
    numbered = _NUMBERED.fullmatch(name.strip())
    return str(int(numbered[1])) if numbered and int(numbered[1]) else f"'{tidy_label(name)}'"


def name_in(value: str) -> str | None:
    """None for a number or a colour."""
    return value[1:-1] if value.startswith("'") else None


def segments_file(path: Path) -> Path | None:
    """None for any other mask. Archives give each DICOM object a folder of its own."""
    with reading(path):
        if path.is_dir() and len(files := scan_files(path)) == 1:
            (path,) = files
        holds = {"DICOM": has_outlines, "NRRD": nrrd.has_segments}.get(detect_format(path) or "")
        return path if holds and holds(path) else None


def read_segments(
    file: Path, root: Path, case: Case, settings: ImageSettings, image: Scan
) -> _Segments:
    """The value of each that is drawn, and where: [rows, columns], or [x, y, z]."""
    read = _of_slicer if detect_format(file) == "NRRD" else _of_dicom
    found = read(file, root / case.file, image, settings)
    while True:
        with reading(file), fitting(root, case):  # Not while the caller has the turn.
            name, inside = next(found, ("", None))
        if inside is None:
            return
        if inside.any():
            yield value_for(name), inside


def is_striped(inside: NDArray[np.bool_]) -> bool:
    """Whether it was drawn on every few slices only. Small lesions do not lie over each other."""
    for across in range(3 if inside.ndim == 3 else 0):
        slices = np.moveaxis(inside, across, 0)
        drawn = np.flatnonzero(slices.any((1, 2)))
        is_sparse = len(drawn) > 2 and np.diff(drawn).min() > 1
        if is_sparse and all((slices[a] & slices[b]).any() for a, b in pairwise(drawn)):
            return True
    return False


def _of_slicer(file: Path, source: Path, image: Scan, settings: ImageSettings) -> _Segments:
    stored = nrrd.read_nrrd(file)
    for name, inside in nrrd.segments(stored):
        if not inside.any():  # If all are empty, the file is one voxel in no place.
            continue
        pixels = placed(stored.scan_of(inside), source, image, settings)
        if not image.is_volume and len(pixels) not in (1, image.frames):
            raise MisfitError(f"it has {len(pixels)} frames and the image {image.frames}")
        yield name, (pixels if image.is_volume else standing(file, pixels, settings)[..., 0]) > 0


def _of_dicom(file: Path, source: Path, image: Scan, settings: ImageSettings) -> _Segments:
    outlines = _of_this_scan(read_outlines(file), image)
    if image.is_volume:
        yield from on_grid(outlines, image)
    elif image.frames > 1:
        raise MisfitError("the image is a loop, whose mask must be a picture or a volume")
    elif image.affine is not None:
        flat = read_scan(source, volume=settings.volume)
        for name, inside in on_grid(outlines, flat):
            picture = as_picture(replace(flat, pixels=inside.astype(np.float32)))
            yield name, picture.pixels[0, ..., 0] > 0
    elif image.plane is not None:
        grid = grid_of(image, image.plane)
        for name, inside in on_grid(outlines, grid):
            yield name, in_file_order(grid, inside)[..., 0].T
    else:
        yield from _on_a_mere_picture(outlines, image.pixels.shape[1:3])


def _of_this_scan(outlines: Iterable[Outline], image: Scan) -> Iterator[Outline]:
    """Two patients' slices often have the same coordinates."""
    for outline in outlines:
        if len({outline.frame_of_reference, image.frame_of_reference} - {""}) > 1:
            raise MisfitError(
                "its FrameOfReferenceUID is another, so it was drawn on another scan, or the two "
                "were anonymised apart"
            )
        yield outline


def _on_a_mere_picture(outlines: Iterable[Outline], shape: tuple[int, ...]) -> _Segments:
    for outline in outlines:
        if outline.contours or outline.frames[1:]:
            raise MisfitError("it was drawn on slices, and the image has no place in the patient")
        for frame in outline.frames:
            if frame.inside.shape != shape:
                raise other_size(frame.inside.shape, shape)
            yield outline.name, frame.inside
