"""Make a scan of the frames of one DICOM series: a picture, a cine loop or a volume."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fedsim.errors import InputError, first_few
from sites.imaging.dicom import values as display
from sites.imaging.dicom.decoding import decode
from sites.imaging.dicom.files import open_whole, text
from sites.imaging.dicom.geometry import Plane, Stack, is_one_place, place_of, read_planes, stack
from sites.imaging.dicom.headers import summarise
from sites.imaging.guard import reading
from sites.imaging.limits import check_size, make_room
from sites.imaging.scan import Scan, Unfit
from sites.imaging.volumes import to_ras, zero_undefined

if TYPE_CHECKING:
    from pydicom import Dataset

_CINE_KEYWORDS = ("FrameTime", "FrameTimeVector", "CineRate")
_HIDDEN = Unfit(
    "The file's window hides everything, so the picture is blank. "
    "Correct its window, or set image.use_file_window=false."
)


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
        slices = stack(path, planes, volume)
        scan, used = _volume(path, slices, header), slices.planes
    else:
        scan = _frames(path, used := _in_time_order(path, planes), header, use_window)
        scan = replace(scan, plane=place_of(planes[0]))
        if not (_is_timed(planes) or any(map(header.get, _CINE_KEYWORDS))):
            notes.append("Its frames have no positions or times, and were read as a cine loop.")
    summary = summarise(header)
    return replace(
        scan,
        format="DICOM",
        frame_of_reference=text(header, "FrameOfReferenceUID"),
        sources=tuple((plane.file, plane.index) for plane in used),
        modality=summary.modality,
        scanner=summary.scanner,
        own_window=display.own_window(header, planes[0].index),
        notes=(*notes, *scan.notes),
    )


def _without_locators(planes: list[Plane]) -> tuple[list[Plane], list[str]]:
    """Some scanners put a picture that shows where the slices lie into the slices' series."""
    slices = [plane for plane in planes if "LOCALIZER" not in plane.image_type]
    if len(slices) < 2 or len(slices) == len(planes):
        return planes, []
    names = {plane.file.name for plane in planes if "LOCALIZER" in plane.image_type}
    return slices, [f"Skipped {name}: it is a localizer." for name in sorted(names)]


def _in_time_order(path: Path, planes: list[Plane]) -> list[Plane]:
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
    return planes


def _is_timed(planes: list[Plane]) -> bool:
    return len({plane.time for plane in planes}) == len(planes)


def _decoded(planes: Sequence[Plane]) -> Iterator[tuple[int, NDArray[Any], "Dataset"]]:
    """Each plane's place in `planes`, stored values and attributes, with one file in memory."""
    places = defaultdict(list)
    for place, plane in enumerate(planes):
        places[plane.file].append(place)
    for file, wanted in places.items():
        with reading(file):
            dataset = open_whole(file)
            stored = decode(file, dataset)
            dataset.pop("PixelData", None)  # The attributes are kept for longer.
        for place in wanted:
            yield place, stored[planes[place].index], dataset


def _grey(path: Path, planes: Sequence[Plane]) -> tuple[Scan, list["Dataset"]]:
    """Rescaled values as planes x rows x columns x 1, and each plane's attributes."""
    pixels = _allocate(path, planes)
    padding, sources = None, {}
    for place, stored, dataset in _decoded(planes):
        pixels[place] = display.rescale(stored, dataset, planes[place].index)
        sources[place] = dataset
        if (padded := display.padding(stored, dataset)) is not None and padded.any():
            padding = np.zeros(pixels.shape, bool) if padding is None else padding
            padding[place] = padded
    undefined, notes = zero_undefined(pixels, "pixels")
    scan = Scan(
        pixels=pixels,
        padding=undefined if padding is None else padding,
        is_8_bit=display.is_8_bit(sources[0]),
        notes=tuple(notes),
    )
    return scan, [sources[place] for place in range(len(planes))]


def _allocate(path: Path, planes: Sequence[Plane]) -> NDArray[np.float32]:
    rows, columns, channels = planes[0].shape
    check_size(path, rows, columns, len(planes), channels)
    make_room(path, len(planes) * rows * columns * channels)
    return np.empty((len(planes), rows, columns, channels), np.float32)


def _volume(path: Path, slices: Stack, header: "Dataset") -> Scan:
    scan, _ = _grey(path, slices.planes)
    notes = [*slices.notes, *scan.notes]
    if display.is_inverted(header):
        notes.append("The series is marked for inverted display. Its values were kept as measured.")
    stored = replace(
        scan,
        pixels=scan.pixels[..., 0],
        padding=None if scan.padding is None else scan.padding[..., 0],
        # Viewers expect a NIfTI copy to run along a row first, and through the slices last.
        affine=slices.affine[:, [2, 1, 0, 3]],
        volumes=slices.volumes,
        notes=tuple(notes),
    )
    return to_ras(stored, slices.affine[:3, :3])


def _frames(path: Path, planes: list[Plane], header: "Dataset", use_window: bool) -> Scan:
    spacing, whole_range = planes[0].spacing or None, (0.0, display.WHITE)
    if planes[0].shape[2] != 1:
        pixels = _allocate(path, planes)
        for place, stored, dataset in _decoded(planes):
            pixels[place] = display.colours(stored, dataset)
        if header.get("SamplesPerPixel") == 3 and header.get("BitsStored") == 16:
            unit = display.WHITE / (2**16 - 1)
            whole_range = (0.0, unit * (2 ** display.bits_in_use(pixels.max() / unit) - 1))
        return Scan(pixels=pixels, spacing=spacing, display_range=whole_range)

    scan, sources = _grey(path, planes)
    pixels = scan.pixels
    # Frames must share one scale, so either all are windowed or none.
    if use_window and all(display.has_window(sources[i], p.index) for i, p in enumerate(planes)):
        varied = np.ptp(pixels) > 0
        for place, plane in enumerate(planes):
            pixels[place] = display.window(pixels[place], sources[place], plane.index)
        hidden = [_HIDDEN] if varied and np.ptp(pixels) == 0 else []
        scan = replace(scan, display_range=whole_range, notes=(*scan.notes, *hidden))
    if display.is_inverted(header):
        # Without a window the values are mirrored within their own range.
        mirror = display.WHITE if scan.display_range else float(pixels.min() + pixels.max())
        np.subtract(mirror, pixels, out=pixels)
        scan = replace(scan, mirror=mirror)
    return replace(scan, spacing=spacing)
