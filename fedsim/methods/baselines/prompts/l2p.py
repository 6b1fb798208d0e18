"""L2P (Wang et al., 2022): each image takes the prompts whose keys are nearest its query q.

    L = CE(head(mean output of the chosen prompts)) - pull * sum of cos(q, chosen keys)

Ours chooses for each image. PILOT gives a batch its most-voted prompts, so that one patient's
answer would depend on others.
"""

from typing import Self

import torch
from pydantic import Field, model_validator
from torch import Tensor
from torch.nn.functional import one_hot

from fedsim.backbone import Backbone, BlockDelta, Frozen
from fedsim.methods.base import Turn
from fedsim.methods.baselines.parts import linear_logits
from fedsim.methods.baselines.staged import NO_SCALE, Past, Scorer, Staged, recipe
from fedsim.settings.sections import Idle, Section, Settings
from fedsim.statistics.prototypes import cosine
from fedsim.tensors import Tensors, uniform
from fedsim.training.loop import Lesson, Objective
from fedsim.training.optimiser import Batch, constant


class PoolSettings(Section):
    size: int = Field(10, ge=1, le=1000)
    length: int = Field(5, ge=1, le=100)
    chosen: int = Field(5, ge=1)
    pull: float = Field(0.1, ge=0)

    @model_validator(mode="after")
    def _enough(self) -> Self:
        if self.chosen > self.size:
            raise ValueError("l2p.chosen must not exceed l2p.size")
        return self


class L2pSettings(Settings):
    l2p: PoolSettings = PoolSettings()


class L2p(Staged[L2pSettings]):
    settings_type, handed_on = L2pSettings, ("adapter.",)
    recipe = recipe(0.001875, 16, 5, decay=0.0)

    @classmethod
    def idle_settings(cls, settings: L2pSettings) -> Idle:
        return NO_SCALE

    def begin(self, turn: Turn, past: Past) -> Tensors:
        pool, d, draws = self.settings.l2p, self.shape.width, self.draws(turn, "prompts")
        return self.linear_head(turn) | {
            "adapter.prompts": uniform((pool.size, pool.length, d), 1, draws),
            "adapter.keys": uniform((pool.size, d), 1, draws),
        }

    def objective(self, turn: Turn, lesson: Lesson, own: Tensors, past: Past) -> Objective:
        entropy = self.cross_entropy(lesson.cases)

        def losses(own: Tensors, batch: Batch[Frozen]) -> Tensors:
            deltas, nearness = self.steered(own, batch.inputs)
            features = lesson.backbone.top_prompts(batch.inputs.tokens, deltas)
            task = entropy(linear_logits(features, own["readout.head"]), batch.targets)
            return {"loss": task - self.settings.l2p.pull * nearness, "cross_entropy": task}

        return Objective(own, losses, decay=constant)

    def scorer(self, backbone: Backbone, past: Past) -> Scorer:
        head = torch.cat(past.each("readout.head"))

        def score(frozen: Frozen) -> tuple[Tensor, list[BlockDelta]]:
            deltas, _ = self.steered(past.shared, frozen)
            return linear_logits(backbone.top_prompts(frozen.tokens, deltas), head), deltas

        return score

    def steered(self, pool: Tensors, frozen: Frozen) -> tuple[list[BlockDelta], Tensor]:
        """With the mean over the images of their keys' summed cosines."""
        keys, prompts = pool["adapter.keys"], pool["adapter.prompts"]
        nearest = cosine(self.query(frozen), keys).topk(self.settings.l2p.chosen)
        chosen = one_hot(nearest.indices, len(keys)).float() @ prompts.flatten(1)
        first = BlockDelta(prompts=chosen.view(len(chosen), -1, self.shape.width))
        return [first, *[BlockDelta()] * (self.shape.top_blocks - 1)], nearest.values.sum(1).mean()
