"""The mix of classes that a model's probabilities take for granted at one site.

A model is taught as if all classes were equally common in the federation. But it can tell the sites
apart, and so leans towards the classes that a site has more of than the others. Weighting its
probabilities by the site's prevalence alone would count that twice.

Probabilities that are right for a mix of classes average to that very mix. So the leaning is the
mix m with m = m M, where row c of M is the mean probability over the validation cases of class c.
"""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor
from torch.nn.functional import one_hot


class LeaningMeter:
    def __init__(self, candidates: int, classes: int) -> None:
        # Each class begins with one case of even probabilities, as it may have no other.
        self._sums = torch.full((candidates, classes, classes), 1 / classes, dtype=torch.float64)

    def watch(self, batches: Iterable[tuple[Tensor, Tensor]]) -> Iterator[tuple[Tensor, Tensor]]:
        """Hands on probabilities [candidates, n, classes] with their labels [n]."""
        for probabilities, labels in batches:
            members = one_hot(labels.cpu(), self._sums.shape[1]).double()
            if len(probabilities) == len(self._sums):  # The server refuses any other number.
                self._sums += members.T @ probabilities.cpu().double().clamp(min=0)
            yield probabilities, labels

    def leanings(self) -> list[list[float]]:
        """[candidates, classes]."""
        means = self._sums / self._sums.sum(-1, keepdim=True)
        system = means.mT - torch.eye(means.shape[1]) + 1
        mixes = torch.linalg.solve(system, torch.ones_like(means[:, 0, :, None]))[..., 0]
        return [[float(f"{share:.3g}") for share in mix] for mix in mixes.tolist()]
