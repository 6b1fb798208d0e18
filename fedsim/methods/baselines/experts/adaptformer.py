"""AdaptFormer (Chen et al., 2022): one adapter, under a batch norm and a linear head.

It has no stages, so ours is carried from site to site, with one output for each class. The norm's
statistics are those of the latest site's cases.
"""

from functools import partial

import torch
from torch import Tensor

from fedsim.backbone import Backbone, BlockDelta, Frozen
from fedsim.methods.base import Turn
from fedsim.methods.baselines.experts.bottleneck import Bottlenecked, BottleneckSettings
from fedsim.methods.baselines.parts import features_of, linear_logits
from fedsim.methods.baselines.staged import MOMENTUM, NO_SCALE, Past, Scorer, recipe
from fedsim.settings.sections import Idle
from fedsim.tensors import Shapes, Tensors
from fedsim.training.loop import Lesson, Objective
from fedsim.training.optimiser import Batch, cosine_decay

_WARM_UP = 0.2
_RATED_BATCH = 256
"""The learning rate is that for so many cases, and grows with the batch."""
_NORM = "head.norm"


class AdaptFormer(Bottlenecked[BottleneckSettings]):
    handed_on = ("adapter.", _NORM)
    recipe = recipe(0.1, 128, 100, decay=0.0)

    @classmethod
    def idle_settings(cls, settings: BottleneckSettings) -> Idle:
        return NO_SCALE

    def begin(self, turn: Turn, past: Past) -> Tensors:
        own = self.new_adapter(turn) | self.linear_head(turn)
        for stage in past.stages:
            ours, theirs = (turn.places[:, None] == stage["classes"]).nonzero().T
            own["readout.head"][ours] = stage["readout.head"][theirs]
        return own

    def objective(self, turn: Turn, lesson: Lesson, own: Tensors, past: Past) -> Objective:
        entropy = self.cross_entropy(lesson.cases)
        steps = self.settings.train.epochs * lesson.cases.batch_count(lesson.settings.batch_size)

        def losses(own: Tensors, batch: Batch[Frozen]) -> Tensors:
            features = self.adapted(lesson.backbone, own, batch.inputs, lesson.generator)
            logits = linear_logits(_normed(features, _statistics(features)), own["readout.head"])
            return {"loss": entropy(logits, batch.targets)}

        def warming(progress: float) -> float:
            cooled = cosine_decay(max(0, progress - _WARM_UP) / (1 - _WARM_UP))
            return min((progress + 1 / steps) / _WARM_UP, cooled)

        factor = lesson.settings.batch_size / _RATED_BATCH
        return Objective(own, losses, rate_factor=factor, decay=warming, momentum=MOMENTUM)

    def concluded(self, turn: Turn, lesson: Lesson, own: Tensors, past: Past) -> Tensors:
        features = features_of(lesson.cases, partial(self.adapted, lesson.backbone, own))
        return {_NORM: _statistics(features)}

    def reply_shapes(self, turn: Turn) -> Shapes:
        norm: Shapes = {_NORM: (2, self.shape.width)} if self.is_last(turn) else {}
        return super().reply_shapes(turn) | norm

    def extended(self, past: Past, reply: Tensors) -> Past:
        """All outputs lie in one stage, where a class's new row replaces its old one."""
        shared, (*before, new) = super().extended(past, reply)
        for old in before:
            others = ~torch.isin(old["classes"], new["classes"])
            new = {name: torch.cat([old[name][others], new[name]]) for name in new}
        return Past(shared, [new])

    def scorer(self, backbone: Backbone, past: Past) -> Scorer:
        deltas, (head,) = self.deltas(past.shared), past.each("readout.head")

        def score(frozen: Frozen) -> tuple[Tensor, list[BlockDelta]]:
            features = _normed(backbone.top(frozen.tokens, deltas), past.shared[_NORM])
            return linear_logits(features, head), deltas

        return score


def _statistics(features: Tensor) -> Tensor:
    return torch.stack([features.mean(0), features.var(0, correction=0)])


def _normed(features: Tensor, statistics: Tensor) -> Tensor:
    return (features - statistics[0]) * (statistics[1].clamp(min=0) + 1e-6).rsqrt()
