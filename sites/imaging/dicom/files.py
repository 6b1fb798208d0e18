"""Open a DICOM file however it was saved, and look up its attributes."""

import zlib
from io import BytesIO
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from sites.imaging.guard import load

if TYPE_CHECKING:
    from pydicom import Dataset

_DEFLATED = b"1.2.840.10008.1.2.1.99"
_MOST_HEADER_BYTES = 64 * 2**20
_FIRST_PIXEL_TAG = 0x7FE00008


def open_header(path: Path) -> "Dataset":
    """The attributes that come before the pixels."""
    load("pydicom")
    import pydicom

    with path.open("rb") as file:
        head = file.read(1024)
        if head[128:132] == b"DICM" and _DEFLATED in head:
            file.seek(132)
            if (header := _deflated_header(file)) is not None:
                return header
        file.seek(0)
        return pydicom.dcmread(file, stop_before_pixels=True, force=True)


def open_whole(path: Path) -> "Dataset":
    """Every attribute, with a transfer syntax even where the file states none."""
    load("pydicom")
    import pydicom
    from pydicom import uid

    dataset = pydicom.dcmread(path, force=True)
    if not dataset.file_meta.get("TransferSyntaxUID"):
        implicit, little = dataset.original_encoding
        explicit = uid.ExplicitVRLittleEndian if little else uid.ExplicitVRBigEndian
        dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if implicit else explicit
    return dataset


def _deflated_header(file: BinaryIO) -> "Dataset | None":
    """pydicom would inflate the pixels too, before their size could be checked."""
    from pydicom.filereader import read_dataset

    meta = read_dataset(file, False, True, stop_when=lambda tag, *_: tag >> 16 != 2)
    if text(meta, "TransferSyntaxUID") != _DEFLATED.decode():
        return None
    start = zlib.decompressobj(-zlib.MAX_WBITS).decompress(file.read(), _MOST_HEADER_BYTES)
    return read_dataset(
        BytesIO(start), False, True, stop_when=lambda tag, *_: tag >= _FIRST_PIXEL_TAG
    )


def text(dataset: "Dataset", keyword: str) -> str:
    """The value as text, with backslashes between several; empty if there is none."""
    try:
        value = dataset.get(keyword)
    except ValueError:  # A malformed number does not convert, but its bytes are still there.
        value = dataset.get_item(keyword).value
    return as_text(value)


def as_text(value: object) -> str:
    from pydicom.multival import MultiValue

    if isinstance(value, list | MultiValue):
        return "\\".join(map(as_text, value))
    if isinstance(value, bytes):
        value = value.decode("latin-1")
    return "" if value is None else str(value).strip(" \0")


def numbers(dataset: "Dataset", keyword: str) -> tuple[float, ...]:
    """The values as numbers; none if the attribute is absent, blank or not numeric."""
    try:
        # Some consoles write the decimal comma of their locale.
        values = tuple(map(float, text(dataset, keyword).replace(",", ".").split("\\")))
    except ValueError:
        return ()
    return values if all(abs(value) < float("inf") for value in values) else ()


def number(dataset: "Dataset", keyword: str, default: float = 0) -> float:
    return next(iter(numbers(dataset, keyword)), default)


def frame_count(dataset: "Dataset") -> int:
    return max(1, int(number(dataset, "NumberOfFrames")))


def frame_attributes(dataset: "Dataset", index: int, group: str) -> "Dataset":
    """Where frame `index` keeps a functional group: its own, the shared one, or the top level."""
    own = dataset.get("PerFrameFunctionalGroupsSequence") or []
    shared = dataset.get("SharedFunctionalGroupsSequence") or []
    for groups in (*own[index : index + 1], *shared[:1]):
        if items := groups.get(group):
            found: Dataset = items[0]
            return found
    return dataset
