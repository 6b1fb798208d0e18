"""Seven invented MRI centres with the sizes of Cyst-X's, written as a federation of NIfTI files."""

from dataclasses import dataclass
from datetime import date
from pathlib import Path

import numpy as np

from fedsim.fingerprints import derive_seed
from sites.demos.cysts import GRADES, Protocol, draw_volume
from sites.demos.layout import write_labels, write_synthetic_toml


@dataclass(frozen=True)
class Centre:
    name: str
    joined: date
    volumes: tuple[int, int, int]
    """For each grade. They add up to a centre's cases in table 3 of DK-DDIL's supplement."""
    protocol: Protocol


CENTRES = (
    Centre(
        "Aldersmoor", date(2016, 2, 1), (45, 80, 25), Protocol((1.2, 1.2, 3), "LPS", 1.9, 400, 0.1)
    ),
    Centre(
        "Corvane Bay", date(2017, 6, 5), (28, 46, 60), Protocol((1, 1, 4), "RAS", 0.15, 900, 0.07)
    ),
    Centre(
        "Dunmarrow",
        date(2018, 10, 8),
        (45, 122, 19),
        Protocol((1.5, 1.5, 2), "LAS", 2.3, 120, 0.14),
    ),
    Centre(
        "Elmsgarth", date(2020, 1, 13), (3, 8, 5), Protocol((1.4, 1.4, 5), "LPI", 0.25, 2000, 0.09)
    ),
    Centre(
        "Hollinmere", date(2021, 7, 19), (5, 10, 9), Protocol((1.3, 3, 1.3), "LIP", 1.7, 600, 0.08)
    ),
    Centre(
        "Kestlewick",
        date(2023, 3, 6),
        (12, 44, 18),
        Protocol((1.1, 1.1, 2.5), "PIR", 0.1, 250, 0.11),
    ),
    Centre(
        "Wyndlecombe",
        date(2025, 9, 1),
        (28, 34, 16),
        Protocol((1.6, 1.6, 3), "RPS", 2.1, 1500, 0.12),
    ),
)


def write_centres(folder: Path, seed: int = 0) -> None:
    """The same `seed` gives the same volumes."""
    for centre in CENTRES:
        rng, site = np.random.default_rng(derive_seed(seed, centre.name)), folder / centre.name
        (site / "images").mkdir(parents=True)
        rows = []
        for number, label in enumerate(np.repeat(list(GRADES), centre.volumes).tolist(), start=1):
            file = f"images/p{number:03d}.nii.gz"
            draw_volume(GRADES[label], centre.protocol, rng).to_filename(site / file)
            rows.append({"file": file, "label": label, "patient_id": f"p{number:03d}"})
        write_labels(site, rows)
    write_synthetic_toml(folder, "Seven MRI centres", {c.name: c.joined for c in CENTRES})
