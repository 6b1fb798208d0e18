"""RanPAC (McDonnell et al., 2023): the first site adapts the top, which then never changes.

    h = ReLU(f W)        scores = h (G + lambda I)^-1 C

W is random and fixed. G sums h h' and C sums each class's h, over all sites so far. Ours: the
adapter is a LoRA, lambda is chosen on validation data, and with `train.balance_classes` each
column of C is scaled as if the classes were equally large.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product

import torch
from pydantic import Field
from torch import Tensor

from fedsim.backbone import Backbone, Frozen
from fedsim.methods.base import (
    Candidate,
    Contribution,
    Model,
    Prediction,
    Predictor,
    Turn,
    check_weights,
    grid_tensors,
    moments_by_class,
)
from fedsim.methods.baselines.lora import LoraMethod, LoraSettings
from fedsim.protocol import moment_shapes
from fedsim.settings.sections import Idle, Section
from fedsim.statistics.moments import as_reply, check_moments, measure, pool
from fedsim.tensors import Shapes, Tensors, moved, prefixed, section, shapes_of
from fedsim.training.loop import Lesson, RoundResult

_CHUNK = 1024


class ProjectionSettings(Section):
    expansion: int = Field(6, ge=1, le=32)


class RanPacSettings(LoraSettings):
    projection: ProjectionSettings = ProjectionSettings()

    def idle_keys(self) -> Idle:
        return super().idle_keys() | {"train.epochs_per_round": "'ranpac' trains in one round"}


class RanPac(LoraMethod[RanPacSettings]):
    settings_type = RanPacSettings
    tuned_settings = LoraMethod.tuned_settings | {"train.learning_rate": 4e-3}
    rounds = 1

    def epochs_of(self, turn: Turn) -> range:
        return range(self.settings.train.epochs)

    def send(self, turn: Turn, earlier: Sequence[Contribution], returned: Tensors) -> Tensors:
        start = _adapter_of(earlier[0].tensors) if earlier else self.untrained(turn.scope.classes)
        return start | {"projection": self._projection()}

    def teach(self, turn: Turn, lesson: Lesson) -> RoundResult:
        backbone, cases, received = lesson.backbone, lesson.cases, lesson.received
        reply: Tensors = {}
        figures: dict[str, float] = {}
        if turn.stage == 1:
            start = {name: tensor for name, tensor in received.items() if name != "projection"}
            trained, figures, _ = super().teach(turn, replace(lesson, received=start))
            reply = _adapter_of(trained)
        tensors = moved(received | reply, backbone.device)
        with torch.no_grad():
            deltas = self.deltas(tensors)
            features = torch.cat([*cases.each(lambda f, _: backbone.top(f.tokens, deltas))])
        chunks = zip(features.split(_CHUNK), cases.labels.split(_CHUNK), strict=True)
        projection, classes = tensors["projection"], len(turn.classes)
        moments = pool(measure((f @ projection).relu(), labels, classes) for f, labels in chunks)
        return RoundResult(reply | prefixed("head", as_reply(moments)), figures, {})

    def summed_features(
        self, backbone: Backbone, sent: Tensors, model: Tensors, frozen: Frozen
    ) -> Tensors:
        features = backbone.top(frozen.tokens, self.deltas(model))
        return {"head": (features @ model["projection"]).relu()}

    def reply_shapes(self, turn: Turn) -> Shapes:
        m = self.settings.projection.expansion * self.shape.width
        adapter = _adapter_of(self.untrained(turn.classes)) if turn.stage == 1 else {}
        return shapes_of(adapter) | moment_shapes(len(turn.classes), m, "head.")

    def check_reply(self, reply: Tensors) -> None:
        if adapter := _adapter_of(reply):
            check_weights(adapter, "adapter")
        check_moments(reply, "head")

    def candidates(self) -> list[Candidate]:
        """`ridge` is lambda over the mean of G's diagonal."""
        grid = product((1.0, 0.01, 0.1, 10.0, 100.0), (0.2, 0.05, 0.1, 0.4))
        return [{"ridge": ridge, "temperature": temperature} for ridge, temperature in grid]

    def assemble(self, contributions: Sequence[Contribution], grid: Sequence[Candidate]) -> Tensors:
        counts, means, scatter = moments_by_class(contributions, "head")
        gram = scatter + (means.T * counts) @ means
        sums = means.T * (counts.mean() if self.settings.train.balance_classes else counts)
        unit = gram.diagonal().mean() * torch.eye(len(gram), dtype=gram.dtype)
        solved = {r: torch.linalg.solve(gram + r * unit, sums) for r in {c["ridge"] for c in grid}}
        return {
            **_adapter_of(contributions[0].tensors),
            **grid_tensors(grid),
            "projection": self._projection(),
            "weights": torch.stack([solved[row["ridge"]] for row in grid]).float(),
        }

    def predictor(self, backbone: Backbone, model: Model) -> Predictor:
        tensors = moved(model.tensors, backbone.device)
        deltas, heat = self.deltas(tensors), tensors["grid.temperature"][:, None, None]

        def predict(frozen: Frozen) -> Prediction:
            hidden = (backbone.top(frozen.tokens, deltas) @ tensors["projection"]).relu()
            return Prediction((hidden @ tensors["weights"] / heat).softmax(-1), deltas=deltas)

        return predict

    def _projection(self) -> Tensor:
        d, expansion = self.shape.width, self.settings.projection.expansion
        return torch.randn(d, expansion * d, generator=self.generator("projection")).div(d**0.5)


def _adapter_of(tensors: Tensors) -> Tensors:
    return prefixed("adapter", section("adapter", tensors))
