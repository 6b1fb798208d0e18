"""What the shared head reads. Sites send the moments of it, and the server solves discriminants.

There is one discriminant for each of a few blocks of the unadapted backbone, which all sites have
alike, and one for the adapted feature, whose class means at a site are its prototypes. Several
narrow ones are as good as one wide one, and their scatter matrices are far smaller.
"""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import torch
from pydantic import BeforeValidator

from fedsim.backbone import Frozen
from fedsim.errors import InputError
from fedsim.protocol import BackboneShape, moment_shapes
from fedsim.settings.sections import Idle, Section, idle_if
from fedsim.tensors import Shapes, Tensors, prefixed

FROZEN, ADAPTED = "head", "adapted_head"
"""How the names of the two kinds begin, in a reply and in a model."""


def _block_numbers(value: object) -> tuple[int, ...]:
    blocks: Sequence[Any] = value if isinstance(value, list | tuple) else [value]
    if not all(type(block) is int and block >= 1 for block in blocks):
        raise ValueError(
            f"head.blocks is {value!r}, but it should list blocks, counted from 1, as in [4, 8], "
            "or be [] for none"
        )
    return tuple(dict.fromkeys(blocks))


_Blocks = Annotated[tuple[int, ...], BeforeValidator(_block_numbers)] | None


class BlockSettings(Section):
    """For a head that has no other form."""

    blocks: _Blocks = None


class HeadSettings(Section):
    enabled: bool = True
    blocks: _Blocks = None
    adapted: bool = True
    version: Literal[1, 2] = 2
    """A model keeps the one that it learnt under."""

    @property
    def knows_sites(self) -> bool:
        """If not, one discriminant reads all the blocks, and it is blended with the prototypes."""
        return self.enabled and self.adapted and self.version > 1

    def idle_keys(self) -> Idle:
        idle = idle_if(not self.adapted, "head.adapted is false", "version")
        parts = ("blocks", "adapted", "version")
        return idle | idle_if(not self.enabled, "head.enabled is false", *parts)


class Head:
    def __init__(self, settings: HeadSettings, shape: BackboneShape) -> None:
        quarters = (1, 2, 3) if settings.knows_sites else (3,)
        usual = tuple(dict.fromkeys(max(1, each * shape.depth // 4) for each in quarters))
        blocks = usual if settings.blocks is None else settings.blocks
        if max(blocks, default=0) > shape.depth:
            raise InputError(
                f"head.blocks names block {max(blocks)}, but this backbone has only "
                f"{shape.depth}. Lower it."
            )
        self.settings, self.blocks, self._width = settings, blocks, shape.width
        self.parts: dict[str, int] = {}
        """The discriminants that are switched on, with the number of features that each reads."""
        if settings.knows_sites:
            self.parts = {f"{FROZEN}.{name}": 2 * shape.width for name in (*blocks, "final")}
        elif settings.enabled:
            self.parts[FROZEN] = (2 + len(blocks)) * shape.width
        if settings.enabled and settings.adapted:
            self.parts[ADAPTED] = shape.width

    def reply_shapes(self, groups: int) -> Shapes:
        shapes: Shapes = {}
        for name, width in self.parts.items():
            shapes |= moment_shapes(groups, width, f"{name}.")
        return shapes

    def unadapted(self, frozen: Frozen) -> Tensors:
        """[n, features] for each part: a class token beside a mean patch token."""
        means = {block: frozen.style[:, block - 1, : self._width] for block in self.blocks}
        if not self.settings.knows_sites:
            return {FROZEN: torch.cat([frozen.final, *means.values()], dim=1)}
        features = {
            str(block): torch.cat([frozen.summaries[:, block - 1], mean], dim=1)
            for block, mean in means.items()
        }
        return prefixed(FROZEN, features | {"final": frozen.final})
