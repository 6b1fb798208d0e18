"""Make a scan of the frames of one DICOM series: a picture, a cine loop or a volume."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fedsim.errors import InputError, first_few
from sites.imaging import display
from sites.imaging.decoding import decode
from sites.imaging.dicom_files import frame_attributes, numbers, open_whole
from sites.imaging.guard import reading
from sites.imaging.headers import summarise
from sites.imaging.limits import check_size
from sites.imaging.planes import Plane, read_planes
from sites.imaging.scan import Scan
from sites.imaging.stacking import Stack, is_one_place, stack
from sites.imaging.volumes import to_ras, zero_undefined

if TYPE_CHECKING:
    from pydicom import Dataset

_SECTIONAL = ("CT", "MR", "PT")
_CINE_KEYWORDS = ("FrameTime", "FrameTimeVector", "CineRate")


def read_dicom(
    path: Path, headers: dict[Path, "Dataset"], volume: int | None, use_window: bool
) -> Scan:
    """`headers` are those of one series' image files. `path` names them in messages."""
    planes = []
    for file, header in headers.items():
        with reading(file):
            planes += read_planes(file, header)
    planes, notes = _without_locators(planes)
    header = headers[planes[0].file]
    if "MOSAIC" in planes[0].image_type:
        raise InputError(
            f"{path} is a mosaic: its slices are tiled into one picture. "
            "Convert it to NIfTI, with dcm2niix for example."
        )
    if all(plane.is_placed for plane in planes) and not is_one_place(planes):
        scan = _volume(path, stack(path, planes, volume), header)
    else:
        scan = _frames(path, _in_time_order(path, planes, header), header, use_window)
        if not _is_cine(planes, header):
            notes.append("Its frames have no positions or times, and were read as a cine loop.")
    summary = summarise(header)
    return replace(
        scan,
        format="DICOM",
        modality=summary.modality,
        scanner=summary.scanner,
        notes=(*notes, *scan.notes),
    )


def _without_locators(planes: list[Plane]) -> tuple[list[Plane], list[str]]:
    """Some scanners put a picture that shows where the slices lie into the slices' series."""
    slices = [plane for plane in planes if "LOCALIZER" not in plane.image_type]
    if len(slices) < 2 or len(slices) == len(planes):
        return planes, []
    names = {plane.file.name for plane in planes if "LOCALIZER" in plane.image_type}
    return slices, [f"Skipped {name}: it is a localizer." for name in sorted(names)]


def _in_time_order(path: Path, planes: list[Plane], header: "Dataset") -> list[Plane]:
    """The frames of a picture or a cine loop. Other frames that make no volume are refused."""
    files = list(dict.fromkeys(plane.file for plane in planes))
    if len(files) > 1:
        alike = all(plane.is_placed and plane.shape == planes[0].shape for plane in planes)
        if alike and _is_timed(planes):
            return sorted(planes, key=lambda plane: plane.time)
        loose = [plane.file.name for plane in planes if not plane.is_placed]
        cause = (
            f"there is no position in the patient for {first_few(dict.fromkeys(loose))}"
            if loose
            else "they are duplicates, or other images of the same position"
        )
        raise InputError(
            f"{path} holds {len(files)} images that make no volume: {cause}. "
            "Name each file as a case of its own, or keep only the wanted ones."
        )
    is_sectional = header.get("Modality") in _SECTIONAL or "RECON" in planes[0].image_type
    if is_sectional and not _is_cine(planes, header):
        raise InputError(
            f"{path} has {len(planes)} frames but no position for each, so its geometry is "
            "unknown. Export it as a series of slices, or as NIfTI."
        )
    return planes


def _is_timed(planes: list[Plane]) -> bool:
    return len({plane.time for plane in planes}) == len(planes)


def _is_cine(planes: list[Plane], header: "Dataset") -> bool:
    return _is_timed(planes) or any(header.get(keyword) for keyword in _CINE_KEYWORDS)


def _decoded(planes: Sequence[Plane]) -> Iterator[tuple[int, NDArray[Any], "Dataset"]]:
    """Each plane's place in `planes`, stored values and attributes, with one file in memory."""
    places = defaultdict(list)
    for place, plane in enumerate(planes):
        places[plane.file].append(place)
    for file, wanted in places.items():
        with reading(file):
            dataset = open_whole(file)
            stored = decode(file, dataset)
        for place in wanted:
            yield place, stored[planes[place].index], dataset


def _volume(path: Path, slices: Stack, header: "Dataset") -> Scan:
    rows, columns, _ = slices.planes[0].shape
    check_size(path, rows, columns, len(slices.planes))
    voxels = np.empty((len(slices.planes), rows, columns), np.float32)
    for place, stored, dataset in _decoded(slices.planes):
        voxels[place] = display.rescale(stored[..., 0], dataset, slices.planes[place].index)
    notes = slices.notes + zero_undefined(voxels, "voxels")
    if display.is_inverted(header):
        notes.append("The series is marked for inverted display. Its values were kept as measured.")
    measures = frame_attributes(header, 0, "PixelMeasuresSequence")
    stated = numbers(measures, "SpacingBetweenSlices")
    step = np.linalg.norm(slices.affine[:3, 0])
    # Scanners misuse this attribute too often for a refusal.
    if stated and step > 1.5 * abs(stated[0]) > 0:
        notes.append(
            f"Slices may be missing: they lie {step:.3g} mm apart, and the header says "
            f"{abs(stated[0]):.3g} mm."
        )
    pixels, spacing = to_ras(voxels, slices.affine[:3, :3])
    # Viewers expect a NIfTI copy to run along a row first, and through the slices last.
    affine = slices.affine[:, [2, 1, 0, 3]]
    return Scan(pixels=pixels, spacing=spacing, affine=affine, notes=tuple(notes))


def _frames(path: Path, planes: list[Plane], header: "Dataset", use_window: bool) -> Scan:
    rows, columns, channels = planes[0].shape
    check_size(path, rows, columns, len(planes), channels)
    spacing = planes[0].spacing or None
    pixels = np.empty((len(planes), rows, columns, channels), np.float32)
    if channels != 1:
        for place, stored, dataset in _decoded(planes):
            pixels[place] = display.colours(stored, dataset)
        return Scan(pixels=pixels, spacing=spacing, display_range=(0.0, display.WHITE))

    sources = {}
    for place, stored, dataset in _decoded(planes):
        pixels[place] = display.rescale(stored, dataset, planes[place].index)
        sources[place] = dataset
    notes = zero_undefined(pixels, "pixels")
    windowed = False
    # Frames must share one scale, so either all are windowed or none.
    if use_window and all(display.has_window(sources[i], p.index) for i, p in enumerate(planes)):
        varied = np.ptp(pixels) > 0
        for place, plane in enumerate(planes):
            pixels[place] = display.window(pixels[place], sources[place], plane.index)
        if varied and np.ptp(pixels) == 0:
            notes.append("The file's window hides everything: the picture is blank.")
        windowed = True
    if display.is_inverted(header):
        # Without a window the values are mirrored within their own range.
        np.subtract(display.WHITE if windowed else pixels.min() + pixels.max(), pixels, out=pixels)
    return Scan(
        pixels=pixels,
        spacing=spacing,
        display_range=(0.0, display.WHITE) if windowed else None,
        notes=tuple(notes),
    )
