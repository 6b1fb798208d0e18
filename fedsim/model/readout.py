"""What turns the steered top into an answer, for each task, with the loss that trains it.

A readout's `rows` has one row for each class of the model. A site teaches only its own classes,
named by `places`, and leaves what the model says of the others as it was.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize, pad

from fedsim.config import Settings
from fedsim.fingerprints import derive_seed
from fedsim.learning.cases import Cases
from fedsim.learning.prototypes import cosine
from fedsim.model.backbone import Backbone, BlockDelta, Frozen
from fedsim.model.decoder import DecoderSettings, decode, new_decoder, new_outputs
from fedsim.protocol import BackboneShape
from fedsim.tensors import Tensors

Loss = Callable[[Tensor, Tensor], Tensor]
Logits = Callable[[Tensor | None], Tensor]
"""A batch's `Readout.logits`, given `places`."""

_IMPOSSIBLE = -1e4  # A logit. Infinity would make its gradient undefined.


class Readout(ABC):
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

    def site_loss(
        self, loss: Loss, trained: Logits, received: Logits, targets: Tensor, places: Tensor
    ) -> Tensor:
        """`loss` for a site that trains a model which it `received`, and which others share."""
        return loss(trained(places), targets)

    @abstractmethod
    def temperatures(self) -> list[float]:
        """Those worth trying in calibration."""

    def _generator(self, *stream: str) -> torch.Generator:
        return torch.Generator().manual_seed(derive_seed(self._settings.seed, "readout", *stream))


class ClassReadout(Readout):
    """A cosine classifier."""

    def new(self, classes: Sequence[str]) -> Tensors:
        rows = [torch.randn(self._shape.width, generator=self._generator(c)) for c in classes]
        # Short rows turn quickly under Adam, so that their random start soon stops mattering.
        return {"rows": 0.25 * normalize(torch.stack(rows), dim=1)}

    def logits(
        self,
        tensors: Tensors,
        backbone: Backbone,
        frozen: Frozen,
        deltas: Sequence[BlockDelta],
        places: Tensor | None = None,
    ) -> Tensor:
        rows = tensors["rows"] if places is None else tensors["rows"][places]
        return self._settings.train.logit_scale * cosine(backbone.top(frozen.tokens, deltas), rows)

    def loss(self, cases: Cases) -> Loss:
        weights = class_weights(cases.labels, balance=self._settings.train.balance_classes)
        return lambda logits, labels: (
            cross_entropy(logits, labels, reduction="none") * weights.to(logits.device)[labels]
        ).mean()

    def temperatures(self) -> list[float]:
        return [1.0, 0.5, 2.0, 4.0]


class MaskReadout(Readout):
    """The decoder, under Dice plus cross-entropy. Row 0 is the background.

    A structure that a site does not teach may lie anywhere in what its masks leave blank. So there
    the loss takes the sum of its probability and the background's (a marginal loss).
    """

    def new(self, classes: Sequence[str]) -> Tensors:
        settings = getattr(self._settings, "decoder", DecoderSettings())
        decoder = new_decoder(self._shape, settings, self._generator())
        return decoder | {"rows": new_outputs(decoder["norm"].shape[-1], len(classes))}

    def logits(
        self,
        tensors: Tensors,
        backbone: Backbone,
        frozen: Frozen,
        deltas: Sequence[BlockDelta],
        places: Tensor | None = None,
    ) -> Tensor:
        trunk, top = backbone.patches(frozen.tokens), backbone.top_patches(frozen.tokens, deltas)
        logits = decode(tensors, tensors["rows"], trunk, top, frozen.pixels, self._shape.grid)
        return logits if places is None else _merged(*_parted(logits, places))

    def site_loss(
        self, loss: Loss, trained: Logits, received: Logits, targets: Tensor, places: Tensor
    ) -> Tensor:
        """Where its masks are blank, a site also keeps what it received of the other structures.

        The marginal loss cannot tell them from the background, so alone it lets the two drift.
        """
        blank, own = _parted(trained(None), places)
        task = loss(_merged(blank, own), targets)
        if blank.shape[1] == 1:
            return task
        with torch.no_grad():
            before = _parted(received(None), places)[0].log_softmax(1)
        drift = (before.exp() * (before - blank.log_softmax(1))).sum(1)
        return task + (drift * (targets == 0)).mean()

    def loss(self, cases: Cases) -> Loss:
        from monai.losses.dice import DiceCELoss  # Takes seconds.

        loss = DiceCELoss(include_background=False, to_onehot_y=True, softmax=True)
        if (unknown := cases.unknown) is None:
            return lambda logits, masks: loss(logits, masks[:, None])
        # The last row is for a mask with no blank pixel, which leaves nothing unknown.
        hidden = pad(unknown, (1, 0, 0, 1))

        def marginal(logits: Tensor, masks: Tensor) -> Tensor:
            sites = -1 - masks.flatten(1).amin(1).clamp(max=0)
            flat, own = logits.flatten(2), hidden.to(logits.device)[sites, :, None]
            rest = flat.masked_fill(~own, _IMPOSSIBLE).logsumexp(1, keepdim=True)
            blank, structures = flat[:, :1].logaddexp(rest), flat.masked_fill(own, _IMPOSSIBLE)
            merged = torch.cat([blank, structures[:, 1:]], dim=1).view_as(logits)
            value: Tensor = loss(merged, masks.clamp(min=0)[:, None])
            return value

        return marginal

    def temperatures(self) -> list[float]:
        return [1.0]


def _parted(logits: Tensor, places: Tensor) -> tuple[Tensor, Tensor]:
    """The channels of the background with all other structures, and of those at `places`."""
    own = (places + 1).tolist()
    return logits[:, [row for row in range(logits.shape[1]) if row not in own]], logits[:, own]


def _merged(blank: Tensor, own: Tensor) -> Tensor:
    return torch.cat([blank.logsumexp(1, keepdim=True), own], dim=1)


def readout_for(settings: Settings, shape: BackboneShape) -> Readout:
    return (MaskReadout if settings.task == "segmentation" else ClassReadout)(settings, shape)


def class_weights(labels: Tensor, *, balance: bool) -> Tensor:
    """A weight for each class, whose mean over the cases is 1."""
    counts = torch.bincount(labels)
    balanced = counts.sum() / (counts.count_nonzero() * counts.clamp(min=1))
    return balanced if balance else torch.ones_like(balanced)


def with_background(places: Tensor) -> Tensor:
    """Places among the structures as channels of a mask, whose first is the background."""
    return torch.cat([places.new_zeros(1), places + 1])


def grown(old: Tensors, new: Tensors) -> Tensors:
    """`new` overlaid with `old`, whose tensors may have fewer rows: classes or domains."""
    return {
        name: torch.cat([old[name], tensor[len(old[name]) :]]) if name in old else tensor
        for name, tensor in new.items()
    }
