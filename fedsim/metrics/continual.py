"""Scores of a whole sequence of stages."""

from collections.abc import Sequence
from statistics import fmean

Matrix = Sequence[Sequence[float | None]]


def average_accuracy(by_stage: Sequence[float | None]) -> float | None:
    """DK-DDIL's mean of a_t, the accuracy over all sites seen by stage t, where it is defined."""
    defined = [value for value in by_stage if value is not None]
    return fmean(defined) if defined else None


def forgetting(accuracy: Matrix, cases: Sequence[int]) -> float | None:
    """How far earlier sites ended under their best, as a mean weighted by their test cases.

    `accuracy[t][i]` is site i's after stage t, with the sites in the order they joined. A site's
    best is taken from its own stage to the last but one, so a gain makes the result negative.
    """
    drops, weights = [], []
    for site in range(len(accuracy) - 1):
        history = [value for row in accuracy[site:] if (value := row[site]) is not None]
        if len(history) > 1 and accuracy[-1][site] is not None:
            drops.append(max(history[:-1]) - history[-1])
            weights.append(cases[site])
    return fmean(drops, weights) if drops else None


def backward_transfer(accuracy: Matrix, cases: Sequence[int]) -> float | None:
    """How far earlier sites ended above where their own stage left them."""
    sites = range(len(accuracy) - 1)
    return _weighted([_gain(accuracy[site][site], accuracy[-1][site]) for site in sites], cases)


def forward_transfer(
    accuracy: Matrix, untrained: Sequence[float], cases: Sequence[int]
) -> float | None:
    """How far later sites stood above `untrained`, just before they joined."""
    sites = range(1, len(accuracy))
    return _weighted([_gain(untrained[i], accuracy[i - 1][i]) for i in sites], cases[1:])


def _gain(before: float | None, after: float | None) -> float | None:
    return None if before is None or after is None else after - before


def _weighted(values: Sequence[float | None], cases: Sequence[int]) -> float | None:
    pairs = [(value, cases[site]) for site, value in enumerate(values) if value is not None]
    return fmean(*zip(*pairs, strict=True)) if pairs else None
