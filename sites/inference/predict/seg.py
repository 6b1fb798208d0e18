"""A mask as a DICOM SEG, which a PACS shows over the images that it refers to."""

from collections.abc import Sequence
from hashlib import sha256
from io import BytesIO
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

import fedsim
from fedsim.fingerprints import fingerprint
from sites.imaging import Scan
from sites.imaging.dicom.files import frame_count, open_header, text
from sites.imaging.guard import load, quiet
from sites.imaging.volumes import in_file_order

if TYPE_CHECKING:
    from pydicom import Dataset

_MAY_BE_EMPTY = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex"),
    *("StudyID", "StudyDate", "StudyTime", "AccessionNumber"),
)
"""A SEG must have these, and anonymisers remove them."""
_LONGEST_LABEL = 64
_SERIES_NUMBER = 9901


class NoSegError(Exception):
    """Says why these images can have none."""


def seg_of(scan: Scan, mask: NDArray[np.uint8], structures: Sequence[str]) -> tuple[str, bytes]:
    """Its UID, which the same mask of the same images always gets, and the file.

    Like any DICOM object, it holds its patient's name and id.
    """
    if scan.frames > 1:
        raise NoSegError("it is a loop")
    sources = {file: open_header(file) for file, _ in scan.sources}
    if sum(map(frame_count, sources.values())) != len(scan.sources):
        raise NoSegError("its file holds further frames")
    frames = in_file_order(scan, mask).T if scan.is_volume else mask[None]
    if len(sources) == 1:
        frames = frames[np.argsort([index for _, index in scan.sources])]
    try:
        with quiet():  # Of the sources' own faults.
            seg = _segmentation([*sources.values()], np.ascontiguousarray(frames), structures)
            seg.save_as(file := BytesIO())
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise NoSegError(f"its header is incomplete ({str(error).rstrip('.')})") from error
    return seg.SOPInstanceUID, file.getvalue()


def _segmentation(
    sources: list["Dataset"], frames: NDArray[np.uint8], structures: Sequence[str]
) -> "Dataset":
    load("highdicom")
    from highdicom import AlgorithmIdentificationSequence
    from highdicom.seg import Segmentation, SegmentDescription
    from pydicom.sr.coding import Code
    from pydicom.uid import UID

    for source in sources:
        source.decode()
        for keyword in _MAY_BE_EMPTY:
            source.setdefault(keyword, "")
    origin = [text(source, "SOPInstanceUID") for source in sources]
    digest = fingerprint(origin, [*structures], sha256(frames.data).hexdigest())
    series, instance = (UID(f"2.25.{int(fingerprint(digest, n)[:32], 16)}") for n in (1, 2))
    tissue = Code("85756007", "SCT", "Tissue")
    family = Code("123110", "DCM", "Artificial Intelligence")
    algorithm = AlgorithmIdentificationSequence("fedsim", family, fedsim.__version__)
    labels = (name.replace("\\", "/")[:_LONGEST_LABEL] for name in structures)
    seg = Segmentation(
        source_images=sources,
        pixel_array=frames,
        segmentation_type="BINARY",
        segment_descriptions=[
            SegmentDescription(number, label, tissue, tissue, "AUTOMATIC", algorithm)
            for number, label in enumerate(labels, start=1)
        ],
        series_instance_uid=series,
        series_number=_SERIES_NUMBER,
        sop_instance_uid=instance,
        instance_number=1,
        manufacturer="fedsim",
        manufacturer_model_name="fedsim",
        software_versions=fedsim.__version__,
        device_serial_number="none",
        series_description="fedsim: for research, not for diagnosis",
    )
    seg.SpecificCharacterSet = "ISO_IR 192"
    return seg
