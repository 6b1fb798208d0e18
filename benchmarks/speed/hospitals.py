"""Seventy hospitals against seven of the same size; then prediction with what they learnt."""

import json
from collections.abc import Iterator
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import prediction
from pairs import Bench, Row, measured, ratios

from server.store.workspace import Workspace
from sites.demos.hospitals import Hospital, write_hospitals
from sites.demos.lesions import Scanner

_FEW, _MANY = 7, 70
_IMAGES_OF_EACH_CLASS = (10, 10, 10)


def rows(bench: Bench) -> Iterator[Row]:
    data = {
        count: write_federation(bench.folder / f"data-{count}", count) for count in (_FEW, _MANY)
    }
    figures: dict[int, list[tuple[float, float, float]]] = {count: [] for count in data}
    for seed in range(bench.repeats):
        for count in data:
            folder = bench.folder / f"{count}-{seed}"
            run = measured(
                *("-m", "fedsim", "run", "--data", data[count], "--json", "--device", "cpu"),
                *("--seed", seed, "--set", f"evaluation.every={count // _FEW}"),
                *("--workspace", folder / "runs", "--cache", folder / "cache"),
            )
            training = sum(json.loads(run.output)["seconds"])
            figures[count].append((training, run.peak_megabytes, run.seconds))
    many, few = (zip(*figures[count], strict=True) for count in (_MANY, _FEW))
    training_time, memory, whole = map(ratios, many, few)
    yield Row("70 hospitals over 7: training time", training_time, at_most=11)
    yield Row("70 hospitals over 7: peak memory", memory, at_most=1.5)
    yield Row("70 hospitals over 7: the whole run, with `evaluation.every` 10 and 1", whole)
    yield from prediction.rows(data[_MANY], Workspace(bench.folder / f"{_MANY}-0" / "runs"))


def write_federation(folder: Path, count: int) -> Path:
    """A synthetic one of small hospitals, each with a scanner of its own."""
    rng, hospitals = np.random.default_rng(0), []
    for number in range(count):
        red, green, blue, gamma, blur, zoom = rng.uniform(0.75, 1.3, 6).tolist()
        noise, vignette, lines = rng.uniform(0, [0.06, 0.6, 0.03]).tolist()
        scanner = Scanner((red, green, blue), gamma, blur, noise, vignette, lines, zoom)
        joined = date(2015, 1, 1) + timedelta(weeks=number)
        hospitals.append(Hospital(f"site-{number}", joined, _IMAGES_OF_EACH_CLASS, scanner))
    write_hospitals(folder, hospitals=hospitals)
    return folder
