"""Turn a site's answers for single cases into the counts of one finding.

`truth` [n] is 1 where the finding is present, 0 where it is absent, and -1 where it is unknown.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedsim.metrics.shares import Floats, resample
from fedsim.protocol import Finding, FindingDraws, Flagged
from fedsim.tasks.scores import reaches

REPORTED_FROM = 0.5
"""The probability from which the model reports a finding."""


def finding_counts(
    truth: NDArray[Any], probabilities: Floats, patients: NDArray[Any], seed: int, floor: int
) -> Finding:
    has, lacks = truth == 1, truth == 0
    sides = _sides(has, lacks, probabilities >= REPORTED_FROM)
    owners = len(np.unique(patients[lacks])), len(np.unique(patients[has]))
    auroc = precision = ordered = None
    if min(owners) >= floor:
        auroc, influences = _area(probabilities, has, lacks)
        precision = _average_precision(probabilities[has], probabilities[has | lacks])
        ordered = resample(influences[:, None], patients, seed)[0].round(5).tolist()
    draws = resample(np.stack([*sides.values()], axis=1), patients, seed).astype(int).tolist()
    return Finding(
        **{name: int(cases.sum()) for name, cases in sides.items()},
        patients=owners,
        auroc=auroc,
        average_precision=precision,
        draws=FindingDraws(**dict(zip(sides, draws, strict=True)), ordered=ordered),
    )


def by_patient(
    truth: NDArray[Any], probabilities: Floats, patients: NDArray[Any], floor: int
) -> Flagged | None:
    """Over each patient's cases in which it is known: any that has it, and any that gets it."""
    known = truth >= 0
    everyone = np.unique(patients[known])
    has = np.isin(everyone, patients[truth == 1])
    given = np.isin(everyone, patients[known & (probabilities >= REPORTED_FROM)])
    if not reaches(floor, has.sum(), (~has).sum()):
        return None
    return Flagged(**{name: int(own.sum()) for name, own in _sides(has, ~has, given).items()})


def _sides(has: NDArray[Any], lacks: NDArray[Any], given: NDArray[Any]) -> dict[str, NDArray[Any]]:
    return {
        "found": has & given,
        "missed": has & ~given,
        "false_alarms": lacks & given,
        "cleared": lacks & ~given,
    }


def _area(probabilities: Floats, has: NDArray[Any], lacks: NDArray[Any]) -> tuple[float, Floats]:
    """The AUROC; and what each case adds to it, times the cases on the rarer side (DeLong)."""
    placed = np.zeros(len(probabilities))
    placed[has] = _share_below(probabilities[has], probabilities[lacks])
    placed[lacks] = 1 - _share_below(probabilities[lacks], probabilities[has])
    rare, common = (has, lacks) if has.sum() <= lacks.sum() else (lacks, has)
    area = float(placed[has].mean())
    return area, rare * placed + common * (placed - area) * rare.sum() / common.sum()


def _share_below(values: Floats, others: Floats) -> Floats:
    """A tie counts half."""
    ordered = np.sort(others)
    ends = ordered.searchsorted(values, "left") + ordered.searchsorted(values, "right")
    return np.asarray(ends / (2 * len(others)))


def _average_precision(positives: Floats, known: Floats) -> float:
    """The mean, over the cases with it, of the precision among those that score no lower."""
    right, given = (len(own) - np.sort(own).searchsorted(positives) for own in (positives, known))
    return float((right / given).mean())
