"""The shared head: linear discriminants that the server solves from all sites' summed moments.

One reads the unadapted backbone, which all sites have alike. The other reads the adapted feature,
whose class means at a site are its prototypes. The head's logits are the mean of the two.
"""

from collections.abc import Sequence
from typing import Annotated, Any

import torch
from pydantic import BeforeValidator
from torch import Tensor
from torch.nn.functional import normalize

from fedsim.backbone import Cases, Frozen
from fedsim.errors import InputError
from fedsim.protocol import BackboneShape
from fedsim.settings.sections import Idle, Section, idle_if
from fedsim.statistics.discriminant import discriminant_logits
from fedsim.statistics.moments import as_reply, measure, pool
from fedsim.tensors import Shapes, Tensors, numbered

FROZEN, ADAPTED = "head", "adapted_head"
"""The names of the two in a reply and in a model."""


def _block_numbers(value: object) -> tuple[int, ...]:
    blocks: Sequence[Any] = value if isinstance(value, list | tuple) else [value]
    if not all(type(block) is int and block >= 1 for block in blocks):
        raise ValueError(
            f"head.blocks is {value!r}, but it should list blocks, counted from 1, as in [4, 8], "
            "or be [] for none"
        )
    return tuple(dict.fromkeys(blocks))


class HeadSettings(Section):
    enabled: bool = True
    blocks: Annotated[tuple[int, ...], BeforeValidator(_block_numbers)] | None = None
    adapted: bool = True

    def idle_keys(self) -> Idle:
        return idle_if(not self.enabled, "head.enabled is false", "blocks", "adapted")


class Head:
    def __init__(self, settings: HeadSettings, shape: BackboneShape) -> None:
        blocks = (max(1, 3 * shape.depth // 4),) if settings.blocks is None else settings.blocks
        if max(blocks, default=0) > shape.depth:
            raise InputError(
                f"head.blocks names block {max(blocks)}, but this backbone has only "
                f"{shape.depth}. Lower it."
            )
        self._blocks, self._width = blocks, shape.width
        self.is_wide = bool(blocks) or settings.adapted
        """Whether it reads more than the final unadapted features."""
        self.parts: dict[str, int] = {}
        """The discriminants that are switched on, with the number of features that each reads."""
        if settings.enabled:
            self.parts[FROZEN] = (2 + len(blocks)) * shape.width
            if settings.adapted:
                self.parts[ADAPTED] = shape.width

    def measure_frozen(self, cases: Cases, classes: int, batch_size: int) -> Tensors:
        """Site: the mean of each class, and the scatter about those."""
        batches = cases.batches(batch_size)
        return as_reply(pool(measure(self._unadapted(f), labels, classes) for f, labels in batches))

    def reply_shapes(self, classes: int) -> Shapes:
        shapes: Shapes = {}
        for name, width in self.parts.items():
            shapes |= {f"{name}.means": (classes, width), f"{name}.scatter": (width, width)}
        return shapes

    def logits(self, tensors: Tensors, frozen: Frozen, adapted: Tensor) -> Tensor:
        """[solutions, n, classes]. A model holds one solution for each shrinkage in its grid."""
        features = {FROZEN: self._unadapted(frozen), ADAPTED: normalize(adapted, dim=1)}
        by_part = [
            torch.stack([discriminant_logits(s, features[name]) for s in numbered(name, tensors)])
            for name in self.parts
        ]
        return torch.stack(by_part).mean(0)

    def _unadapted(self, frozen: Frozen) -> Tensor:
        """The final class token and mean patch token, and the mean patch token after `blocks`."""
        means = (frozen.style[:, block - 1, : self._width] for block in self._blocks)
        return torch.cat([frozen.final, *means], dim=1)
