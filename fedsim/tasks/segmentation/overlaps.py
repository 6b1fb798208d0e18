"""Scores of summed overlaps: structure -> `Overlap`."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from statistics import fmean

from fedsim.protocol import Overlap

Overlaps = Mapping[str, Overlap]


def pooled(tables: Iterable[Overlaps]) -> Overlaps:
    parts = defaultdict(list)
    for table in tables:
        for name, overlap in table.items():
            parts[name].append(overlap)
    return {
        name: Overlap(**{key: sum(getattr(o, key) for o in own) for key in Overlap.model_fields})
        for name, own in sorted(parts.items())
    }


def dice(table: Overlaps) -> float | None:
    """For each structure the mean over the cases that have it, then the mean over structures."""
    means = [overlap.dice / overlap.present for overlap in table.values() if overlap.present]
    return fmean(means) if means else None


def false_alarm_rate(table: Overlaps) -> float | None:
    """How often a structure was drawn, if only as one pixel, in a case that lacks it."""
    absent = sum(overlap.absent for overlap in table.values())
    return sum(overlap.false_alarms for overlap in table.values()) / absent if absent else None
