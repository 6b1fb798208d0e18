"""Scores of a whole sequence of stages."""

from collections.abc import Sequence
from statistics import fmean


def average_accuracy(by_stage: Sequence[float | None]) -> float | None:
    """DK-DDIL's mean of a_t, the accuracy over all sites seen by stage t, where it is defined."""
    defined = [value for value in by_stage if value is not None]
    return fmean(defined) if defined else None


def forgetting(accuracy: Sequence[Sequence[float | None]], cases: Sequence[int]) -> float | None:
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
