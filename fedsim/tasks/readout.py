"""What turns the steered top into an answer, for each task, with the loss that trains it.

A readout's `rows` has one row for each class of the model. A site teaches only its own classes,
named by `places`, and leaves what the model says of the others as it was.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar

import torch
from torch import Tensor

from fedsim.backbone import Backbone, BlockDelta, Cases, Frozen
from fedsim.fingerprints import derive_seed
from fedsim.protocol import BackboneShape
from fedsim.settings.sections import Section, Settings
from fedsim.tensors import Tensors

Loss = Callable[[Tensor, Tensor], Tensor]
Logits = Callable[[Tensor | None], Tensor]
"""A batch's `Readout.logits`, given `places`."""


class Readout(ABC):
    sections: ClassVar[Mapping[str, Section]] = {}
    """Its own settings with their defaults, which join those of a method that ends in it."""
    temperatures: ClassVar[tuple[float, ...]] = (1.0,)
    """Those worth trying in calibration."""

    def __init__(self, settings: Settings, shape: BackboneShape) -> None:
        self._settings, self._shape = settings, shape

    @abstractmethod
    def new(self, classes: Sequence[str]) -> Tensors:
        """Untrained tensors. They are the same for a class whenever it appears."""

    @abstractmethod
    def logits(
        self,
        tensors: Tensors,
        backbone: Backbone,
        frozen: Frozen,
        deltas: Sequence[BlockDelta],
        places: Tensor | None = None,
    ) -> Tensor:
        """[n, classes], or [n, 1 + structures, *size]; for the classes at `places`, or all."""

    @abstractmethod
    def loss(self, cases: Cases) -> Loss:
        """The mean loss of a batch out of `cases`, from its logits and its labels or masks."""

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(1)

    def labels_like(self, counts: Sequence[int], cases: int) -> Tensor:
        """Labels that stand for what a site has told: so many of its `cases` with each class."""
        return torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))

    def site_loss(
        self, loss: Loss, trained: Logits, received: Logits, targets: Tensor, places: Tensor
    ) -> Tensor:
        """`loss` for a site that trains a model which it `received`, and which others share."""
        return loss(trained(places), targets)

    def _generator(self, *stream: str) -> torch.Generator:
        return torch.Generator().manual_seed(derive_seed(self._settings.seed, "readout", *stream))
