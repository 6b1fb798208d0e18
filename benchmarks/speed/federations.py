"""Synthetic federations of any number of small hospitals, each with a scanner of its own."""

from datetime import date, timedelta
from pathlib import Path

import numpy as np

from sites.demos.hospitals import Hospital, write_hospitals
from sites.demos.lesions import Scanner

IMAGES_OF_EACH_CLASS = (10, 10, 10)


def write_federation(folder: Path, count: int) -> Path:
    rng, hospitals = np.random.default_rng(0), []
    for number in range(count):
        red, green, blue, gamma, blur, zoom = rng.uniform(0.75, 1.3, 6).tolist()
        noise, vignette, lines = rng.uniform(0, [0.06, 0.6, 0.03]).tolist()
        scanner = Scanner((red, green, blue), gamma, blur, noise, vignette, lines, zoom)
        joined = date(2015, 1, 1) + timedelta(weeks=number)
        hospitals.append(Hospital(f"site-{number}", joined, IMAGES_OF_EACH_CLASS, scanner))
    write_hospitals(folder, hospitals=hospitals)
    return folder
