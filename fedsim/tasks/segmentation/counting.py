"""Count how answers overlap true masks: Dice = 2 |A and B| / (|A| + |B|), for each structure."""

from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def overlaps(pairs: Iterable[tuple[Tensor, Tensor]], structures: int) -> NDArray[np.float64]:
    """[n, structures, 4]: the fields of `Overlap`, for each case's true and answered mask.

    Masks hold 0 or a structure's number.
    """

    def sizes(mask: Tensor) -> Tensor:
        return torch.bincount(mask.flatten(), minlength=1 + structures)[1:].double()

    rows = []
    for truth, answer in pairs:
        true, answered, both = sizes(truth), sizes(answer), sizes(truth[truth == answer])
        dice = 2 * both / (true + answered).clamp(min=1)
        rows.append(torch.stack([true > 0, dice, true == 0, (true == 0) & (answered > 0)], dim=1))
    return np.array([row.numpy() for row in rows]).reshape(len(rows), structures, 4)
