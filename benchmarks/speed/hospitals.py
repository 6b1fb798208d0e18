"""A hundred hospitals against ten of the same size, with the tiny backbone."""

from collections.abc import Iterator
from datetime import date, timedelta
from pathlib import Path
from tempfile import mkdtemp

import numpy as np
from pairs import Bench, Finished, Row, measured

from sites.demos.hospitals import Hospital, write_hospitals
from sites.demos.lesions import Scanner

_IMAGES_OF_EACH_CLASS = (10, 10, 10)


def rows(bench: Bench) -> Iterator[Row]:
    data = {count: write_federation(bench.folder / f"data-{count}", count) for count in (10, 100)}

    def run(count: int, seed: int, every: int = 1) -> Finished:
        folder = Path(mkdtemp(dir=bench.folder))
        return measured(
            *("-m", "fedsim", "run", "--data", data[count], "--json", "--device", bench.device),
            *("--set", f"backbone.name={bench.tiny}", "--set", f"evaluation.every={every}"),
            *("--seed", seed, "--workspace", folder / "runs", "--cache", folder / "cache"),
        )

    few = [run(10, seed) for seed in range(bench.repeats)]
    yield Row("A whole run of 10 hospitals: seconds", [each.seconds for each in few])
    for every, what in ((1, "the full matrix"), (10, "`evaluation.every` 10 and 1")):
        pairs = [(run(100, seed, every), base) for seed, base in enumerate(few)]
        name = f"100 hospitals over 10, with {what}"
        yield Row(f"{name}: time", [a.seconds / b.seconds for a, b in pairs], at_most=15)
        yield Row(f"{name}: peak memory", [a.peak_megabytes / b.peak_megabytes for a, b in pairs])


def write_federation(folder: Path, count: int) -> Path:
    """A synthetic one of small hospitals, each with a scanner of its own."""
    rng, hospitals = np.random.default_rng(0), []
    for number in range(count):
        scanner = any_scanner(rng)
        joined = date(2015, 1, 1) + timedelta(weeks=number)
        hospitals.append(Hospital(f"site-{number}", joined, _IMAGES_OF_EACH_CLASS, scanner))
    write_hospitals(folder, hospitals=hospitals)
    return folder


def any_scanner(rng: np.random.Generator) -> Scanner:
    red, green, blue, gamma, blur, zoom = rng.uniform(0.75, 1.3, 6).tolist()
    noise, vignette, lines = rng.uniform(0, [0.06, 0.6, 0.03]).tolist()
    return Scanner((red, green, blue), gamma, blur, noise, vignette, lines, zoom)
