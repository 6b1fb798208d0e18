"""Where and when each DICOM frame was taken, and whether the frames make one regular volume."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedsim.errors import InputError, first_few
from sites.imaging.dicom.decoding import frame_shape
from sites.imaging.dicom.files import frame_attributes, frame_count, numbers, text
from sites.imaging.guard import load
from sites.imaging.scan import Unfit
from sites.imaging.volumes import LPS, choose_volume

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

_SAME_PLACE_MM = 0.002
_ROUNDING_MM = 0.11
"""How far a slice can seem out of place when positions are written with one decimal."""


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


@dataclass(frozen=True, eq=False)
class Stack:
    planes: list[Plane]
    affine: NDArray[np.float64]
    """From a slice, a row and a column to RAS millimetres."""
    volumes: int
    notes: list[str]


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


def is_one_place(planes: Sequence[Plane]) -> bool:
    return bool(np.ptp([plane.position for plane in planes], axis=0).max() < _SAME_PLACE_MM)


def place_of(plane: Plane) -> NDArray[np.float64] | None:
    """From a column, a row and millimetres along the normal to RAS, where the file says."""
    if not (plane.is_placed and plane.spacing):
        return None
    along_row, down_column = np.reshape(plane.orientation, (2, 3))
    axes = along_row * plane.spacing[1], down_column * plane.spacing[0]
    return _affine(*axes, np.cross(along_row, down_column), plane.position)


def _affine(*columns: ArrayLike) -> NDArray[np.float64]:
    """To RAS, from three axes and an origin in LPS."""
    return np.vstack([np.diag(LPS) @ np.column_stack(columns), [0, 0, 0, 1]])


def stack(path: Path, planes: Sequence[Plane], volume: int | None) -> Stack:
    """`planes` are placed, and not all in one place. `path` names them in messages."""
    load("highdicom")
    from highdicom.spatial import get_normal_vector

    _check_alike(path, planes)
    first = planes[0]
    normal = get_normal_vector(first.orientation)
    if not np.isclose(np.linalg.norm(normal), 1, atol=0.01):
        raise InputError(f"{path} has an impossible slice orientation. Export the series again.")
    places = _places(planes, normal)
    repeats = _check_repeats(path, places)
    index = choose_volume(path, repeats, volume)
    chosen = [place[index] for place in places]
    step = _even_step(path, chosen)

    notes = _missing_at_even_steps(chosen, planes, abs(float(step @ normal)))
    tilt = np.degrees(np.arccos(min(1.0, step @ normal / np.linalg.norm(step))))
    if tilt > 3:
        notes.append(f"The gantry was tilted by {tilt:.0f} degrees. The shear was not corrected.")
    along_row, down_column = np.reshape(first.orientation, (2, 3))
    axes = step, down_column * first.spacing[0], along_row * first.spacing[1]
    return Stack(chosen, _affine(*axes, chosen[0].position), repeats, notes)


def _check_alike(path: Path, planes: Sequence[Plane]) -> None:
    if not all(plane.spacing for plane in planes):
        raise InputError(f"{path} gives no pixel spacing for its slices. Export the series again.")
    for quality, values in (
        ("size", np.array([plane.shape for plane in planes])),
        ("orientation", np.array([plane.orientation for plane in planes])),
        ("pixel spacing", np.array([plane.spacing for plane in planes])),
    ):
        distances = np.abs(values - np.median(values, axis=0)).max(axis=1)
        if distances.max() > 0.005:
            raise InputError(
                f"{path} has slices that differ in {quality}, such as "
                f"{_name(planes[int(distances.argmax())])}. Keep only the slices of one volume."
            )
    if planes[0].shape[2] != 1:
        raise InputError(
            f"{path} has colour slices, which make no volume. Export the original grey series."
        )


def _places(planes: Sequence[Plane], normal: NDArray[np.float64]) -> list[list[Plane]]:
    """The planes at each depth along the normal, in the order in which they were taken."""
    depths = np.array([plane.position for plane in planes]) @ normal
    order = np.argsort(depths)
    starts = np.flatnonzero(np.diff(depths[order]) > _SAME_PLACE_MM) + 1
    return [
        sorted((planes[i] for i in place), key=lambda plane: (plane.time, plane.repeat))
        for place in np.split(order, starts)
    ]


def _check_repeats(path: Path, places: list[list[Plane]]) -> int:
    """The number of volumes. 4D data has as many different frames at every place."""
    fullest, emptiest = max(places, key=len), min(places, key=len)
    copies = [place for place in places if len({(p.time, p.repeat) for p in place}) < len(place)]
    if copies or len(fullest) != len(emptiest) or len(places) == 1:
        raise InputError(
            f"{path} has duplicate slices: {first_few(map(_name, (copies or [fullest])[0]))} "
            "lie at the same position. Remove the copies or, if the series is 4D, "
            "restore its missing slices."
        )
    return len(fullest)


def _even_step(path: Path, planes: Sequence[Plane]) -> NDArray[np.float64]:
    """The move from each slice to the next, in LPS millimetres."""
    positions = np.array([plane.position for plane in planes])
    even, step = np.linspace(positions[0], positions[-1], len(planes), retstep=True)
    length = float(np.linalg.norm(step))
    tolerance = max(0.02 * length, min(_ROUNDING_MM, 0.2 * length))
    if np.linalg.norm(positions - even, axis=1).max() > tolerance:
        steps = np.linalg.norm(np.diff(positions, axis=0), axis=1)
        widest = int(steps.argmax())
        raise InputError(
            f"{path} has missing slices or uneven spacing: steps run from {steps.min():.4g} to "
            f"{steps.max():.4g} mm, the widest between {_name(planes[widest])} and "
            f"{_name(planes[widest + 1])}. Export the whole series again, or resample it to NIfTI."
        )
    return np.asarray(step, dtype=np.float64)


def _missing_at_even_steps(
    chosen: Sequence[Plane], every: Sequence[Plane], step: float
) -> list[str]:
    """A series that lacks every other slice has no odd gap, so only its header can show it.

    Scanners also leave true gaps between slices, and some give that gap as their spacing.
    """
    first = chosen[0]
    thickness, stated = (
        abs(given[0]) if given else 0 for given in (first.thickness, first.stated_step)
    )
    strides = set(np.diff(sorted(plane.number[0] for plane in every if plane.number)).tolist())
    skips = len(strides) == 1 and 2 <= min(strides) < 10
    if stated < thickness and not skips and np.isclose(stated + thickness, step, rtol=0.02):
        return []
    if stated:
        lacks = step > 1.5 * (stated if skips else max(stated, thickness))
        sign = f"the header says {stated:.3g} mm"
    elif skips:
        lacks, sign = step > 1.5 * thickness, f"their numbers rise by {min(strides):g}"
    else:
        times = step / thickness if thickness else 1
        lacks = strides != {1} and times > 1.5 and abs(times - round(times)) < 0.02
        sign = f"are {thickness:.3g} mm thick"
    note = Unfit(
        f"Slices are missing: they lie {step:.3g} mm apart, and {sign}. "
        "Export the whole series again or, if these are all its slices, convert it to NIfTI."
    )
    return [note] if lacks else []


def _name(plane: Plane) -> str:
    return plane.file.name + (f" (frame {plane.index + 1})" if plane.index else "")
