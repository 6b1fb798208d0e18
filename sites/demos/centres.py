"""Seven invented MRI centres with the sizes of Cyst-X's, written as a federation of NIfTI files.

Each is a crop of a pancreas, whose cyst and duct show one of three grades of risk. Lengths are in
millimetres. The grades' ranges overlap, so some volumes are truly ambiguous.
"""

from dataclasses import dataclass
from datetime import date
from pathlib import Path

import nibabel
import numpy as np
from nibabel.orientations import axcodes2ornt, ornt_transform
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter
from scipy.special import expit

from fedsim.fingerprints import derive_seed
from sites.demos.writing import write_labels, write_synthetic_toml

_FIELD = np.array([80.0, 70.0, 48.0])


@dataclass(frozen=True)
class Grade:
    cyst_radius: float
    duct_radius: float
    nodule_chance: float


@dataclass(frozen=True)
class Centre:
    name: str
    joined: date
    volumes: tuple[int, int, int]
    """For each grade. They add up to a centre's cases in table 3 of DK-DDIL's supplement."""
    spacing: tuple[float, float, float]
    axes: str
    """The orientation on disk, such as LPS."""
    fluid: float
    """Its brightness, where the gland's is 1: above in T2-weighted scans, below in T1."""
    gain: float
    noise: float


GRADES = {
    "no risk": Grade(cyst_radius=3.0, duct_radius=1.0, nodule_chance=0.0),
    "low risk": Grade(cyst_radius=7.5, duct_radius=1.3, nodule_chance=0.05),
    "high risk": Grade(cyst_radius=12.0, duct_radius=2.6, nodule_chance=0.75),
}
CENTRES = (
    Centre("Aldersmoor", date(2016, 2, 1), (45, 80, 25), (1.2, 1.2, 3), "LPS", 1.9, 400, 0.1),
    Centre("Corvane Bay", date(2017, 6, 5), (28, 46, 60), (1, 1, 4), "RAS", 0.15, 900, 0.07),
    Centre("Dunmarrow", date(2018, 10, 8), (45, 122, 19), (1.5, 1.5, 2), "LAS", 2.3, 120, 0.14),
    Centre("Elmsgarth", date(2020, 1, 13), (3, 8, 5), (1.4, 1.4, 5), "LPI", 0.25, 2000, 0.09),
    Centre("Hollinmere", date(2021, 7, 19), (5, 10, 9), (1.3, 3, 1.3), "LIP", 1.7, 600, 0.08),
    Centre("Kestlewick", date(2023, 3, 6), (12, 44, 18), (1.1, 1.1, 2.5), "PIR", 0.1, 250, 0.11),
    Centre("Wyndlecombe", date(2025, 9, 1), (28, 34, 16), (1.6, 1.6, 3), "RPS", 2.1, 1500, 0.12),
)


def draw_volume(grade: Grade, site: Centre, rng: np.random.Generator) -> nibabel.Nifti1Image:
    spacing = np.array(site.spacing)
    shape = np.round(_FIELD * rng.uniform(0.92, 1.08, 3) / spacing).astype(int)
    x, y, z = np.ix_(*((np.arange(n) - n / 2) * mm for n, mm in zip(shape, spacing, strict=True)))

    def ball(centre: NDArray[np.float64], radius: float) -> NDArray[np.float64]:
        a, b, c = (axis - at for axis, at in zip((x, y, z), centre, strict=True))
        return np.asarray(expit((radius - np.sqrt(a**2 + b**2 + c**2)) / 0.6))

    def texture(grain: float) -> NDArray[np.float64]:
        noise = gaussian_filter(rng.normal(size=shape), grain / spacing)
        return np.asarray(noise / noise.std())

    # The gland is a bent tube from left to right, with the duct along its middle.
    bend, tilt = rng.uniform(0.004, 0.012), rng.uniform(-0.2, 0.2)
    off_axis = np.hypot(y - 5 + bend * x**2, z - tilt * x)
    gland = expit(rng.uniform(11, 15) * (1 - (x / 42) ** 4) - off_axis)
    image = (0.55 + 0.1 * texture(4)) * (1 - gland) + gland * (1 + 0.06 * texture(1.5))

    along, radius = rng.uniform(-16, 16), grade.cyst_radius * rng.lognormal(0, 0.22)
    centre = np.array([along, 5 - bend * along**2, tilt * along]) + rng.normal(0, 3, 3)
    duct = gland * expit((grade.duct_radius * rng.lognormal(0, 0.25) - off_axis) / 0.4)
    fluid = np.maximum(ball(centre, radius), duct)
    if rng.random() < grade.nodule_chance:
        direction = rng.normal(size=3) * [1, 1, 0.3]
        nodule = centre + 0.6 * radius * direction / np.linalg.norm(direction)
        fluid *= 1 - ball(nodule, radius / 2.5)
    image += fluid * (site.fluid - image)

    image *= 1 + rng.normal(0, 0.003) * y
    image = np.abs(image + site.noise * rng.normal(size=shape)) * site.gain
    ras = nibabel.Nifti1Image(image.astype(np.int16), np.diag([*spacing, 1]))
    ras.header.set_xyzt_units("mm")
    turn = ornt_transform(axcodes2ornt("RAS"), axcodes2ornt(site.axes))
    stored: nibabel.Nifti1Image = ras.as_reoriented(turn)
    return stored


def write_centres(folder: Path, seed: int = 0) -> None:
    """The same `seed` gives the same volumes."""
    for centre in CENTRES:
        rng, site = np.random.default_rng(derive_seed(seed, centre.name)), folder / centre.name
        (site / "images").mkdir(parents=True)
        rows = []
        for number, label in enumerate(np.repeat(list(GRADES), centre.volumes).tolist(), start=1):
            file = f"images/p{number:03d}.nii.gz"
            draw_volume(GRADES[label], centre, rng).to_filename(site / file)
            rows.append({"file": file, "label": label, "patient_id": f"p{number:03d}"})
        write_labels(site, rows)
    write_synthetic_toml(folder, "Seven MRI centres", {c.name: c.joined for c in CENTRES}, {})
