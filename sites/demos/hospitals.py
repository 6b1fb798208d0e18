"""Seven invented hospitals, written as an ordinary federation of PNG and DICOM files."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from pathlib import Path

import numpy as np
from PIL import Image

from fedsim.fingerprints import derive_seed
from sites.demos.lesions import CLASSES, Scanner, draw, patients_lesion
from sites.demos.writing import Photometric, write_capture, write_labels, write_synthetic_toml


@dataclass(frozen=True)
class Hospital:
    name: str
    joined: date
    images: tuple[int, ...]
    """For each of the classes, in their order. The last two appear only at later hospitals."""
    scanner: Scanner
    dicom: Photometric | None = None


HOSPITALS = (
    Hospital(
        "Larkmoor",
        date(2015, 3, 2),
        (60, 55, 35),
        Scanner((1, 1, 1), blur=1.1, noise=0.04),
        "MONOCHROME2",
    ),
    Hospital(
        "Brindlewick",
        date(2016, 9, 12),
        (30, 40, 30),
        Scanner((1.25, 0.95, 0.75), gamma=0.8, vignette=0.6),
    ),
    Hospital(
        "Tollowmere",
        date(2018, 1, 22),
        (70, 100, 70, 60),
        Scanner((0.8, 1, 1.2), gamma=1.3, noise=0.03, zoom=1.15),
    ),
    Hospital("Fennick Isle", date(2019, 6, 3), (12, 10, 8), Scanner((0.9, 1.1, 0.9), lines=0.04)),
    Hospital(
        "Oxenhollow",
        date(2021, 4, 19),
        (25, 45, 45, 35),
        Scanner((1.1, 1.1, 1.05), gamma=1.5, noise=0.06, vignette=0.4, zoom=0.9),
        "MONOCHROME1",
    ),
    Hospital(
        "Quillhaven",
        date(2023, 2, 6),
        (35, 50, 45, 35, 45),
        Scanner((1.3, 0.9, 1.05), blur=0.8, noise=0.015),
        "RGB",
    ),
    Hospital(
        "Marrowgate",
        date(2025, 5, 26),
        (20, 35, 30, 20, 35),
        Scanner((1.15, 1.1, 0.7), gamma=1.1, blur=0.3, lines=0.015, zoom=1.05),
    ),
)


def write_hospitals(
    folder: Path,
    seed: int = 0,
    settings: Mapping[str, object] | None = None,
    hospitals: Sequence[Hospital] = HOSPITALS,
) -> None:
    """The same `seed` gives the same files."""
    for hospital in hospitals:
        rng = np.random.default_rng(derive_seed(seed, hospital.name))
        _write_hospital(folder / hospital.name, hospital, rng)
    joined = {hospital.name: hospital.joined for hospital in hospitals}
    # The synthetic images are too small to gain from the size that either task has by default.
    small, given = {"image": {"size": 112}}, dict(settings or {"positive": ["carcinoma"]})
    write_synthetic_toml(folder, "Seven hospitals", joined, small | given)


def write_masked_hospitals(folder: Path) -> None:
    write_hospitals(folder, settings={"task": "segmentation"})


def _write_hospital(folder: Path, hospital: Hospital, rng: np.random.Generator) -> None:
    (folder / "images").mkdir(parents=True)
    (folder / "masks").mkdir()
    rows, patients = [], itertools.count(1)
    for label, remaining in zip(CLASSES, hospital.images, strict=False):
        while remaining:
            patient = f"{hospital.name[0]}{next(patients):03d}"
            lesion = patients_lesion(label, rng)
            acquired = hospital.joined - timedelta(days=int(rng.integers(1, 365)))
            views = min(int(rng.choice([1, 2, 3], p=[0.75, 0.17, 0.08])), remaining)
            remaining -= views
            for view in range(1, views + 1):
                file = f"images/{patient}_{view}.{'dcm' if hospital.dicom else 'png'}"
                mask_file = f"masks/{patient}_{view}.png"
                picture, mask = draw(lesion, hospital.scanner, rng)
                Image.fromarray(mask).save(folder / mask_file)
                if hospital.dicom:
                    write_capture(folder / file, picture, hospital.dicom, patient, acquired)
                else:
                    Image.fromarray(picture).save(folder / file)
                row = {"file": file, "label": label, "patient_id": patient, "mask": mask_file}
                rows.append({**row, "acquired": acquired})
    write_labels(folder, rows)
