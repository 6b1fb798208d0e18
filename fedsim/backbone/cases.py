"""A site's cases as a method sees them: labels, and frozen features loaded batch by batch."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fedsim.backbone.base import Frozen
from fedsim.backbone.batching import Result, halving
from fedsim.backbone.device import upload


@dataclass(frozen=True)
class Cases:
    labels: Tensor
    """[n] class indices, on the CPU. In segmentation they are all 0.

    With several findings it is [n, findings]: 1 for present, 0 for absent, and -1 for unknown.
    """
    load: Callable[[list[int]], Frozen]
    masks: Callable[[list[int]], Tensor] | None = None
    """In segmentation: at each pixel of the input 0, or 1 + the index of its structure.

    0 says only that a pixel is none of the site's structures. It may be one of another site's.
    """
    outlined: Sequence[bool] = ()
    """For `joined`: which of the structures its site teaches. Empty means all."""
    unknown: Tensor | None = None
    """From `joined`, [sites, structures]: those that each site does not teach. A mask then holds
    -1 - its site's index in place of 0."""
    sites: Tensor | None = None
    """From `joined`, [n]: the part that each case came from."""
    at_once: int = 16
    """How many suit the device, in a pass without gradients."""

    def __len__(self) -> int:
        return len(self.labels)

    def origins(self) -> Tensor:
        return self.labels.new_zeros(len(self)) if self.sites is None else self.sites

    def batches(
        self, size: int, shuffle: torch.Generator | None = None
    ) -> Iterator[tuple[Frozen, Tensor]]:
        """Every case once, with its label or mask, in even batches of at most `size`.

        Even batches keep a lone last case from getting a whole optimiser step to itself.
        """
        if not len(self):
            return
        order = torch.arange(len(self))
        if shuffle is not None:
            order = torch.randperm(len(self), generator=shuffle)
        for indices in order.tensor_split(self.batch_count(size)):
            yield self._batch(indices.tolist())

    def each(self, work: Callable[[Frozen, Tensor], Result]) -> Iterator[Result]:
        """For a pass without gradients: `work` on every case in order, in batches that fit."""
        return halving(lambda part: work(*self._batch([*part])), range(len(self)), self.at_once)

    def _batch(self, indices: list[int]) -> tuple[Frozen, Tensor]:
        frozen = self.load(indices)
        targets = self.masks(indices) if self.masks else self.labels[indices]
        return frozen, upload(targets, frozen.tokens.device)

    def batch_count(self, size: int) -> int:
        return -(-len(self) // size)

    def subset(self, indices: Tensor) -> "Cases":
        masks = self.masks
        return replace(
            self,
            labels=self.labels[indices],
            sites=self.origins()[indices],
            load=lambda chosen: self.load(indices[chosen].tolist()),
            masks=masks and (lambda chosen: masks(indices[chosen].tolist())),
        )


def joined(parts: Sequence[Cases]) -> Cases:
    """Several sites' cases as one site's."""
    if len(parts) == 1:
        return parts[0]
    places = [(site, index) for site, part in enumerate(parts) for index in range(len(part))]
    outlined = torch.tensor([list(part.outlined) for part in parts], dtype=torch.bool)
    unknown = None if parts[0].masks is None or outlined.all() else ~outlined

    def load(chosen: list[int]) -> Frozen:
        loaded = [parts[site].load([index]) for site, index in (places[i] for i in chosen)]
        return Frozen(*map(torch.cat, zip(*loaded, strict=True)))

    def marked(mask: Tensor, site: int) -> Tensor:
        if unknown is None:
            return mask
        return mask.where(torch.isin(mask, 1 + outlined[site].nonzero()), -1 - site)

    def masks(chosen: list[int]) -> Tensor:
        own = ((parts[site].masks, site, index) for site, index in (places[i] for i in chosen))
        return torch.cat([marked(read([index]), site) for read, site, index in own if read])

    labels = torch.cat([part.labels for part in parts])
    sites = torch.tensor([site for site, _ in places], dtype=torch.long)
    at_once = parts[0].at_once
    return Cases(
        labels, load, parts[0].masks and masks, unknown=unknown, sites=sites, at_once=at_once
    )
