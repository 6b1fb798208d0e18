"""Draw each patient's split from who they are, so that nobody else's coming or going moves it.

Chance may then leave a small class without a test patient. Only there are a few moved.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

from fedsim.fingerprints import derive_seed
from fedsim.settings.sections import SplitSettings
from sites.catalogue.case import Split

Part = TypeVar("Part")
"""A split, or a fold."""

_FEWEST_HELD_OUT, _FEWEST_LEFT = 2, 4
"""Patients of a class that a part is given if its share comes to that many."""


class Unit(NamedTuple):
    """Cases that stay together: a patient, or several who have a picture in common."""

    key: str
    strata: frozenset[tuple[str, str]]
    """Site and class."""
    movable: bool
    """Not if another site has to come to the same answer."""
    may_test: bool = True


def draw(units: Sequence[Unit], settings: SplitSettings, seed: int) -> dict[Unit, Split]:
    open_units = [unit for unit in units if unit.may_test]
    stream: tuple[object, ...] = (seed, "validation")
    if settings.folds:
        shares = dict.fromkeys(range(1, settings.folds + 1), settings.test_share)
        folds = _divide(open_units, shares, seed, "fold")
        tested = {unit for unit, fold in folds.items() if fold == settings.fold}
        stream += (settings.fold,)
    else:
        sides = _divide(open_units, {False: 1 - settings.test, True: settings.test}, seed, "test")
        tested = {unit for unit, test in sides.items() if test}
    share = settings.validation / (1 - settings.test_share)
    rest: dict[Split, float] = {"train": 1 - share, "validation": share}
    splits = _divide([unit for unit in units if unit not in tested], rest, *stream)
    return {unit: splits.get(unit, "test") for unit in units}


def part_at(position: float, shares: Mapping[Part, float]) -> Part:
    """The part whose stretch of the interval from 0 to 1 holds `position`."""
    for part in reversed([*shares]):
        if (position := position - shares[part]) < 0:
            return part
    return next(iter(shares))


def _divide(
    units: Sequence[Unit], shares: Mapping[Part, float], *stream: object
) -> dict[Unit, Part]:
    parts = {unit: part_at(derive_seed(*stream, unit.key) / 2**60, shares) for unit in units}
    sizes = Counter(stratum for unit in units for stratum in unit.strata)
    held = Counter((stratum, parts[unit]) for unit in units for stratum in unit.strata)

    def spare(stratum: tuple[str, str], part: Part) -> int:
        size = sizes[stratum]
        due, taught = round(shares[part] * size), min(size, _FEWEST_LEFT - 1)
        if part == "train":  # Teaching a class comes before tuning on it.
            due = max(due, taught)
        elif part == "validation":
            due = min(due, size - taught)
        fewest = _FEWEST_LEFT if shares[part] >= 0.5 else _FEWEST_HELD_OUT
        return held[stratum, part] - min(due, fewest)

    movable = [unit for unit in units if unit.movable]
    for unit in sorted(movable, key=lambda unit: derive_seed(*stream, "move", unit.key)):
        own = parts[unit]
        short = [part for part in shares if any(spare(each, part) < 0 for each in unit.strata)]
        if short and all(spare(each, own) > 0 for each in unit.strata):
            parts[unit] = min(short, key=lambda part: sum(spare(s, part) for s in unit.strata))
            held.subtract((each, own) for each in unit.strata)
            held.update((each, parts[unit]) for each in unit.strata)
    return parts
