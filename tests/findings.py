"""Small federations whose images have several findings."""

import numpy as np
from PIL import Image

from tests.helpers import SIDE, write_table

CHANNELS = ("red", "green", "blue")


def finding_rows(folder, recorded=CHANNELS, acquired="2020", border=0, cases=40):
    """Each finding brightens its own channel. Only the `recorded` ones get a column."""
    rng, rows = np.random.default_rng([*f"{folder.name}{acquired}".encode()]), []
    folder.mkdir(parents=True, exist_ok=True)
    for index in range(cases):
        has = dict(zip(CHANNELS, (index % 2, index // 2 % 2, index // 4 % 2), strict=True))
        pixels = rng.normal([60 + 120 * own for own in has.values()], 30, (SIDE, SIDE, 3))
        pixels[:4] = rng.normal(border, 5, (4, SIDE, 3))
        file = f"{acquired}-{index:03d}.png"
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / file)
        row = {"file": file, "patient_id": f"p{acquired}n{index}", "acquired": acquired}
        rows.append(row | {name: has[name] for name in recorded})
    return rows


def write_finding_site(folder, *given, **options):
    write_table(folder / "labels.csv", finding_rows(folder, *given, **options))


def write_finding_federation(folder, cases=80):
    """North has blue in half of its images, and does not record it."""
    write_finding_site(folder / "north", ("red", "green"), "2015", cases=cases)
    write_finding_site(folder / "east", CHANNELS, "2019", border=128, cases=cases)
    (folder / "federation.toml").write_text("[settings]\ntask = 'multilabel'\n")
    return folder
