"""Where and when each frame of a DICOM file was taken."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from sites.imaging.dicom.decoding import frame_shape
from sites.imaging.dicom.files import frame_attributes, frame_count, numbers, text

if TYPE_CHECKING:
    from pydicom import Dataset

# Functional group and keyword. Attributes outside enhanced files lie at the top level.
_TIMES = (
    ("FrameContentSequence", "TemporalPositionIndex"),
    ("FrameContentSequence", "TemporalPositionIdentifier"),
    ("CardiacSynchronizationSequence", "NominalCardiacTriggerDelayTime"),
    ("CardiacSynchronizationSequence", "TriggerTime"),
)
_CONTRASTS = (
    ("MREchoSequence", "EffectiveEchoTime"),
    ("MREchoSequence", "EchoTime"),
    ("MREchoSequence", "EchoNumbers"),
    ("MRDiffusionSequence", "DiffusionBValue"),
    ("FrameContentSequence", "FrameAcquisitionNumber"),
    ("FrameContentSequence", "AcquisitionNumber"),
)

Numbers = tuple[float, ...]


@dataclass(frozen=True, kw_only=True)
class Plane:
    """One frame. Numbers that the file lacks are empty."""

    file: Path
    index: int
    """The frame's place in its file, from 0."""
    shape: tuple[int, int, int]
    """Rows, columns and displayed channels."""
    position: Numbers
    """The centre of the first pixel, in LPS millimetres."""
    orientation: Numbers
    """Unit vectors in LPS: along a row, then down a column."""
    spacing: Numbers
    """Millimetres between rows and between columns."""
    time: tuple[Numbers, ...]
    repeat: tuple[object, ...]
    """Orders the frames that share a position and a time. Equal for copies of one frame."""
    image_type: str
    number: Numbers
    """Its instance number or, in a file of several frames, its place there."""
    thickness: Numbers
    stated_step: Numbers
    """What the header gives as the millimetres between slices."""

    @property
    def is_placed(self) -> bool:
        return len(self.position) == 3 and len(self.orientation) == 6


def read_planes(path: Path, header: "Dataset") -> list[Plane]:
    shape = frame_shape(path, header)
    return [_plane(path, header, index, shape) for index in range(frame_count(header))]


def _plane(path: Path, header: "Dataset", index: int, shape: tuple[int, int, int]) -> Plane:
    def find(group: str, keyword: str) -> Numbers:
        return numbers(frame_attributes(header, index, group), keyword) or numbers(header, keyword)

    position = find("PlanePositionSequence", "ImagePositionPatient")
    orientation = find("PlaneOrientationSequence", "ImageOrientationPatient")
    image_type = text(header, "ImageType")
    if image_type.split("\\")[2:3] == ["RECON TOMO"]:
        position, orientation = _spect_plane(header, index)
    spacing = find("PixelMeasuresSequence", "PixelSpacing") or numbers(header, "ImagerPixelSpacing")
    return Plane(
        file=path,
        index=index,
        shape=shape,
        position=position,
        orientation=orientation,
        spacing=spacing if len(spacing) == 2 and min(spacing) > 0 else (),
        time=tuple(find(*place) for place in _TIMES),
        repeat=(
            *(find(*place) for place in _CONTRASTS),
            image_type,
            numbers(header, "InstanceNumber"),
            index,
        ),
        image_type=image_type,
        number=(index,) if frame_count(header) > 1 else numbers(header, "InstanceNumber"),
        thickness=find("PixelMeasuresSequence", "SliceThickness"),
        stated_step=find("PixelMeasuresSequence", "SpacingBetweenSlices"),
    )


def _spect_plane(header: "Dataset", index: int) -> tuple[Numbers, Numbers]:
    """A SPECT reconstruction gives its first slice's plane and a signed step to the next."""
    detector = (header.get("DetectorInformationSequence") or [header])[0]
    first = numbers(detector, "ImagePositionPatient")
    orientation = numbers(detector, "ImageOrientationPatient")
    step = numbers(header, "SpacingBetweenSlices")
    if (len(first), len(orientation), len(step)) != (3, 6, 1):
        return (), ()
    offset = index * step[0] * np.cross(orientation[:3], orientation[3:])
    return tuple((first + offset).tolist()), orientation
