"""Three invented hospitals whose cases have up to three views, each with a mask and a box."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fedsim.fingerprints import derive_seed
from sites.demos.hospitals import HOSPITALS, Hospital
from sites.demos.lesions import CLASSES, draw, patients_lesion
from sites.demos.writing import write_labels, write_synthetic_toml

_CASES_OF_A_CLASS = 20
_FAR = 0.6
"""The lesions are small in their pictures, so that there is something to crop."""


def write_views(folder: Path) -> None:
    hospitals = HOSPITALS[:3]
    for hospital in hospitals:
        site = folder / hospital.name
        (site / "images").mkdir(parents=True)
        (site / "masks").mkdir()
        write_labels(site, [*_rows(site, hospital)])
    joined = {hospital.name: hospital.joined for hospital in hospitals}
    write_synthetic_toml(folder, "Several views", joined, {"image": {"size": 112}})


def _rows(site: Path, hospital: Hospital) -> Iterator[dict[str, object]]:
    rng = np.random.default_rng(derive_seed(0, "views", hospital.name))
    scanner = replace(hospital.scanner, zoom=_FAR * hospital.scanner.zoom)
    for number, label in enumerate([*CLASSES][:3] * _CASES_OF_A_CLASS, start=1):
        lesion, patient = patients_lesion(label, rng), f"{hospital.name[0]}{number:03d}"
        for view in range(1, 1 + int(rng.integers(1, 4))):
            picture, mask = draw(lesion, scanner, rng)
            files = {"file": f"images/{patient}_{view}.png", "mask": f"masks/{patient}_{view}.png"}
            Image.fromarray(picture).save(site / files["file"])
            Image.fromarray(mask).save(site / files["mask"])
            case = {"label": label, "patient_id": patient, "case_id": f"{patient}-a"}
            yield {**files, "box": _box(mask), **case}


def _box(mask: NDArray[np.bool_]) -> str:
    y, x = np.nonzero(mask)
    return f"x={x.min()}:{x.max() + 1} y={y.min()}:{y.max() + 1}"
