"""Draw synthetic lesions. The class shows in outline and texture; the scanner in everything else.

The classes' ranges overlap, so some images are truly ambiguous.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter
from scipy.special import expit

Field = NDArray[np.float64]

SIZE = 128


@dataclass(frozen=True)
class Lesion:
    """Lengths are fractions of the image's side."""

    radius: float = 0.22
    elongation: float = 1.15
    lobes: float = 0.03
    spikes: float = 0.0
    darkness: float = 0.5
    mottle: float = 0.05
    specks: float = 0.0
    rim: float = 0.0


@dataclass(frozen=True)
class Scanner:
    tint: tuple[float, float, float]
    gamma: float = 1.0
    blur: float = 0.5
    noise: float = 0.02
    vignette: float = 0.0
    lines: float = 0.0
    zoom: float = 1.0


CLASSES = {
    "cyst": Lesion(lobes=0.04, darkness=0.6, mottle=0.04, rim=0.06),
    "nodule": Lesion(elongation=1.35, lobes=0.07, darkness=0.48, mottle=0.08),
    "carcinoma": Lesion(lobes=0.09, spikes=0.08, darkness=0.52, mottle=0.09),
    "calcification": Lesion(lobes=0.06, darkness=0.48, mottle=0.07, specks=3),
    "abscess": Lesion(lobes=0.07, darkness=0.42, mottle=0.09, rim=0.2),
}


def patients_lesion(label: str, rng: np.random.Generator) -> Lesion:
    """One patient's lesion: the class's typical one, varied, with a trace of the other classes."""
    typical = CLASSES[label]

    def vary(value: float, spread: float, trace: float = 0.0) -> float:
        return float(value * rng.lognormal(0, spread) + trace * rng.exponential())

    return Lesion(
        radius=vary(typical.radius, 0.15),
        elongation=vary(typical.elongation, 0.12),
        lobes=vary(typical.lobes, 0.35),
        spikes=vary(typical.spikes, 0.4, trace=0.015),
        darkness=min(vary(typical.darkness, 0.18), 0.9),
        mottle=vary(typical.mottle, 0.35),
        specks=vary(typical.specks, 0.4, trace=0.1),
        rim=vary(typical.rim, 0.35, trace=0.025),
    )


def draw(
    lesion: Lesion, scanner: Scanner, rng: np.random.Generator
) -> tuple[NDArray[np.uint8], NDArray[np.bool_]]:
    """One RGB view [SIZE, SIZE, 3] of the lesion, at a random place and angle, and its mask."""
    rows, columns = np.mgrid[:SIZE, :SIZE] / SIZE - 0.5
    place = (columns + 1j * rows - complex(*rng.uniform(-0.1, 0.1, 2))) / scanner.zoom
    place = place * np.exp(2j * np.pi * rng.random())
    stretch = np.sqrt(lesion.elongation)
    place = place.real / stretch + 1j * place.imag * stretch
    angle = np.angle(place)
    outline = 1 + lesion.lobes * _waves(angle, 2, 6, rng)
    outline += lesion.spikes * _waves(angle, 9, 17, rng)
    depth = outline - np.abs(place) / lesion.radius
    inside = expit(depth / 0.035)

    tissue = 0.6 + 0.05 * _texture(9, rng) + 0.03 * _texture(1.5, rng)
    image = tissue * (1 - lesion.darkness * inside)
    image += lesion.mottle * 0.6 * inside * _texture(2, rng)
    image += lesion.rim * np.exp(-((depth / 0.12) ** 2))
    for _ in range(rng.poisson(lesion.specks)):
        speck = 0.7 * lesion.radius * np.sqrt(rng.random()) * np.exp(2j * np.pi * rng.random())
        image += 0.5 * np.exp(-((np.abs(place - speck) / 0.016) ** 2))

    image = gaussian_filter(image, scanner.blur)
    image *= 1 - scanner.vignette * 2 * (rows**2 + columns**2)
    image += scanner.lines * np.sin(rows * SIZE * 1.3) + scanner.noise * rng.normal(size=rows.shape)
    colour = np.clip(image, 0, 1)[..., None] ** scanner.gamma * np.array(scanner.tint)
    return (np.clip(colour * rng.normal(1, 0.04), 0, 1) * 255).astype(np.uint8), depth > 0


def _waves(angle: Field, lowest: int, highest: int, rng: np.random.Generator) -> Field:
    """A closed curve of unit deviation, with `lowest` to `highest` bumps on the way round."""
    orders = np.arange(lowest, highest)
    phases = rng.uniform(0, 2 * np.pi, len(orders))
    return np.asarray(np.cos(angle[..., None] * orders + phases).sum(-1) / np.sqrt(len(orders) / 2))


def _texture(grain: float, rng: np.random.Generator) -> Field:
    noise = gaussian_filter(rng.normal(size=(SIZE, SIZE)), grain)
    return np.asarray(noise / noise.std())
