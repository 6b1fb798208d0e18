"""CODA-Prompt (Smith et al., 2023): each block's prefix is a weighted sum of components.

    prefix = sum_m cos(q * A_m, K_m) P_m                for the query q

A stage trains components of its own, which start orthonormal to the earlier, frozen ones. The paper
divides 100 among the stages. Nobody knows how many hospitals will join, so ours each add as many.
"""

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import normalize

from fedsim.backbone import Backbone, BlockDelta, Frozen
from fedsim.methods.base import Turn
from fedsim.methods.baselines.parts import linear_logits
from fedsim.methods.baselines.staged import NO_SCALE, Past, Scorer, Staged, recipe
from fedsim.settings.sections import Idle, Section, Settings
from fedsim.tensors import Tensors
from fedsim.training.loop import Lesson, Objective
from fedsim.training.optimiser import Batch

_BLOCKS = 5
_PARTS = ("adapter.prompts", "adapter.keys", "adapter.masks")
"""P, K and A, each [blocks, components, numbers]."""


class ComponentSettings(Section):
    components: int = Field(25, ge=1, le=1000)
    length: int = Field(4, ge=1, le=100)


class CodaSettings(Settings):
    coda: ComponentSettings = ComponentSettings()


class CodaPrompt(Staged[CodaSettings]):
    settings_type = CodaSettings
    recipe = recipe(0.001, 128, 20, decay=0.0)

    @classmethod
    def idle_settings(cls, settings: CodaSettings) -> Idle:
        return NO_SCALE

    def begin(self, turn: Turn, past: Past) -> Tensors:
        coda, d, own = self.settings.coda, self.shape.width, self.linear_head(turn)
        for name, numbers in zip(_PARTS, (2 * coda.length * d, d, d), strict=True):
            shape = (min(_BLOCKS, self.shape.top_blocks), coda.components, numbers)
            drawn = torch.randn(shape, generator=self.draws(turn, name))
            own[name] = _orthonormal(drawn, past.each(name))
        return own

    def objective(self, turn: Turn, lesson: Lesson, own: Tensors, past: Past) -> Objective:
        entropy = self.cross_entropy(lesson.cases)

        def losses(own: Tensors, batch: Batch[Frozen]) -> Tensors:
            deltas = self.steered([*past.stages, own], batch.inputs)
            features = lesson.backbone.top(batch.inputs.tokens, deltas)
            return {"loss": entropy(linear_logits(features, own["readout.head"]), batch.targets)}

        return Objective(own, losses)

    def scorer(self, backbone: Backbone, past: Past) -> Scorer:
        head = torch.cat(past.each("readout.head"))

        def score(frozen: Frozen) -> tuple[Tensor, list[BlockDelta]]:
            deltas = self.steered(past.stages, frozen)
            return linear_logits(backbone.top(frozen.tokens, deltas), head), deltas

        return score

    def steered(self, stages: list[Tensors], frozen: Frozen) -> list[BlockDelta]:
        prompts, keys, masks = (torch.cat([own[name] for own in stages], 1) for name in _PARTS)
        query = self.query(frozen)
        lengths = (query.square() @ masks.square().mT).clamp(min=1e-24).sqrt()
        weights = query @ (masks * normalize(keys, dim=2)).mT / lengths
        prefixes = (weights @ prompts).unflatten(2, (2, -1, self.shape.width))
        rest = [BlockDelta()] * (self.shape.top_blocks - len(prefixes))
        return [*(BlockDelta(prefix=prefix) for prefix in prefixes), *rest]


def _orthonormal(drawn: Tensor, earlier: list[Tensor]) -> Tensor:
    """Once there are more components than numbers in one, they only have length 1."""
    every = torch.cat([*earlier, drawn], dim=1)
    if every.shape[1] > every.shape[2]:
        return normalize(drawn, dim=2)
    basis: Tensor = torch.linalg.qr(every.mT).Q
    return basis.mT[:, -drawn.shape[1] :].contiguous()
