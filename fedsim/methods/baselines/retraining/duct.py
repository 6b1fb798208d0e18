"""DUCT (Zhou et al., 2025): each site fine-tunes the pretrained weights w0, and they are merged.

    w = w0 + merge * sum_k s_k (w_k - w0)       s_k: mean cosine of the prototypes under w0 and w_k

The site then refits its rows of the head under w. Each earlier stage's rows become

    (1 - transport) old + transport * T' new

for the Sinkhorn plan T between the two stages' prototypes under w0.
"""

import math

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import cosine_similarity

from fedsim.backbone import Backbone, Frozen, upload
from fedsim.methods.base import Turn
from fedsim.methods.baselines.full import changed_weights, no_changes
from fedsim.methods.baselines.parts import class_means, cosine_logits, features_of
from fedsim.methods.baselines.staged import (
    COSINE_SCALE,
    MEANS,
    MOMENTUM,
    Past,
    Scorer,
    Staged,
    recipe,
)
from fedsim.settings.sections import Section, Settings
from fedsim.statistics.prototypes import cosine
from fedsim.tensors import Shapes, Tensors, prefixed, section
from fedsim.training.loop import Lesson, Objective
from fedsim.training.optimiser import Batch, Optimiser, constant

_SIMILARITY = "prototypes.similarity"
_REGULARISER, _ITERATIONS = 0.1, 1000


class ConsolidationSettings(Section):
    rate_factor: float = Field(0.01, gt=0, le=1)
    merge: float = Field(0.25, gt=0, le=1)
    transport: float = Field(0.25, ge=0, le=1)
    refit_epochs: int = Field(5, ge=1, le=1000)


class DuctSettings(Settings):
    duct: ConsolidationSettings = ConsolidationSettings()


class Duct(Staged[DuctSettings]):
    """An `adapter` is w_k - w0. The model has their weighted sum, under `merged`."""

    settings_type = DuctSettings
    recipe = recipe(0.1, 128, 15) | {"backbone.top_blocks": "all"}

    def begin(self, turn: Turn, past: Past) -> Tensors:
        return prefixed("adapter", no_changes(self.shape)) | self.cosine_head(turn)

    def objective(self, turn: Turn, lesson: Lesson, own: Tensors, past: Past) -> Objective:
        entropy, rates = (
            self.cross_entropy(lesson.cases),
            {"adapter": self.settings.duct.rate_factor},
        )

        def losses(own: Tensors, batch: Batch[Frozen]) -> Tensors:
            features = lesson.backbone.top(batch.inputs.tokens, changed_weights(own))
            return {"loss": entropy(cosine_logits(features, own), batch.targets)}

        return Objective(own, losses, rate_factors=rates, decay=constant, momentum=MOMENTUM)

    def widths(self, turn: Turn) -> int:
        return 1

    def described(self, backbone: Backbone, own: Tensors, past: Past, frozen: Frozen) -> Tensor:
        return self.query(frozen)

    def concluded(self, turn: Turn, lesson: Lesson, own: Tensors, past: Past) -> Tensors:
        def under(weights: Tensors) -> Tensor:
            deltas = changed_weights(weights)
            return features_of(lesson.cases, lambda f: lesson.backbone.top(f.tokens, deltas))

        more = super().concluded(turn, lesson, own, past)
        tuned = class_means(under(own), lesson.cases.labels)
        more[_SIMILARITY] = cosine_similarity(more[MEANS], tuned).mean(0, keepdim=True)
        head = {name: own[name].clone() for name in own if name.startswith("readout.")}
        self._refit(head, under(self._merged(past, own | more)), lesson)
        return more | {name: tensor.detach() for name, tensor in head.items()}

    def _refit(self, head: Tensors, features: Tensor, lesson: Lesson) -> None:
        cases, train, device = lesson.cases, lesson.settings, features.device
        entropy, steps = self.cross_entropy(cases), cases.batch_count(train.batch_size)
        batches = (
            Batch(features[upload(rows, device)], upload(cases.labels[rows], device), 0.0)
            for _ in range(self.settings.duct.refit_epochs)
            for rows in torch.randperm(len(cases), generator=lesson.generator).tensor_split(steps)
        )

        def losses(own: Tensors, batch: Batch[Tensor]) -> Tensors:
            return {"loss": entropy(cosine_logits(batch.inputs, own), batch.targets)}

        optimiser = Optimiser(head, {}, train.weight_decay, train.clip_norm, momentum=MOMENTUM)
        optimiser.descend(losses, batches, lambda _: train.learning_rate)

    def _merged(self, past: Past, reply: Tensors) -> Tensors:
        share = self.settings.duct.merge * reply[_SIMILARITY]
        return {
            name: past.shared.get(f"merged.{name}", 0) + share * change
            for name, change in reply.items()
            if name.startswith("adapter.")
        }

    def reply_shapes(self, turn: Turn) -> Shapes:
        similarity: Shapes = {_SIMILARITY: (1,)} if self.is_last(turn) else {}
        return super().reply_shapes(turn) | similarity

    def check_reply(self, reply: Tensors) -> None:
        super().check_reply(reply)
        if _SIMILARITY in reply and reply[_SIMILARITY].abs() > 1.001:
            raise ValueError("its similarity is no cosine")

    def extended(self, past: Past, reply: Tensors) -> Past:
        def moved_towards(stage: Tensors) -> Tensors:
            plan = sinkhorn(torch.cdist(reply[MEANS], stage[MEANS]))
            carried, share = plan.T @ reply["readout.weight"], self.settings.duct.transport
            return stage | {"readout.weight": stage["readout.weight"].lerp(carried, share)}

        new = {name: reply[name] for name in ("classes", "readout.weight", MEANS)}
        merged = prefixed("merged", self._merged(past, reply))
        return Past(merged, [*map(moved_towards, past.stages), new])

    def scorer(self, backbone: Backbone, past: Past) -> Scorer:
        deltas = changed_weights(section("merged", past.shared))
        rows = torch.cat(past.each("readout.weight"))
        return lambda f: (COSINE_SCALE * cosine(backbone.top(f.tokens, deltas), rows), deltas)


def sinkhorn(costs: Tensor) -> Tensor:
    """The plan with uniform marginals. In logarithms, as costs are hundreds of regularisers."""
    logs = -costs.double() / _REGULARISER
    for _ in range(_ITERATIONS):
        logs = logs.log_softmax(1).log_softmax(0)
    return (logs - math.log(costs.shape[1])).exp().float()
