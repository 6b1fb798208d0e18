"""What a DICOM file says about its patient, study and series, read without its pixels."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import date
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING

from fedsim.errors import InputError, suggest
from sites.imaging.dicom.files import (
    as_text,
    frame_attributes,
    frame_count,
    numbers,
    open_header,
    text,
)
from sites.imaging.formats import detect_format
from sites.imaging.guard import load, reading

if TYPE_CHECKING:
    from pydicom import Dataset

# These may have rows and columns, but hold a dose, a mask or a spectrum.
_OTHER_GRIDS = ("RT Dose", "Segmentation", "Spectroscopy")
_WIDEST_STEP_MM = 15


@dataclass(frozen=True, kw_only=True)
class DicomHeader:
    """Text that the file lacks is empty."""

    patient_id: str = ""
    patient_name: str = field(default="", compare=False)
    study_date: date | None = None
    accession: str = ""
    study_uid: str = ""
    series_uid: str = ""
    series_number: str = ""
    series_description: str = ""
    modality: str = ""
    scanner: str = ""
    """Manufacturer and model."""
    frames: int = 1
    is_placed: bool = False
    """Whether it has a position and an orientation in the patient, so that it can be stacked."""
    position: tuple[float, ...] = field(default=(), compare=False)
    grid: tuple[float, ...] = field(default=(), compare=False)
    """Orientation, pixel spacing, rows and columns, which the slices of a stack share."""


def read_header(path: Path) -> DicomHeader | None:
    """None for anything but a DICOM image. A damaged DICOM file raises `InputError`."""
    with reading(path):
        if detect_format(path) != "DICOM":
            return None
        dataset = open_header(path)
        return summarise(dataset) if is_image(dataset) else None


def matches_series(header: DicomHeader, series: str) -> bool:
    """Whether `series` is the UID, the number, or part of the description in any letter case.

    Digits alone mean the number, or "2" would pick every T2 series.
    """
    wanted = series.strip()
    if wanted == header.series_uid:
        return bool(wanted)
    if wanted.isdecimal():
        return header.series_number.isdecimal() and int(header.series_number) == int(wanted)
    return bool(wanted) and wanted.casefold() in header.series_description.casefold()


def is_numbered(series: str) -> bool:
    """Whether a rule is a series' number or UID, and not part of its description."""
    return series.strip().replace(".", "").isdecimal()


def best_series(headers: Sequence[DicomHeader], series: str | None) -> list[int]:
    """The places of those that match. A whole description wins: "T2" picks T2 beside T2 FLAIR."""
    if not series:
        return list(range(len(headers)))
    found = [place for place, header in enumerate(headers) if matches_series(header, series)]
    wanted = series.strip().casefold()
    return [i for i in found if headers[i].series_description.casefold() == wanted] or found


def series_keys(headers: Sequence[DicomHeader]) -> list[str]:
    """A key for each file of one folder, equal for the files of one series.

    An anonymiser that is run file by file gives every slice a series UID of its own. Such slices
    are one series if they are alike in all else and lie in a row.
    """
    keys = [
        h.series_uid or f"{h.study_uid} {h.series_number} {h.series_description or h.modality}"
        for h in headers
    ]
    counts, alike = Counter(keys), defaultdict(list)
    for place, h in enumerate(headers):
        if counts[keys[place]] == 1 and h.is_placed and h.frames == 1:
            whose = h.patient_id, h.study_date, h.scanner
            alike[whose, h.series_number, h.series_description, h.modality, h.grid].append(place)
    for places in alike.values():
        if _in_a_row([headers[place].position for place in places]):
            for place in places:
                keys[place] = keys[places[0]]
    return keys


def _in_a_row(positions: list[tuple[float, ...]]) -> bool:
    """On one line, and mostly a slice apart. The reader refuses the gaps among them."""
    end = max(positions, key=lambda position: math.dist(position, positions[0]))
    row = sorted(positions, key=lambda position: math.dist(position, end))
    steps = sorted(math.dist(*pair) for pair in pairwise(row))
    return (
        bool(steps)
        and 0 < steps[0] <= _WIDEST_STEP_MM
        and steps[len(steps) // 2] <= 1.2 * steps[0]
        and sum(steps) <= 1.01 * math.dist(row[0], row[-1])
    )


def read_tag(path: Path, keyword_or_tag: str) -> str:
    """A top-level attribute, named as `StationName` or `(0008,1010)`; empty if it is absent."""
    with reading(path):
        tag = _parse_tag(keyword_or_tag)
        path.stat()
        if detect_format(path) != "DICOM":
            raise InputError(
                f"{path} is not DICOM, so it has no {keyword_or_tag}. Use a column of the table."
            )
        dataset = open_header(path)
        holder = getattr(dataset, "file_meta", dataset) if tag >> 16 == 2 else dataset
        return as_text(holder[tag].value) if tag in holder else ""


def read_tags(path: Path, keywords: Sequence[str]) -> dict[str, str]:
    """Top-level attributes, empty where absent. None at all for anything but a DICOM image."""
    with reading(path):
        if detect_format(path) != "DICOM" or not is_image(dataset := open_header(path)):
            return {}
        return {keyword: text(dataset, keyword) for keyword in keywords}


def is_keyword(name: str) -> bool:
    """Whether the standard calls an attribute exactly that."""
    load("pydicom")
    from pydicom.datadict import keyword_dict

    return name in keyword_dict


def object_name(dataset: "Dataset") -> str:
    """The standard's name for the kind of object, such as 'CT Image Storage'; or empty."""
    from pydicom.uid import UID

    meta = getattr(dataset, "file_meta", dataset)
    uid = UID(text(dataset, "SOPClassUID") or text(meta, "MediaStorageSOPClassUID"))
    return "" if uid.name == uid else uid.name


def is_image(dataset: "Dataset") -> bool:
    """An image that is cut short still counts, so that it is refused and not passed over."""
    name = object_name(dataset)
    if any(kind in name for kind in _OTHER_GRIDS) or text(dataset, "Modality") in ("RTDOSE", "SEG"):
        return False
    return "Image Storage" in name or ("Rows" in dataset and "Columns" in dataset)


def summarise(dataset: "Dataset") -> DicomHeader:
    place = frame_attributes(dataset, 0, "PlanePositionSequence")
    plane = frame_attributes(dataset, 0, "PlaneOrientationSequence")
    position = numbers(place, "ImagePositionPatient")
    orientation = numbers(plane, "ImageOrientationPatient")
    sizes = (n for name in ("PixelSpacing", "Rows", "Columns") for n in numbers(dataset, name))
    maker = (text(dataset, "Manufacturer"), text(dataset, "ManufacturerModelName"))
    return DicomHeader(
        patient_id=text(dataset, "PatientID"),
        patient_name=text(dataset, "PatientName"),
        study_date=_parse_date(text(dataset, "StudyDate")),
        accession=text(dataset, "AccessionNumber"),
        study_uid=text(dataset, "StudyInstanceUID"),
        series_uid=text(dataset, "SeriesInstanceUID"),
        series_number=text(dataset, "SeriesNumber"),
        series_description=text(dataset, "SeriesDescription"),
        modality=text(dataset, "Modality"),
        scanner=" ".join(maker).strip(),
        frames=frame_count(dataset),
        is_placed=len(position) == 3 and len(orientation) == 6,
        position=position,
        grid=tuple(round(number, 3) for number in (*orientation, *sizes)),
    )


def _parse_date(value: str) -> date | None:
    try:
        # Files older than DICOM 3 write 1997.04.24.
        return date.fromisoformat(re.sub(r"\D", "", value)[:8])
    except ValueError:
        return None


def _parse_tag(name: str) -> int:
    load("pydicom")
    from pydicom.datadict import keyword_dict

    compact = re.sub(r"0x|[\s(),|:_]", "", name.lower())
    if re.fullmatch(r"[0-9a-f]{8}", compact):
        return int(compact, 16)
    if name in keyword_dict and name:
        return keyword_dict[name]
    for keyword, tag in keyword_dict.items():
        if keyword and keyword.lower() == compact:
            return tag
    hint = suggest(name, keyword_dict)
    if not hint.startswith("Did you mean"):
        hint = "Give a keyword such as StationName, or a tag such as (0008,1010)."
    raise InputError(f"'{name}' is not a DICOM attribute. {hint}")
