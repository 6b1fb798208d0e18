"""A federation whose cases have one to three views, and whose label shows only in the region."""

import numpy as np
from PIL import Image

from tests.helpers import COLOURS, write_table

BOTH = {"by_case": True, "region.by": "mask", "region.margin": 0.1}
LABELS = ("green", "red")


def add_view(site, name, label, rng):
    """A square of the label's colour, and one of the other's beside it."""
    pixels, mask = rng.normal(90, 20, (24, 40, 3)), np.zeros((24, 40), np.uint8)
    top, lefts = rng.integers(0, 12), rng.permutation([2, 24])
    for left, colour in zip(lefts, sorted(LABELS, key=label.__ne__), strict=True):
        pixels[top : top + 12, left : left + 14] = rng.normal(COLOURS[colour], 50, (12, 14, 3))
    mask[top : top + 12, lefts[0] : lefts[0] + 14] = 255
    files = {"file": f"images/{name}.png", "mask": f"drawn/{name}.png"}
    for file, values in zip(files.values(), (pixels.clip(0, 255), mask), strict=True):
        (site / file).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(values.astype(np.uint8)).save(site / file)
    return files | {"box": f"x={lefts[0]}:{lefts[0] + 14} y={top}:{top + 12}", "label": label}


def write_views(site, cases=24, acquired="2020", doubt=0.0):
    """A case's files do not sort side by side. A share `doubt` of views shows the other label."""
    rng, rows = np.random.default_rng([*site.name.encode()]), []
    for number in range(cases):
        label = LABELS[number % 2]
        said = {"patient_id": f"{site.name}{number}", "case_id": f"c{number}", "acquired": acquired}
        said |= {name: int(name == label) for name in LABELS}
        for view in range(1 + number % 3):
            shown = LABELS[(number + (rng.random() < doubt)) % 2]
            rows.append(add_view(site, f"v{view}n{number}", shown, rng) | {"label": label} | said)
    write_table(site / "labels.csv", rows)
    return rows


def write_pair(folder, cases=24, doubt=0.0):
    write_views(folder / "north", cases, "2015", doubt)
    write_views(folder / "east", cases, "2019", doubt)
    return folder
