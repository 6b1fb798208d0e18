"""MOS (Sun et al., 2025): adapters that stay near the earlier ones, and correct their own choice.

    after each step:  adapter <- (1 - merge) adapter + merge * mean(earlier adapters)
    L = CE + separation * CE(M M' / 0.8, the diagonal)      M: earlier class means, and the batch

From the second stage on, the server refits the head over all outputs, on draws from each one's
Gaussian. To answer, prototypes under the first adapter make a guess. The head then runs under the
adapter of the guess's stage, until that stage holds.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import cross_entropy

from fedsim.backbone import Backbone, Frozen
from fedsim.methods.base import Turn
from fedsim.methods.baselines.experts.bottleneck import (
    Bottlenecked,
    BottleneckSection,
    BottleneckSettings,
)
from fedsim.methods.baselines.parts import class_means, features_of, linear_logits
from fedsim.methods.baselines.staged import MEANS, MOMENTUM, NO_SCALE, Past, Scorer, recipe
from fedsim.settings.sections import Idle, Section
from fedsim.statistics.moments import as_reply, measure, scatter_matrix
from fedsim.statistics.prototypes import cosine
from fedsim.tensors import Shapes, Tensors, prefixed, section
from fedsim.training.loop import Lesson, Objective
from fedsim.training.optimiser import Batch, Optimiser, cosine_decay

_COVARIANCES = "head.covariances"
_HEAD_RATE, _HEAT, _REFINEMENTS = 0.1, 0.8, 4
_DRAWS, _REFIT_RATE, _REFIT_DECAY, _RIDGE = 240, 0.005, 5e-4, 1e-4


class MergeSettings(Section):
    merge: float = Field(0.1, ge=0, le=1)
    separation: float = Field(0.1, ge=0)
    refit_epochs: int = Field(30, ge=1, le=1000)
    diagonal: bool = False


class MosSettings(BottleneckSettings):
    bottleneck: BottleneckSection = BottleneckSection(width=16)
    mos: MergeSettings = MergeSettings()


class Mos(Bottlenecked[MosSettings]):
    """Its prototypes are those under the first adapter, followed by those under the stage's own."""

    settings_type, for_the_server = MosSettings, (_COVARIANCES,)
    recipe = recipe(0.03, 48, 20)

    @classmethod
    def idle_settings(cls, settings: MosSettings) -> Idle:
        return NO_SCALE

    def begin(self, turn: Turn, past: Past) -> Tensors:
        latest = section("adapter", [self.new_adapter(turn), *past.stages][-1])
        return prefixed("adapter", latest) | self.linear_head(turn)

    def objective(self, turn: Turn, lesson: Lesson, own: Tensors, past: Past) -> Objective:
        entropy, mos, d = self.cross_entropy(lesson.cases), self.settings.mos, self.shape.width
        names = [name for name in own if name.startswith("adapter.") and past.stages]
        centre = {name: torch.stack(past.each(name)).mean(0) for name in names}
        means = [each[:, d:] for each in past.each(MEANS)]

        def losses(own: Tensors, batch: Batch[Frozen]) -> Tensors:
            features = self.adapted(lesson.backbone, own, batch.inputs, lesson.generator)
            task = entropy(linear_logits(features, own["readout.head"]), batch.targets)
            rows = torch.cat([*means, features])
            overlap = -(rows @ rows.T / _HEAT).log_softmax(1).diagonal().mean()
            return {"loss": task + mos.separation * overlap, "cross_entropy": task}

        def merge() -> None:
            for name, mean in centre.items():
                own[name].lerp_(mean, mos.merge)

        objective = Objective(own, losses, after_step=merge, momentum=MOMENTUM)
        return replace(objective, rate_factors={"readout": _HEAD_RATE})

    def widths(self, turn: Turn) -> int:
        return 2

    def described(self, backbone: Backbone, own: Tensors, past: Past, frozen: Frozen) -> Tensor:
        features = self.adapted(backbone, own, frozen)
        first = self.adapted(backbone, past.stages[0], frozen) if past.stages else features
        return torch.cat([first, features], dim=1)

    def concluded(self, turn: Turn, lesson: Lesson, own: Tensors, past: Past) -> Tensors:
        described, labels = partial(self.described, lesson.backbone, own, past), lesson.cases.labels
        both = features_of(lesson.cases, described).cpu()
        spreads = [
            self._spread(both[labels == label, self.shape.width :])
            for label in range(len(turn.classes))
        ]
        return {MEANS: class_means(both, labels), _COVARIANCES: torch.stack(spreads)}

    def _spread(self, features: Tensor) -> Tensor:
        """A covariance's diagonal, or its lower triangle."""
        moments = measure(features, torch.zeros(len(features), dtype=torch.long), 1)
        whole = as_reply(moments)["scatter"]
        scatter = moments.scatter.diagonal().float() if self.settings.mos.diagonal else whole
        return scatter / max(len(features) - 1, 1)

    def reply_shapes(self, turn: Turn) -> Shapes:
        shapes, d = super().reply_shapes(turn), self.shape.width
        if self.is_last(turn):
            numbers = d if self.settings.mos.diagonal else d * (d + 1) // 2
            shapes[_COVARIANCES] = (len(turn.classes), numbers)
        return shapes

    def extended(self, past: Past, reply: Tensors) -> Past:
        after = super().extended(past, reply)
        if not past.stages:
            return after
        heads = self._refitted(after).split([len(head) for head in after.each("readout.head")])
        stages = zip(after.stages, heads, strict=True)
        return after._replace(stages=[stage | {"readout.head": head} for stage, head in stages])

    def _refitted(self, past: Past) -> Tensor:
        epochs, d = self.settings.mos.refit_epochs, self.shape.width
        head, means = torch.cat(past.each("readout.head")), torch.cat(past.each(MEANS))[:, None, d:]
        roots = torch.stack([self._root(each) for each in torch.cat(past.each(_COVARIANCES))])
        draws = self.generator("refit", len(past.stages))

        def batches() -> Iterator[Batch[Tensor]]:
            for epoch in range(epochs):
                noise = torch.randn(len(head), _DRAWS, d, generator=draws)
                features = (means + noise @ roots).flatten(0, 1)
                for rows in torch.randperm(len(features), generator=draws).split(_DRAWS):
                    yield Batch(features[rows], rows // _DRAWS, epoch / epochs)

        def losses(own: Tensors, batch: Batch[Tensor]) -> Tensors:
            return {"loss": cross_entropy(linear_logits(batch.inputs, own["head"]), batch.targets)}

        optimiser = Optimiser({"head": head}, {}, _REFIT_DECAY, momentum=MOMENTUM)
        optimiser.descend(losses, batches(), lambda progress: _REFIT_RATE * cosine_decay(progress))
        return head.detach()

    def _root(self, spread: Tensor) -> Tensor:
        """R with R' R the covariance. Rounding can leave one with values just under 0."""
        if self.settings.mos.diagonal:
            return (spread.clamp(min=0) + _RIDGE).sqrt().diag()
        values, vectors = torch.linalg.eigh(scatter_matrix(spread))
        root: Tensor = (vectors * (values.clamp(min=0) + _RIDGE).sqrt()) @ vectors.T
        return root.float()

    def scorer(self, backbone: Backbone, past: Past) -> Scorer:
        heads, prototypes = past.each("readout.head"), torch.cat(past.each(MEANS))
        head = torch.cat(heads)
        owners = [stage for stage, own in enumerate(heads) for _ in own]
        stage_of = torch.tensor(owners, device=head.device)

        def score(frozen: Frozen) -> tuple[Tensor, None]:
            features = torch.stack([self.adapted(backbone, own, frozen) for own in past.stages], 1)
            logits = guess = cosine(features[:, 0], prototypes[:, : self.shape.width])
            under_each = linear_logits(features, head)
            for _ in range(_REFINEMENTS):
                stage = stage_of[logits.argmax(1)]
                logits = under_each.take_along_dim(stage[:, None, None], 1)[:, 0]
            return (logits.softmax(1) + (len(heads) * guess).softmax(1)).log(), None

        return score
