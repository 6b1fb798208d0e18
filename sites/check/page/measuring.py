"""Sizes, spacings and intensities, taken from each image while the gate decodes it."""

from collections.abc import Sequence
from statistics import median_low
from typing import NamedTuple

import numpy as np

from fedsim.settings.sections import Settings
from sites.features.preprocessing import preprocess
from sites.imaging import Scan

BINS = 32


class Measures(NamedTuple):
    size: tuple[int, ...]
    """Width and height, or along x, y and z."""
    spacing: tuple[float, ...] | None
    """Millimetres, in the same order."""
    lowest: float
    highest: float
    brightness: float
    """The mean of the model's input, from 0 to 1."""
    histogram: tuple[float, ...]
    """The shares of that input's values in `BINS` equal bins."""


class Measuring:
    """An `Onlooker` of the gate."""

    ahead = 64

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.found: dict[str, Measures] = {}
        """By the image's digest."""

    def glance(self, digest: str, scan: Scan) -> Measures:
        seen = preprocess(scan, self.settings).numpy().clip(0, 1)
        counts = np.bincount(np.minimum(seen * BINS, BINS - 1).astype(int).ravel(), minlength=BINS)
        size, spacing, values = scan.pixels.shape, scan.spacing, scan.measured
        if not scan.is_volume:
            size, spacing = (size[2], size[1]), spacing and spacing[::-1]
        ends, shares = (float(values.min()), float(values.max())), (counts / seen.size).tolist()
        return Measures(size, spacing, *ends, float(seen.mean()), tuple(shares))

    def take(self, digest: str, glanced: Measures, *, is_volume: bool) -> None:
        self.found[digest] = glanced

    def finish(self) -> None:
        pass


def sizes(measures: Sequence[Measures]) -> str:
    return _spread([each.size for each in measures], "d")


def spacings(measures: Sequence[Measures]) -> str:
    if not (known := [each.spacing for each in measures if each.spacing]):
        return "not in the files"
    unknown = len(measures) - len(known)
    return _spread(known, ".3g") + (f"\nnot in {unknown:,} of the files" if unknown else "")


def values(measures: Sequence[Measures]) -> str:
    return f"{min(m.lowest for m in measures):g} to {max(m.highest for m in measures):g}"


def brightness(measures: Sequence[Measures]) -> str:
    return _spread([(each.brightness,) for each in measures], ".2f")


def histogram(measures: Sequence[Measures]) -> list[float]:
    """Each image counts alike."""
    return list(np.mean([each.histogram for each in measures], axis=0).tolist())


def _spread(rows: Sequence[Sequence[float]], spec: str) -> str:
    """The median of each axis, and its range unless all are alike."""
    axes = [*zip(*rows, strict=False)]
    least, middle, most = (
        " \u00d7 ".join(format(pick(axis), spec) for axis in axes)
        for pick in (min, median_low, max)
    )
    return middle if least == most else f"{middle}\n({least} to {most})"
