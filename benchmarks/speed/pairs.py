"""Time things in turn, so that whatever else the machine does falls on all of them alike."""

import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch

SHORT_REPEATS = 7
_LAUNCH = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print("peak", resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


@dataclass(frozen=True)
class Bench:
    folder: Path
    data: Path
    repeats: int
    device: str
    """As torch names it."""
    backbone: str
    """The real one's name or folder."""
    tiny: Path
    """The folder of the one that stands in for a GPU."""

    @property
    def on_gpu(self) -> bool:
        return self.device != "cpu"

    @property
    def real(self) -> dict[str, Any]:
        """The settings for the real backbone. On a GPU the images have 224 pixels."""
        return {"backbone.name": self.backbone} | ({"image.size": 224} if self.on_gpu else {})


@dataclass(frozen=True)
class Row:
    measure: str
    values: Sequence[float]
    at_least: float | None = None
    at_most: float | None = None

    @property
    def met(self) -> bool | None:
        if self.at_least is not None:
            return median(self.values) >= self.at_least
        return None if self.at_most is None else median(self.values) <= self.at_most

    def record(self) -> dict[str, Any]:
        values = [float(value) for value in self.values]
        return asdict(self) | {"values": values, "median": median(values), "met": self.met}

    def __str__(self) -> str:
        bounds = {"at least": self.at_least, "at most": self.at_most}
        target = "".join(f"{word} {bound:g}" for word, bound in bounds.items() if bound is not None)
        met = "" if self.met is None else "yes" if self.met else "**no**"
        middle, spread = median(self.values), f"{min(self.values):.3g} to {max(self.values):.3g}"
        cells = (self.measure, f"{middle:.3g}", spread, str(len(self.values)), target, met)
        return f"| {' | '.join(cells)} |"


class Finished(NamedTuple):
    output: str
    seconds: float
    peak_megabytes: float


def ratios(above: Sequence[float], below: Sequence[float]) -> list[float]:
    return [a / b for a, b in zip(above, below, strict=True)]


def wait_for_device() -> None:
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()


def interleaved(works: Mapping[str, Callable[[], object]]) -> dict[str, list[float]]:
    """The seconds of each work in each repeat, after one to warm up. The order alternates."""
    seconds: dict[str, list[float]] = {name: [] for name in works}
    for repeat in range(1 + SHORT_REPEATS):
        for name in list(works)[:: -1 if repeat % 2 else 1]:
            started = time.perf_counter()
            works[name]()
            wait_for_device()
            seconds[name].append(time.perf_counter() - started)
    return {name: times[1:] for name, times in seconds.items()}


def python(*arguments: object) -> str:
    """The output of a Python process of its own."""
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", check=False)
    if done.returncode:
        raise RuntimeError(f"{command} failed:\n{done.stderr}")
    return done.stdout


def measured(*arguments: object) -> Finished:
    """As `python`, through a small process: a child's peak counts from its parent's memory."""
    started = time.perf_counter()
    output, _, kilobytes = python("-c", _LAUNCH, sys.executable, *arguments).rpartition("peak ")
    return Finished(output, time.perf_counter() - started, int(kilobytes) / 1024)
