"""Write the DICOM files, tables and federation.toml of a synthetic federation."""

import csv
from collections.abc import Mapping, Sequence
from datetime import date
from pathlib import Path
from typing import Literal

import numpy as np
import tomli_w
from numpy.typing import NDArray
from pydicom import Dataset, uid

Photometric = Literal["RGB", "MONOCHROME1", "MONOCHROME2"]


def write_capture(
    path: Path, picture: NDArray[np.uint8], photometric: Photometric, patient: str, acquired: date
) -> None:
    """`picture` is RGB. Grey forms keep its mean in 12 bits, with a window that shows it again."""
    dataset = Dataset()
    if photometric == "RGB":
        dataset.set_pixel_data(picture, photometric, 8, generate_instance_uid=False)
    else:
        grey = np.round(picture.mean(-1) * 4095 / 255).astype(np.uint16)
        stored = (4095 - grey).astype(np.uint16) if photometric == "MONOCHROME1" else grey
        dataset.set_pixel_data(stored, photometric, 12, generate_instance_uid=False)
        dataset.WindowCenter, dataset.WindowWidth = 2048, 4096
    dataset.SOPClassUID = uid.SecondaryCaptureImageStorage
    dataset.StudyInstanceUID = uid.generate_uid(entropy_srcs=[patient])
    dataset.SeriesInstanceUID = uid.generate_uid(entropy_srcs=[patient, "series"])
    dataset.SOPInstanceUID = uid.generate_uid(entropy_srcs=[patient, path.name])
    dataset.Modality, dataset.ConversionType, dataset.Manufacturer = "OT", "SYN", "fedsim"
    dataset.PatientID, dataset.StudyDate = patient, f"{acquired:%Y%m%d}"
    dataset.save_as(path, enforce_file_format=True)


def write_labels(site: Path, rows: Sequence[Mapping[str, object]]) -> None:
    with (site / "labels.csv").open("w", encoding="utf-8", newline="") as table:
        writer = csv.DictWriter(table, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


def write_synthetic_toml(
    folder: Path, name: str, joined: Mapping[str, date], settings: Mapping[str, object]
) -> None:
    sites = {site: {"joined": day} for site, day in joined.items()}
    given = {"settings": settings} if settings else {}
    content = tomli_w.dumps({"name": name, "synthetic": True, **given, "sites": sites})
    (folder / "federation.toml").write_text(content, encoding="utf-8")
