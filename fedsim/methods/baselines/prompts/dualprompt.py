"""DualPrompt (Wang et al., 2022): a shared prefix, and then each stage's own expert prefix.

    L = CE - pull * cos(q, the stage's key)

A stage trains under its own expert. An image is answered under the one whose key is nearest its
query q. In a short top, the shared prefix has at most half of the blocks.
"""

import torch
from pydantic import Field
from torch import Tensor

from fedsim.backbone import Backbone, BlockDelta, Frozen
from fedsim.methods.base import Turn
from fedsim.methods.baselines.parts import linear_logits
from fedsim.methods.baselines.staged import NO_SCALE, Past, Scorer, Staged, recipe
from fedsim.settings.sections import Idle, Section, Settings
from fedsim.statistics.prototypes import cosine
from fedsim.tensors import Tensors, uniform
from fedsim.training.loop import Lesson, Objective
from fedsim.training.optimiser import Batch, constant

_SHARED_BLOCKS, _EXPERT_BLOCKS = 2, 3


class PrefixSettings(Section):
    length: int = Field(5, ge=1, le=100)
    pull: float = Field(0.1, ge=0)


class DualPromptSettings(Settings):
    dualprompt: PrefixSettings = PrefixSettings()


class DualPrompt(Staged[DualPromptSettings]):
    settings_type, handed_on = DualPromptSettings, ("adapter.shared",)
    recipe = recipe(0.001, 24, 5, decay=0.0)

    @classmethod
    def idle_settings(cls, settings: DualPromptSettings) -> Idle:
        return NO_SCALE

    def begin(self, turn: Turn, past: Past) -> Tensors:
        top, d, draws = self.shape.top_blocks, self.shape.width, self.draws(turn, "prompts")
        shared, rows = min(_SHARED_BLOCKS, top // 2), (2, self.settings.dualprompt.length, d)
        expert = uniform((min(_EXPERT_BLOCKS, top - shared), *rows), 1, draws)
        own = {
            "adapter.expert": [expert, *past.each("adapter.expert")][-1],
            "adapter.key": uniform((1, d), 1, draws),
            "adapter.shared": uniform((shared, *rows), 1, draws),
        }
        return self.linear_head(turn) | {name: each for name, each in own.items() if len(each)}

    def objective(self, turn: Turn, lesson: Lesson, own: Tensors, past: Past) -> Objective:
        entropy, pull = self.cross_entropy(lesson.cases), self.settings.dualprompt.pull

        def losses(own: Tensors, batch: Batch[Frozen]) -> Tensors:
            deltas = self._deltas(own, own["adapter.expert"][None])
            features = lesson.backbone.top(batch.inputs.tokens, deltas)
            task = entropy(linear_logits(features, own["readout.head"]), batch.targets)
            nearness = cosine(self.query(batch.inputs), own["adapter.key"]).mean()
            return {"loss": task - pull * nearness, "cross_entropy": task}

        return Objective(own, losses, decay=constant)

    def scorer(self, backbone: Backbone, past: Past) -> Scorer:
        head, keys = (torch.cat(past.each(name)) for name in ("readout.head", "adapter.key"))
        experts = torch.stack(past.each("adapter.expert"))

        def score(frozen: Frozen) -> tuple[Tensor, list[BlockDelta]]:
            nearest = cosine(self.query(frozen), keys).argmax(1)
            deltas = self._deltas(past.shared, experts[nearest])
            return linear_logits(backbone.top(frozen.tokens, deltas), head), deltas

        return score

    def _deltas(self, shared: Tensors, experts: Tensor) -> list[BlockDelta]:
        """`experts` [n or 1, blocks, 2, length, d]."""
        prefixes = [*(rows[None] for rows in shared.get("adapter.shared", ())), *experts.unbind(1)]
        rest = [BlockDelta()] * (self.shape.top_blocks - len(prefixes))
        return [*(BlockDelta(prefix=prefix) for prefix in prefixes), *rest]
