"""Membership tests. Each scores cases by how much they look like those behind a statistic."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedsim.privacy.curator import Floats, by_patient

_ROUNDING, _TINY = 1e-9, 1e-30


def scatter_scores(features: Tensor, means: Tensor, scatter: Tensor) -> Floats:
    """Minus the log of each case's Mahalanobis distance to the nearest of `means` [groups, f].

    Directions that the scatter lacks get the variance of its rounding. So with fewer cases than
    features, this measures a case's part outside their span, of which a member has none.
    """
    values, vectors = torch.linalg.eigh(scatter.double())
    least = max(-float(values[0]), _ROUNDING * float(values[-1]), _TINY)
    whitening = vectors / values.clamp(min=least).sqrt()
    points = features.double() @ whitening
    squares = [(points - mean).square().sum(1) for mean in means.double() @ whitening]
    return -torch.stack(squares).amin(0).clamp(min=_TINY).log().numpy()


def mean_scores(
    features: Tensor, means: Tensor, labels: NDArray[Any], patients: NDArray[Any], weights: Floats
) -> Floats:
    """How much nearer each case lies to its stored mean than to the mean of the other patients.

    Plain distance mostly tells how unusual a case is. The others are members and non-members
    alike, and the test never learns which. `weights` are the cases' own in a mean.
    """
    points, stored = features.double().numpy(), means.double().numpy()
    rows, scores = _rows(points, stored, labels), np.zeros(len(points))
    for row in np.unique(rows):
        group = np.flatnonzero(rows == row)
        total, weight = weights[group] @ points[group], weights[group].sum()
        for own in (group[places] for places in by_patient(patients[group])):
            if len(own) < len(group):
                others = (total - weights[own] @ points[own]) / (weight - weights[own].sum())
                # A mean may have been scaled, so its part along the others' says nothing.
                along = stored[row] @ others / max(others @ others, _TINY)
                scores[own] = (points[own] - others) @ (stored[row] - along * others)
    return scores


def label_scores(probabilities: Tensor, labels: Tensor) -> Floats:
    """The log odds of each case's class: in the order of its loss, and distinct even near 0."""
    right = probabilities.gather(1, labels[:, None])[:, 0]
    wrong = probabilities.scatter(1, labels[:, None], 0).sum(1)
    return (right.clamp(min=_TINY).log() - wrong.clamp(min=_TINY).log()).double().numpy()


def _rows(points: Floats, means: Floats, labels: NDArray[Any]) -> NDArray[np.intp]:
    """Each case's mean: the one nearest to its class, as they may be by class, site or both."""
    classes, places = np.unique(labels, return_inverse=True)
    centres = (points[labels == label].mean(0) for label in classes)
    directions = means / np.linalg.norm(means, axis=1, keepdims=True).clip(min=_TINY)
    return np.array([(directions @ centre).argmax() for centre in centres], np.intp)[places]
