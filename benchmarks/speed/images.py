"""Ten times the images at one hospital, and then 100,000 in 20, with the tiny backbone.

Each is a cold `fedsim run` with default settings, in a process of its own.
"""

import json
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from pairs import Bench, Finished, Row, measured
from PIL import Image

from fedsim.cores import usable_cores
from sites.demos.writing import write_labels

_FEW = 2_000


def rows(bench: Bench) -> Iterator[Row]:
    few, many = run(bench, 1, _FEW), run(bench, 1, 10 * _FEW)
    title = f"{10 * _FEW:,} images over {_FEW:,}"
    yield Row(f"{title}: time", [many.seconds / few.seconds], at_most=10)
    yield Row(f"{title}: peak memory", [many.peak_megabytes / few.peak_megabytes], at_most=1.3)
    largest = run(bench, 20, 5_000)
    title, score = "100,000 images in 20 hospitals", json.loads(largest.output)["summary"]
    yield Row(f"{title}: seconds", [largest.seconds])
    yield Row(f"{title}: peak memory in MB", [largest.peak_megabytes])
    yield Row(f"{title}: balanced accuracy within sites", [score["site_mean_balanced"]])


def run(bench: Bench, sites: int, cases: int) -> Finished:
    folder = bench.folder / f"{sites}-{cases}"
    with ThreadPoolExecutor(usable_cores()) as writers:
        list(writers.map(lambda site: _write_site(folder / "data", site, cases), range(sites)))
    finished = measured(
        *("-m", "fedsim", "run", "--data", folder / "data", "--json", "--device", bench.device),
        *("--set", f"backbone.name={bench.tiny}"),
        *("--workspace", folder / "runs", "--cache", folder / "cache"),
    )
    shutil.rmtree(folder)
    return finished


def _write_site(data: Path, site: int, cases: int) -> None:
    """Distinct 224-pixel JPEG files of two classes, two for each patient."""
    rng, folder, rows = np.random.default_rng(site), data / f"site-{site}", []
    folder.mkdir(parents=True)
    for index in range(cases):
        label, file = index // 2 % 2, f"{index}.jpg"
        blobs = rng.integers(site, 200 + 30 * label + site, (14, 14, 3), dtype=np.uint8)
        Image.fromarray(blobs).resize((224, 224)).save(folder / file)
        rows.append(
            {"file": file, "label": label, "patient_id": index // 2, "acquired": 2000 + site}
        )
    write_labels(folder, rows)
