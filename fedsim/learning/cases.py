"""A site's cases as a method sees them: labels, and frozen features loaded batch by batch."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from fedsim.model.backbone import Frozen


@dataclass(frozen=True)
class Cases:
    labels: Tensor
    """[n] class indices, on the CPU."""
    load: Callable[[list[int]], Frozen]

    def __len__(self) -> int:
        return len(self.labels)

    def batches(
        self, size: int, shuffle: torch.Generator | None = None
    ) -> Iterator[tuple[Frozen, Tensor]]:
        """Every case once, in batches of at most `size` that are as even as can be.

        Even batches keep a lone last case from getting a whole optimiser step to itself.
        """
        if not len(self):
            return
        order = torch.arange(len(self))
        if shuffle is not None:
            order = torch.randperm(len(self), generator=shuffle)
        for indices in order.tensor_split(self.batch_count(size)):
            frozen = self.load(indices.tolist())
            yield frozen, self.labels[indices].to(frozen.tokens.device)

    def batch_count(self, size: int) -> int:
        return -(-len(self) // size)
