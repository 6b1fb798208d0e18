"""Count how answers overlap true masks: Dice = 2 |A and B| / (|A| + |B|), for each structure."""

from collections.abc import Iterable

import torch
from torch import Tensor

from fedsim.protocol import Overlap


def overlaps(pairs: Iterable[tuple[Tensor, Tensor]], structures: int) -> list[Overlap]:
    """Sum over each case's true and answered mask, which hold 0 or a structure's number."""

    def sizes(mask: Tensor) -> Tensor:
        return torch.bincount(mask.flatten(), minlength=1 + structures)[1:].double()

    sums = torch.zeros(4, structures, dtype=torch.float64)
    for truth, answer in pairs:
        true, answered, both = sizes(truth), sizes(answer), sizes(truth[truth == answer])
        dice = 2 * both / (true + answered).clamp(min=1)
        sums += torch.stack([true > 0, dice, true == 0, (true == 0) & (answered > 0)])
    return [
        Overlap(present=int(present), dice=dice, absent=int(absent), false_alarms=int(alarms))
        for present, dice, absent, alarms in sums.T.tolist()
    ]
