"""How a segmenter answers, and its loss."""

from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from fedsim.backbone import Backbone, BlockDelta, Cases, Frozen, upload
from fedsim.heads.decoder import DecoderSettings, decode, new_decoder
from fedsim.settings.sections import Section
from fedsim.tasks.readout import Logits, Loss, Readout
from fedsim.tasks.segmentation.loss import mask_loss
from fedsim.tensors import Tensors

_IMPOSSIBLE = -1e4  # A logit. Infinity would make its gradient undefined.


class MaskReadout(Readout):
    """The decoder, under `mask_loss`. Row 0 is the background.

    A structure that a site does not teach may lie anywhere in what its masks leave blank. So there
    the loss takes the sum of its probability and the background's (a marginal loss).
    """

    sections: ClassVar[Mapping[str, Section]] = {"decoder": DecoderSettings()}

    def new(self, classes: Sequence[str]) -> Tensors:
        settings = getattr(self._settings, "decoder", DecoderSettings())
        return new_decoder(self._shape, settings, len(classes), self._generator())

    def logits(
        self,
        tensors: Tensors,
        backbone: Backbone,
        frozen: Frozen,
        deltas: Sequence[BlockDelta],
        places: Tensor | None = None,
    ) -> Tensor:
        trunk, top = backbone.patches(frozen.tokens), backbone.top_patches(frozen.tokens, deltas)
        logits = decode(tensors, trunk, top, frozen.pixels, self._shape.grid)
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
        if (unknown := cases.unknown) is None:
            return mask_loss
        # The last row is for a mask with no blank pixel, which leaves nothing unknown.
        hidden_on = cache(partial(upload, pad(unknown, (1, 0, 0, 1))))

        def marginal(logits: Tensor, masks: Tensor) -> Tensor:
            sites = -1 - masks.flatten(1).amin(1).clamp(max=0)
            flat, own = logits.flatten(2), hidden_on(logits.device)[sites, :, None]
            rest = flat.masked_fill(~own, _IMPOSSIBLE).logsumexp(1, keepdim=True)
            blank, structures = flat[:, :1].logaddexp(rest), flat.masked_fill(own, _IMPOSSIBLE)
            merged = torch.cat([blank, structures[:, 1:]], dim=1).view_as(logits)
            return mask_loss(merged, masks.clamp(min=0))

        return marginal


def _parted(logits: Tensor, places: Tensor) -> tuple[Tensor, Tensor]:
    """The channels of the background with all other structures, and of those at `places`."""
    own = (places + 1).tolist()
    others = [row for row in range(logits.shape[1]) if row not in own]
    ordered = logits.index_select(1, upload(torch.tensor(others + own), logits.device))
    return ordered[:, : len(others)], ordered[:, len(others) :]


def _merged(blank: Tensor, own: Tensor) -> Tensor:
    return torch.cat([blank.logsumexp(1, keepdim=True), own], dim=1)


def with_background(places: Tensor) -> Tensor:
    """Places among the structures as channels of a mask, whose first is the background."""
    return torch.cat([places.new_zeros(1), places + 1])
