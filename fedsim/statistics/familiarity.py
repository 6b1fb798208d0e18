"""How unlike every site an image looks, from the statistics that the router is solved from.

Strangeness is the squared Mahalanobis distance to the nearest site's mean, for each feature. The
covariance is the sites' pooled one, cut down to its diagonal and a few leading directions, so that
a model holds no scatter matrix. The threshold comes from a histogram over validation cases.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from fedsim.statistics.bins import raised
from fedsim.statistics.moments import Moments
from fedsim.tensors import Tensors

THRESHOLD = "familiar.threshold"
"""Its name among a model's tensors. A model without it flags nothing."""

_DIRECTIONS, _CASES_FOR_EACH = 32, 10
_FAMILIAR_SHARE = 0.975
_EDGES = torch.logspace(-4, 12, 16 * 16 + 1, base=2)
BINS = len(_EDGES)


def solve_familiarity(by_site: Moments) -> Tensors:
    counts, means, scatter = by_site
    covariance = scatter / (counts.sum() - len(counts)).clamp(min=1)
    variance = covariance.diagonal()
    scale = (variance + 1e-3 * variance.mean() + 1e-8).sqrt()
    values, vectors = torch.linalg.eigh(covariance / scale.outer(scale))
    kept = min(_DIRECTIONS, int(counts.sum()) // _CASES_FOR_EACH, len(scale) // 2)
    rest = len(scale) - kept
    noise = values[:rest].mean().clamp(min=1e-3)
    # Taking these off the plain squares leaves each leading direction divided by its own variance.
    directions = vectors[:, rest:] * (1 - noise / values[rest:].clamp(min=noise)).sqrt()
    solution = {"means": means, "scale": scale * noise.sqrt(), "directions": directions}
    return {name: tensor.float() for name, tensor in solution.items()}


def strangeness(solution: Tensors, style: Tensor) -> Tensor:
    """[n] for styles [n, features]. It is near 1 for a typical training image."""
    gaps = (style[:, None] - solution["means"]) / solution["scale"]
    squares = gaps.square().sum(2) - (gaps @ solution["directions"]).square().sum(2)
    return squares.amin(1) / style.shape[1]


def histogram(scores: Tensor, patients: NDArray[Any] | None = None, floor: int = 1) -> list[int]:
    """Bins of few `patients` are merged upwards, so that no more familiar images are flagged."""
    bins = _bins(scores)
    if patients is not None:
        bins = torch.from_numpy(raised(bins.numpy(), patients, floor))
    return torch.bincount(bins, minlength=len(_EDGES)).tolist()


def choose_threshold(histograms: Sequence[Sequence[int]]) -> float | None:
    """What a new case of these sites exceeds once in 40; None if there are no cases.

    Under 39 cases no rank promises that, and the threshold is half as much again as the highest.
    """
    counts = torch.tensor([row for row in histograms if row] or [[0]]).sum(0).cumsum(0)
    if not (cases := int(counts[-1])):
        return None
    rank = math.ceil((cases + 1) * _FAMILIAR_SHARE)
    edge = float(_EDGES[torch.searchsorted(counts, min(rank, cases))])
    return edge if rank <= cases else 1.5 * edge


def one_hot_bins(scores: Tensor) -> NDArray[Any]:
    """[n, BINS]: the rows that add up to the `histogram`."""
    return torch.eye(BINS)[_bins(scores)].numpy()


def _bins(scores: Tensor) -> Tensor:
    return torch.bucketize(scores.cpu(), _EDGES).clamp(max=BINS - 1)


def check_histogram(counts: Sequence[int], cases: int) -> None:
    if counts and (len(counts), sum(counts)) != (len(_EDGES), cases):
        raise ValueError("its histogram does not count the validation cases")
