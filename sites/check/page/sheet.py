"""A few of a site's training cases, drawn from the very tensors that the backbone would get."""

from base64 import b64encode
from collections import Counter
from colorsys import hsv_to_rgb
from io import BytesIO
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

from fedsim.settings.sections import Settings
from sites.cases.manifest import Manifest
from sites.cases.masks.legend import read_mask
from sites.cases.reading import reread_case
from sites.catalogue.case import Case
from sites.features.preprocessing import Geometry, preprocess

_IMAGES, _VOLUMES, _SLICES = 12, 4, 6
_OUTLINE_SIDE = 300


class View(NamedTuple):
    image: str
    """A PNG with the input's own pixels, in base 64."""
    outline: str
    """A finer, transparent one to lay over it. Blank without a mask."""
    caption: str


class Sample(NamedTuple):
    file: str
    classes: list[str]
    views: list[View]


def colour(place: int) -> tuple[int, ...]:
    """Of a structure, from 0. Steps of the golden angle keep neighbours apart."""
    return tuple(round(255 * part) for part in hsv_to_rgb((0.5 + 0.618 * place) % 1, 0.9, 1))


def samples(
    root: Path, manifest: Manifest, floor: int, structures: list[str], settings: Settings
) -> list[Sample]:
    """`structures` are those of all sites, so that each has one colour."""
    return [
        Sample(
            case.file, manifest.classes_of(case), _views(root, case, manifest, structures, settings)
        )
        for case in chosen(manifest, floor)
    ]


def chosen(manifest: Manifest, floor: int) -> list[Case]:
    """Of the cases that would be taught: of each class in turn, and of new patients first.

    Their order is that of their digests, which is as good as random and the same every time.
    """
    taught = manifest.select("train", manifest.taught(floor))
    seen, ranks = Counter[object](), {}
    ordered = sorted(taught, key=lambda case: manifest.digests[case.file])
    for case in ordered:
        ranks[case.file] = seen[own := (case.patient, *manifest.classes_of(case))]
        seen[own] += 1
    turns, shown = {}, Counter[str]()
    for case in sorted(ordered, key=lambda case: ranks[case.file]):
        classes = manifest.classes_of(case) or [""]
        turns[case.file] = min(shown[name] for name in classes)
        shown.update(classes)
    few = sorted(ordered, key=lambda case: turns[case.file])
    return sorted(few[: _VOLUMES if manifest.is_volume else _IMAGES], key=manifest.classes_of)


def _views(
    root: Path, case: Case, manifest: Manifest, structures: list[str], settings: Settings
) -> list[View]:
    scan = reread_case(root, case, settings.image)
    pixels = (255 * preprocess(scan, settings).clamp(0, 1)).round().byte().numpy()
    mask = None
    if manifest.masks:
        drawn = read_mask(root, case, manifest.masks.legend, structures, settings.image)
        mask = Geometry.of(scan, settings).fit_mask(torch.from_numpy(drawn)).numpy()
    if not scan.is_volume:
        return [View(_png(pixels.transpose(1, 2, 0)), "" if mask is None else _outline(mask), "")]
    depth = pixels.shape[1]
    among = np.flatnonzero(mask.any((1, 2))) if mask is not None and mask.any() else range(depth)
    places = {int(among[int((step + 0.5) * len(among) / _SLICES)]) for step in range(_SLICES)}
    return [
        View(_png(channel[at]), "" if mask is None else _outline(mask[at]), f"{at + 1} of {depth}")
        for channel in pixels
        for at in sorted(places)
    ]


def _outline(mask: NDArray[np.uint8]) -> str:
    """Inside each structure's edge."""
    zoom = max(1, round(_OUTLINE_SIDE / max(mask.shape)))
    fine = mask.repeat(zoom, 0).repeat(zoom, 1)
    edge = ndimage.morphological_gradient(fine, 5, mode="constant") > 0
    palette = [(0, 0, 0, 0), *((*colour(place), 255) for place in range(int(mask.max())))]
    return _png(np.array(palette, np.uint8)[fine * edge])


def _png(pixels: NDArray[np.uint8]) -> str:
    file = BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return b64encode(file.getvalue()).decode()
