"""Whether an image shows a structure at all. If it does not, none of it is drawn.

A structure's presence is the mean of its probability over the few pixels where that is highest.
Each structure has a threshold for it, which is chosen on validation cases and kept in the model.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fedsim.protocol import Overlap

if TYPE_CHECKING:
    from torch import Tensor

GATE = "gate.thresholds"
"""A model's tensor [structures]. A model that was stored without it has no gate."""
THRESHOLDS = (0.0, 0.5, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99, 0.995, 0.998, 0.999)
_PEAK_SHARE = 0.001
_ROUNDING = 1e-9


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


def merit(overlap: Overlap) -> float:
    """A false outline costs as much as a perfect one earns."""
    return overlap.dice - overlap.false_alarms


def best_steps(
    sites: Sequence[Mapping[str, Sequence[Overlap]]], lacked: Collection[str]
) -> dict[str, int]:
    """Each structure's place in `THRESHOLDS`, from the sites' overlaps under each of them.

    Some training case lacks each of the `lacked`, even if no validation case does.
    """
    steps = {}
    for name in sorted({name for site in sites for name in site}):
        own = [site[name] for site in sites if name in site]
        merits = [sum(map(merit, step)) for step in zip(*own, strict=True)]
        equals = [step for step, each in enumerate(merits) if each >= max(merits) - _ROUNDING]
        # The middle of equals leaves room on both sides. With nothing to keep out, none is needed.
        needed = any(each[0].absent or (each[0].present and name in lacked) for each in own)
        # Without a case that has it, nothing would tell what a threshold costs.
        known = any(each[0].present for each in own)
        steps[name] = equals[(len(equals) - 1) // 2] if needed and known else 0
    return steps
