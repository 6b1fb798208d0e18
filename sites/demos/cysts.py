"""Draw synthetic MRI crops of a pancreas, whose cyst and duct show one of three grades of risk.

Lengths are in millimetres. The grades' ranges overlap, so some volumes are truly ambiguous.
"""

from dataclasses import dataclass

import nibabel
import numpy as np
from nibabel.orientations import axcodes2ornt, ornt_transform
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter
from scipy.special import expit

_FIELD = np.array([80.0, 70.0, 48.0])


@dataclass(frozen=True)
class Grade:
    cyst_radius: float
    duct_radius: float
    nodule_chance: float


@dataclass(frozen=True)
class Protocol:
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


def draw_volume(grade: Grade, protocol: Protocol, rng: np.random.Generator) -> nibabel.Nifti1Image:
    spacing = np.array(protocol.spacing)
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
        fluid *= 1 - ball(
            centre + 0.6 * radius * direction / np.linalg.norm(direction), radius / 2.5
        )
    image += fluid * (protocol.fluid - image)

    image *= 1 + rng.normal(0, 0.003) * y
    image = np.abs(image + protocol.noise * rng.normal(size=shape)) * protocol.gain
    ras = nibabel.Nifti1Image(image.astype(np.int16), np.diag([*spacing, 1]))
    ras.header.set_xyzt_units("mm")
    turn = ornt_transform(axcodes2ornt("RAS"), axcodes2ornt(protocol.axes))
    stored: nibabel.Nifti1Image = ras.as_reoriented(turn)
    return stored
