"""A federation whose sites gain, lose and correct cases."""

import csv
import json

import numpy as np
from PIL import Image

from server.store import Journal, Workspace
from sites.cases.state import RunState
from tests.helpers import COLOURS, SIDE, write_table


def rows_of(site):
    with (site / "labels.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def edit(site, change):
    """`change` gives each row anew, or None to take it out."""
    write_table(site / "labels.csv", [*filter(None, map(change, rows_of(site)))])


def add(site, counts, acquired="2023", border=0, patient="{label}{acquired}n{index}", **columns):
    """Further pictures like those of `write_site`. Returns their rows."""
    old = rows_of(site) if site.exists() else []
    (site / "images").mkdir(parents=True, exist_ok=True)
    rng, rows = np.random.default_rng([*f"{site.name}{acquired}{counts}".encode()]), []
    for label, count in counts.items():
        for index in range(count):
            pixels = rng.normal(COLOURS.get(label, 120), 30, (SIDE, SIDE, 3))
            pixels[:4] = rng.normal(border, 5, (4, SIDE, 3))
            file = f"images/{acquired}-{label}-{index}.png"
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(site / file)
            who = patient.format(label=label, acquired=acquired, index=index)
            rows.append({"file": file, "label": label, "patient_id": who, "acquired": acquired})
    write_table(
        site / "labels.csv",
        [dict.fromkeys(columns, "") | row for row in old] + [row | columns for row in rows],
    )
    return rows


def cases_of(cache, run, site):
    return RunState(cache, run, site).manifest().cases


def sides_of(cache, run, site):
    return {case.patient_id: case.split for case in cases_of(cache, run, site)}


def model_of(workspace, report):
    return Journal(Workspace(workspace), report["run"]).read("model")


def reported(result):
    assert result.code == 0, result.err
    return json.loads(result.out)
