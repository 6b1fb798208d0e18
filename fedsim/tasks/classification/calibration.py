"""Choose among a method's candidates from validation sums, without seeing any case."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from fedsim.metrics.reliability import SMALLEST_PROBABILITY
from fedsim.protocol import CalibrationSums
from fedsim.tasks.base import Validation

_HALF_A_CLASS, _HALF_A_SITE = 3, 10
"""The cases with which each counts half as much as a large one."""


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
        of_truth = (probabilities * members).sum(-1).clamp(SMALLEST_PROBABILITY, 1)
        log_loss -= of_truth.log() @ members
    return CalibrationSums(
        cases=cases.long().tolist(), correct=correct.long().tolist(), log_loss=log_loss.tolist()
    )


def choose(replies: Sequence[CalibrationSums]) -> Validation:
    """The candidate with the lowest mean over the sites of class-balanced log loss within each.

    Log loss is far steadier than accuracy on validation splits of a few dozen cases. For the same
    reason, a class or a site with few cases counts for less. Without any case, the first serves.
    """
    replies = [reply for reply in replies if any(reply.cases)]
    if not replies:
        undefined = dict.fromkeys(("site_mean_balanced", "balanced_accuracy", "log_loss"))
        return Validation(0, {**undefined, "n": 0})
    cases = torch.tensor([reply.cases for reply in replies]).double()
    correct = torch.tensor([reply.correct for reply in replies]).double()
    losses = torch.tensor([reply.log_loss for reply in replies], dtype=torch.float64)

    by_class = cases / (cases + _HALF_A_CLASS)
    by_site = cases.sum(1, keepdim=True) / (cases.sum(1, keepdim=True) + _HALF_A_SITE)
    weights = by_class / by_class.sum(1, keepdim=True) * by_site / by_site.sum()
    log_loss = (losses * (weights / cases.clamp(min=1))[:, None]).sum((0, 2))
    best = int(log_loss.argmin())
    scores = {
        "site_mean_balanced": float((correct[:, best] / cases).nanmean(1).mean()),
        "balanced_accuracy": float((correct[:, best].sum(0) / cases.sum(0)).nanmean()),
        "log_loss": float(log_loss[best]),
    }
    return Validation(best, {**scores, "n": int(cases.sum())})
