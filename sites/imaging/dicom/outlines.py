"""What a DICOM SEG or RTSTRUCT holds: named structures, as frames or as contours."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from fedsim.errors import InputError
from sites.imaging.dicom.decoding import decode
from sites.imaging.dicom.files import (
    frame_attributes,
    number,
    numbers,
    open_header,
    open_whole,
    text,
)
from sites.imaging.dicom.geometry import place_of, read_planes
from sites.imaging.limits import make_room
from sites.imaging.volumes import LPS

if TYPE_CHECKING:
    from pydicom import Dataset

_NO_AREA = ("POINT", "OPEN_PLANAR", "OPEN_NONPLANAR")
"""Any other is closed, also INTERPOLATED_PLANAR, which is not in the standard."""


@dataclass(frozen=True, eq=False)
class Frame:
    inside: NDArray[np.bool_]
    """[rows, columns]"""
    plane: NDArray[np.float64] | None
    """As `Scan.plane`."""


@dataclass(frozen=True, eq=False)
class Outline:
    """One structure."""

    name: str
    frame_of_reference: str
    frames: list[Frame] = field(default_factory=list)
    """None of them is empty."""
    contours: list[NDArray[np.float64]] = field(default_factory=list)
    """Closed polygons, each [corners, 3] in RAS millimetres."""


def has_outlines(path: Path) -> bool:
    """Of a DICOM file."""
    return text(open_header(path), "Modality") in ("SEG", "RTSTRUCT")


def read_outlines(path: Path) -> Iterator[Outline]:
    header = open_header(path)
    return _segments(path, header) if text(header, "Modality") == "SEG" else _contours(path, header)


def _segments(path: Path, header: "Dataset") -> Iterator[Outline]:
    planes = read_planes(path, header)
    make_room(path, len(planes) * planes[0].shape[0] * planes[0].shape[1] // 4)  # A byte each.
    stored = decode(path, open_whole(path))[..., 0]
    kind, reference = text(header, "SegmentationType"), text(header, "FrameOfReferenceUID")
    half = number(header, "MaximumFractionalValue", 255) / 2 if kind == "FRACTIONAL" else 0
    if 1 == stored.max() <= half:
        raise InputError(
            f"{path} holds only 0 and 1, but counts its fractions up to {2 * half:g}. "
            "Export it as a binary SEG."
        )
    groups = (frame_attributes(header, p.index, "SegmentIdentificationSequence") for p in planes)
    owners = [number(group, "ReferencedSegmentNumber") for group in groups]
    named = {number(each, "SegmentNumber"): each for each in header.SegmentSequence}
    background = number(header, "PixelPaddingValue")
    used = {*np.unique(stored).tolist()} - {background} if kind == "LABELMAP" else {*owners}
    if not used <= named.keys():
        raise InputError(f"{path} draws segments that it does not describe. Export it again.")
    for own in sorted(used):
        if kind == "LABELMAP":
            drawn = [(plane, stored[plane.index] == own) for plane in planes]
        else:
            drawn = [(p, stored[p.index] > half) for p in planes if owners[p.index] == own]
        frames = [Frame(inside, place_of(plane)) for plane, inside in drawn if inside.any()]
        yield Outline(text(named[own], "SegmentLabel") or f"{own:g}", reference, frames=frames)


def _contours(path: Path, header: "Dataset") -> Iterator[Outline]:
    # The standard requires these last parts, and pydicom reads a cut file as far as it goes.
    if "ROIContourSequence" not in header or "RTROIObservationsSequence" not in header:
        raise InputError(f"{path} is cut short, or is no whole structure set. Export it again.")
    regions = {number(each, "ROINumber"): each for each in header.StructureSetROISequence}
    for item in header.ROIContourSequence:
        region = regions[own := number(item, "ReferencedROINumber")]
        distinct = dict.fromkeys(  # A contour's copy would be a hole as large as itself.
            numbers(each, "ContourData")
            for each in item.get("ContourSequence") or []
            if text(each, "ContourGeometricType") not in _NO_AREA
        )
        contours = [np.reshape(corners, (-1, 3)) * LPS for corners in distinct]
        if not all(map(len, contours)):
            raise InputError(f"{path} has a contour without coordinates. Export it again.")
        reference = text(region, "ReferencedFrameOfReferenceUID")
        yield Outline(text(region, "ROIName") or f"{own:g}", reference, contours=contours)
