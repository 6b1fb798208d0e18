"""AdaptFormer's adapter, which Aper, EASE and MOS use too. It stands beside each block's MLP.

out = x + MLP(LN(x)) + 0.1 Up(dropout(ReLU(Down(x))))
"""

from functools import partial
from typing import TypeVar

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import linear

from fedsim.backbone import Backbone, BlockDelta, Frozen, upload
from fedsim.methods.base import Turn
from fedsim.methods.baselines.parts import cosine_logits
from fedsim.methods.baselines.staged import MOMENTUM, Past, Staged
from fedsim.settings.sections import Section, Settings
from fedsim.tensors import Tensors, uniform
from fedsim.training.loop import Lesson, Objective
from fedsim.training.optimiser import Batch

_SCALE = 0.1
_PARTS = ("adapter.down", "adapter.down_bias", "adapter.up", "adapter.up_bias")


class BottleneckSection(Section):
    width: int = Field(64, ge=1, le=4096)
    dropout: float = Field(0.1, ge=0, lt=1)


class BottleneckSettings(Settings):
    bottleneck: BottleneckSection = BottleneckSection()


BottleneckT = TypeVar("BottleneckT", bound=BottleneckSettings)


class Bottlenecked(Staged[BottleneckT]):
    """Unless it says otherwise, a stage trains a fresh adapter through a cosine head."""

    settings_type = BottleneckSettings

    def begin(self, turn: Turn, past: Past) -> Tensors:
        return self.new_adapter(turn) | self.cosine_head(turn)

    def objective(self, turn: Turn, lesson: Lesson, own: Tensors, past: Past) -> Objective:
        entropy = self.cross_entropy(lesson.cases)

        def losses(own: Tensors, batch: Batch[Frozen]) -> Tensors:
            features = self.adapted(lesson.backbone, own, batch.inputs, lesson.generator)
            return {"loss": entropy(cosine_logits(features, own), batch.targets)}

        return Objective(own, losses, momentum=MOMENTUM)

    def new_adapter(self, turn: Turn) -> Tensors:
        """One that changes nothing yet."""
        blocks, d, w = self.shape.top_blocks, self.shape.width, self.settings.bottleneck.width
        down = uniform((blocks, w, d), d, self.draws(turn, "adapter"))
        zeros = map(torch.zeros, [(blocks, w), (blocks, d, w), (blocks, d)])
        return dict(zip(_PARTS, [down, *zeros], strict=True))

    def adapted(
        self, backbone: Backbone, own: Tensors, frozen: Frozen, draws: torch.Generator | None = None
    ) -> Tensor:
        """Features [n, d]. Given `draws`, with dropout."""
        return backbone.top(frozen.tokens, self.deltas(own, draws))

    def deltas(self, own: Tensors, draws: torch.Generator | None = None) -> list[BlockDelta]:
        dropout = self.settings.bottleneck.dropout

        def branch(down: Tensor, shift: Tensor, up: Tensor, bias: Tensor, x: Tensor) -> Tensor:
            hidden = linear(x, down, shift).relu()
            if draws is not None and dropout:
                kept = torch.rand(hidden.shape, generator=draws) >= dropout
                hidden = hidden * upload(kept, x.device) / (1 - dropout)
            return _SCALE * linear(hidden, up, bias)

        blocks = zip(*(own[name].unbind() for name in _PARTS), strict=True)
        return [BlockDelta(mlp=partial(branch, *block)) for block in blocks]
