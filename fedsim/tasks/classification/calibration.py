"""Choose among a method's candidates from validation sums, without seeing any case."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from fedsim.protocol import CalibrationSums
from fedsim.tasks.base import Validation

# Bounds what a single confident mistake can cost, so that one case cannot decide the choice.
_SMALLEST_PROBABILITY = 1e-4


def calibration_sums(
    batches: Iterable[tuple[Tensor, Tensor]], candidates: int, classes: int
) -> CalibrationSums:
    """Sum over batches of probabilities [candidates, n, classes] with their labels [n]."""
    cases = torch.zeros(classes, dtype=torch.float64)
    correct, log_loss = cases.new_zeros(2, candidates, classes)
    for probabilities, labels in batches:
        probabilities, labels = probabilities.cpu().double(), labels.cpu()
        members = one_hot(labels, classes).double()
        cases += members.sum(0)
        correct += (probabilities.argmax(-1) == labels).double() @ members
        of_truth = (probabilities * members).sum(-1).clamp(_SMALLEST_PROBABILITY, 1)
        log_loss -= of_truth.log() @ members
    return CalibrationSums(
        cases=cases.long().tolist(), correct=correct.long().tolist(), log_loss=log_loss.tolist()
    )


def choose(replies: Sequence[CalibrationSums]) -> Validation:
    """The candidate with the lowest class-balanced log loss; the first, if there are no cases.

    Log loss is far steadier than accuracy on validation splits of a few dozen cases.
    """
    cases = torch.tensor([reply.cases for reply in replies] or [[0]]).sum(0)
    present = cases > 0
    if not present.any():
        return Validation(0, {"balanced_accuracy": None, "log_loss": None, "n": 0})

    def class_mean(sums: object) -> Tensor:
        total = torch.tensor(sums, dtype=torch.float64).sum(0)
        return (total[:, present] / cases[present]).mean(1)

    log_loss = class_mean([reply.log_loss for reply in replies])
    accuracy = class_mean([reply.correct for reply in replies])
    best = int(log_loss.argmin())
    scores = {"balanced_accuracy": float(accuracy[best]), "log_loss": float(log_loss[best])}
    return Validation(best, {**scores, "n": int(cases.sum())})
