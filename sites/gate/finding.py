"""Fingerprint each listed case, and decode it unless the cache knows what that would show."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from fedsim.errors import InputError
from fedsim.settings.sections import Settings
from fedsim.tasks import TASKS
from sites.cases.masks.values import MaskValues, inspect_mask
from sites.cases.reading import case_fingerprint, mask_fingerprint, read_case, region_fingerprint
from sites.cases.regions import Marked, grid, window
from sites.catalogue.case import Case
from sites.gate.looks import Look, LookCache, Onlooker, look_at
from sites.imaging.limits import decode_each

_PACKED = 2000
"""A check that is interrupted has to decode at most so many images again."""


class Found(NamedTuple):
    look: Look
    notes: tuple[str, ...] = ()
    mask: tuple[str, MaskValues] | None = None
    region: tuple[str, float] | None = None
    """Its fingerprint, and the share of the image that is kept."""


def find_each(
    root: Path,
    cases: Sequence[Case],
    settings: Settings,
    cache: LookCache | None,
    onlooker: Onlooker | None,
    every_frame: bool,
) -> Iterator[tuple[Case, Found | str]]:
    """Each case in turn, with what it shows or why it cannot be read."""
    known, has_masks = cache.read(root) if cache else {}, TASKS[settings.task].has_masks

    def attempt(case: Case) -> tuple[Found | str, object]:
        try:
            digest = case_fingerprint(root, case)
            if (look := known.get(digest)) and not (has_masks or case.crop):
                return Found(look), None
            scan = read_case(root, case, settings.image, every_frame=every_frame)
            found = Found(look or look_at(scan, digest, settings.image), scan.notes)
            if has_masks:
                values = inspect_mask(root, case, scan, settings.image)
                found = found._replace(mask=(mask_fingerprint(root, case), values))
            if isinstance(scan, Marked):
                kept = math.prod(b - a for a, b in window(scan, settings.region.margin))
                region = region_fingerprint(root, case), kept / math.prod(grid(scan))
                found = found._replace(region=region)
        except InputError as error:
            return str(error), None  # Its traceback would keep the pixels alive.
        return found, onlooker and onlooker.glance(digest, scan)

    results = (
        decode_each(cases, attempt, onlooker.ahead) if onlooker else decode_each(cases, attempt)
    )
    new: list[Look] = []
    for number, (case, (found, glanced)) in enumerate(zip(cases, results, strict=True), start=1):
        if isinstance(found, Found):
            new += [found.look] * (found.look.digest not in known)
            if onlooker:
                onlooker.take(found.look.digest, glanced, is_volume=found.look.is_volume)
        if cache and new and (len(new) == _PACKED or number == len(cases)):
            cache.add(root, new)
            new = []
        yield case, found
    if onlooker:
        onlooker.finish()
