"""Whether an image shows a structure at all. If it does not, none of it is drawn.

A structure's presence is the mean of its probability over the few pixels where that is highest.
Each structure has a threshold for it, which is chosen on validation cases and kept in the model.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fedsim.protocol import Overlap
from fedsim.tasks.segmentation import overlaps

if TYPE_CHECKING:
    from torch import Tensor

GATE = "gate.thresholds"
"""A model's tensor [structures]. A model that was stored without it has no gate."""
THRESHOLDS = (0.0, 0.5, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99, 0.995, 0.998, 0.999)
_PEAK_SHARE = 0.001


def peak(values: "Tensor") -> "Tensor":
    """[n, channels] from [n, channels, *size]."""
    flat = values.flatten(2)
    return flat.topk(max(1, round(_PEAK_SHARE * flat.shape[2])), dim=2).values.mean(2)


def gated(probabilities: "Tensor", thresholds: "Tensor") -> "Tensor":
    """[n, 1 + structures, *size], where the background has taken over the absent structures."""
    shut = peak(probabilities[:, 1:]) < thresholds.to(probabilities.device)
    absent = probabilities[:, 1:] * shut.view(*shut.shape, *[1] * (probabilities.ndim - 2))
    answer = probabilities.clone()
    answer[:, 0] += absent.sum(1)
    answer[:, 1:] -= absent
    return answer


def under_each_threshold(found: NDArray[np.float64], presence: NDArray[Any]) -> NDArray[np.float64]:
    """[thresholds, structures, 4], from a case's ungated `Overlap` fields [structures, 4]."""
    each = np.tile(found, (len(THRESHOLDS), 1, 1))
    each[:, :, 1::2] *= (presence >= np.array(THRESHOLDS, np.float32)[:, None])[:, :, None]
    return each


def merit(table: Iterable[Overlap]) -> float:
    """A false outline costs as much as a perfect one earns."""
    return sum(overlap.dice - overlap.false_alarms for overlap in table)


def best_thresholds(
    sites: Sequence[Mapping[str, Sequence[Overlap]]],
) -> tuple[dict[str, float], overlaps.Overlaps]:
    """For each structure, from the sites' overlaps under each threshold; and what they give."""
    steps = [
        overlaps.pooled({name: each[step] for name, each in site.items()} for site in sites)
        for step in range(len(THRESHOLDS))
    ]
    thresholds, table = {}, {}
    for name in steps[0]:
        merits = [merit([step[name]]) for step in steps]
        best = merits.index(max(merits))
        thresholds[name], table[name] = THRESHOLDS[best], steps[best][name]
    return thresholds, table
