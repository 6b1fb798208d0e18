"""The loss on masks. Each of its terms teaches what the others cannot.

- Cross-entropy speaks at every pixel, but a small structure drowns in it.
- Dice within a case counts a small structure like a large one, as the score does. An empty mask
  has none, so it is taken only where the structure is present.
- Dice over the batch also punishes what is drawn on an empty mask.
- The peak of a structure's logits must say whether it is present. That is what the gate reads, and
  it teaches even where a whole batch is empty.
- Among several structures, cross-entropy on their own pixels says which is which. Dice is silent
  once one of them has taken another's place.
"""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, nll_loss

from fedsim.tasks.segmentation.gate import peak

_BATCH_WEIGHT, _PRESENCE_WEIGHT = 0.5, 0.1
# Dice drives logits far from 0, where an unsoftened term would fall silent on all that it found.
_SOFTENING = 2


def mask_loss(logits: Tensor, masks: Tensor) -> Tensor:
    """Of `logits` [n, 1 + structures, *size], and `masks` [n, *size] with 0 for the background."""
    logs, masks = logits.flatten(2).log_softmax(1), masks.flatten(1)
    truth = masks[:, None] == torch.arange(1, logs.shape[1], device=masks.device)[:, None]
    within, across = dice_losses(logs[:, 1:].exp(), truth)
    peaks = peak(logs[:, 1:] - logs[:, :1]) / _SOFTENING
    presence = binary_cross_entropy_with_logits(peaks, truth.any(2).to(peaks))
    loss = nll_loss(logs, masks) + within + _BATCH_WEIGHT * across + _PRESENCE_WEIGHT * presence
    if truth.shape[1] == 1:
        return loss
    which = nll_loss(logs[:, 1:].log_softmax(1), masks - 1, ignore_index=-1, reduction="sum")
    return loss + which / truth.sum().clamp(min=1)


def dice_losses(probabilities: Tensor, truth: Tensor) -> tuple[Tensor, Tensor]:
    """1 - Dice within the cases that have a structure, and over the batch.

    Both arguments are [n, structures, pixels].
    """
    present = truth.any(2)
    twice, total = 2 * (probabilities * truth).sum(2), probabilities.sum(2) + truth.sum(2)
    within = ((1 - twice / total.clamp(min=1)) * present).sum() / present.sum().clamp(min=1)
    return within, 1 - ((twice.sum(0) + 1) / (total.sum(0) + 1)).mean()
