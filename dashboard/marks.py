"""A hospital's colour and shape, which it keeps from run to run."""

from collections.abc import Iterable
from itertools import count
from typing import NamedTuple
from zlib import crc32

PALETTE = ["#4477AA", "#EE6677", "#228833", "#CCBB44", "#66CCEE", "#AA3377", "#EE7733"]
"""From Paul Tol's schemes for colour-blind readers; all show on white and on near-black.

The first six are of one scheme, so the last is given only when those are taken.
"""
_SHAPES = ["circle", "square", "triangle-up", "diamond", "cross", "triangle-down", "triangle-right"]


class Mark(NamedTuple):
    colour: str
    shape: str


def deal(runs: Iterable[Iterable[str]]) -> dict[str, Mark]:
    """For the hospitals of a federation's runs, oldest run first. No later run changes a mark.

    A name picks its colour, or the next free one, so most also keep theirs in another workspace.
    Once all are taken they come round again, each with another shape.
    """
    size, seats = len(PALETTE), dict[str, int]()
    for name in dict.fromkeys(name for run in runs for name in sorted(run)):
        first, taken = crc32(name.encode()), set(seats.values())
        wanted = [*((first + step) % (size - 1) for step in range(size - 1)), size - 1]
        laps = (lap * size + place for lap in count() for place in wanted)
        seats[name] = next(seat for seat in laps if seat not in taken)
    return {
        name: Mark(PALETTE[seat % size], _SHAPES[(seat + seat // size) % size])
        for name, seat in seats.items()
    }
