"""Overlaps as they may leave a site, summed for each structure; and their scores."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fedsim.metrics.shares import resample
from fedsim.protocol import RESAMPLES, Healthy, MaskCounts, MaskDraws, Overlap, PatientOverlap
from fedsim.tasks.scores import reaches

if TYPE_CHECKING:
    from torch import Tensor

Overlaps = Mapping[str, Overlap]


def of_each(pairs: Iterable[tuple["Tensor", "Tensor"]], structures: int) -> NDArray[np.float64]:
    """[n, structures, 4]: the fields of `Overlap`, for each case's true and answered mask.

    Masks hold 0 or a structure's number. Dice = 2 |A and B| / (|A| + |B|).
    """

    def sizes(mask: "Tensor") -> NDArray[np.int64]:
        return mask.flatten().bincount(minlength=1 + structures)[1:].numpy()

    rows = []
    for truth, answer in pairs:
        true, answered, both = sizes(truth), sizes(answer), sizes(truth[truth == answer])
        dice = 2 * both / (true + answered).clip(min=1)
        rows.append(np.stack([true > 0, dice, true == 0, (true == 0) & (answered > 0)], axis=1))
    return np.array(rows).reshape(len(rows), structures, 4)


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


def mask_counts(
    overlaps: NDArray[np.float64], structures: Sequence[str], patients: NDArray[Any], seed: int
) -> MaskCounts:
    """`overlaps` [n, structures, 4] holds the fields of `Overlap` for each case."""
    healthy = overlaps[overlaps[:, :, 2].all(1) & bool(structures)]
    values = overlaps[:, :, :2].reshape(len(overlaps), 2 * len(structures))
    draws = resample(values, patients, seed).reshape(len(structures), 2, RESAMPLES)
    return MaskCounts(
        cases=len(overlaps),
        patients=len(np.unique(patients)),
        structures=dict(zip(structures, summed_overlaps(overlaps), strict=True)),
        draws={
            name: MaskDraws(present=present.astype(int).tolist(), dice=dice.round(4).tolist())
            for name, (present, dice) in zip(structures, draws, strict=True)
        },
        healthy=Healthy(cases=len(healthy), with_mask=int(healthy[:, :, 3].any(1).sum())),
    )


def by_patient(
    overlaps: NDArray[np.float64], structures: Sequence[str], patients: NDArray[Any], floor: int = 1
) -> dict[str, PatientOverlap]:
    """A patient has a structure if any of their cases has it. In others, any outline is false."""
    names, owners = np.unique(patients, return_inverse=True)
    sums, counts = np.zeros((len(names), *overlaps.shape[1:])), {}
    np.add.at(sums, owners, overlaps)
    for name, (cases, total, _, alarms) in zip(structures, sums.transpose(1, 2, 0), strict=True):
        has = cases > 0
        if reaches(floor, has.sum(), (~has).sum()):
            means = total[has] / cases[has]
            counts[name] = PatientOverlap(
                present=int(has.sum()),
                dice=round(float(means.sum()), 4),
                squares=round(float((means**2).sum()), 4),
                absent=int((~has).sum()),
                false_alarms=int((alarms[~has] > 0).sum()),
            )
    return counts


def summed_overlaps(overlaps: NDArray[np.float64]) -> list[Overlap]:
    return [
        Overlap(present=int(present), dice=dice, absent=int(absent), false_alarms=int(alarms))
        for present, dice, absent, alarms in overlaps.sum(axis=0).tolist()
    ]
