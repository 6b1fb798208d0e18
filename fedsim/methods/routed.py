"""The default method: DK-DDIL's adapters, mixed in one pass by a router, beside a shared head.

    p      = router(style of the image)                          weights over the sites
    f      = top(tokens) with h = W x + sum_d p_d * delta_d(x)
    routed = sum_d p_d * softmax(cos(f, prototypes of d) * logit_scale / temperature)
    answer = (1 - blend) * routed + blend * softmax(head(frozen features) / head_temperature)

The head is a discriminant, which the server solves from the sites' summed statistics.
"""

from collections.abc import Sequence
from itertools import product

import torch
from torch import Tensor

from fedsim.config import Section
from fedsim.learning.cases import Cases
from fedsim.learning.prototypes import cosine
from fedsim.learning.statistics import as_reply, check_moments, from_reply, measure, pool
from fedsim.learning.training import AdaptedSettings
from fedsim.methods.adapted import AdaptedMethod, experts_of
from fedsim.methods.base import (
    Candidate,
    Contribution,
    Model,
    Prediction,
    Predictor,
    RoundResult,
    Turn,
    label_space,
    places_of,
)
from fedsim.methods.routing import solved_router
from fedsim.model.backbone import Backbone, Frozen
from fedsim.model.discriminant import discriminant_logits, solve_discriminant
from fedsim.model.expert import mixer
from fedsim.model.router import Router, RouterSettings
from fedsim.protocol import BackboneShape
from fedsim.tensors import Shapes, Tensors, moved, numbered, prefixed, section


class HeadSettings(Section):
    enabled: bool = True


class RoutedSettings(AdaptedSettings):
    router: RouterSettings = RouterSettings()
    head: HeadSettings = HeadSettings()


class Routed(AdaptedMethod[RoutedSettings]):
    settings_type = RoutedSettings

    def __init__(self, settings: RoutedSettings, shape: BackboneShape) -> None:
        super().__init__(settings, shape)
        self._router = Router(settings.router, shape, settings.seed)

    @property
    def frozen_blocks(self) -> int | None:
        reads_final = self.settings.head.enabled or self.settings.synthesiser.enabled
        return None if reads_final else self._router.block

    def train(
        self,
        turn: Turn,
        backbone: Backbone,
        cases: Cases,
        validation: Cases,
        received: Tensors,
        state: Tensors,
    ) -> RoundResult:
        result = super().train(turn, backbone, cases, validation, received, state)
        if not self.is_last(turn):
            return result
        size = self.settings.train.batch_size
        result.reply.update(prefixed("router", self._router.measure(cases, size)))
        if self.settings.head.enabled:
            moments = pool(
                measure(frozen.final, labels, len(turn.classes))
                for frozen, labels in cases.batches(size)
            )
            result.reply.update(prefixed("head", as_reply(moments)))
        return result

    def reply_shapes(self, turn: Turn) -> Shapes:
        shapes, f = super().reply_shapes(turn), 2 * self.shape.width
        if self.is_last(turn):
            shapes |= self._router.reply_shapes("router")
            if self.settings.head.enabled:
                shapes |= {"head.means": (len(turn.classes), f), "head.scatter": (f, f)}
        return shapes

    def check_reply(self, reply: Tensors) -> None:
        super().check_reply(reply)
        check_moments(reply, "router")
        check_moments(reply, "head")

    def candidates(self) -> list[Candidate]:
        grid: dict[str, tuple[float, ...]] = {"temperature": (1.0, 0.5, 2.0, 4.0)}
        if self.settings.head.enabled:
            grid |= {
                "blend": (0.5, 0.1, 0.3, 0.7, 0.9),
                "shrinkage": (0.3, 0.03, 0.1, 0.6),
                "head_temperature": (4.0, 1.0, 2.0, 8.0),
            }
        return [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]

    def assemble(self, contributions: Sequence[Contribution], grid: Sequence[Candidate]) -> Tensors:
        tensors = super().assemble(contributions, grid) | solved_router(self._router, contributions)
        if self.settings.head.enabled:
            classes = label_space(contributions)
            by_class = pool(
                from_reply(section("head", part.tensors), part.counts).placed(
                    places_of(part.classes, classes), len(classes)
                )
                for part in contributions
            )
            shrinkages = sorted({row["shrinkage"] for row in grid})
            for index, shrinkage in enumerate(shrinkages):
                tensors |= prefixed(f"head.{index}", solve_discriminant(by_class, shrinkage))
            tensors["grid.head"] = torch.tensor([shrinkages.index(r["shrinkage"]) for r in grid])
        return tensors

    def predictor(self, backbone: Backbone, model: Model) -> Predictor:
        tensors = moved(model.tensors, backbone.device)
        experts = experts_of(tensors)
        mix = mixer([expert.adapter for expert in experts], self.settings.adapter)
        router, grid = section("router", tensors), section("grid", tensors)
        scale = self.settings.train.logit_scale / grid["temperature"][:, None, None]

        def predict(frozen: Frozen) -> Prediction:
            route = self._router.route(router, backbone, frozen)
            deltas = mix(frozen, route.sites)
            features = backbone.top(frozen.tokens, deltas)
            answer = features.new_zeros(len(scale), len(features), len(model.scope.classes))
            for expert, weight in zip(experts, route.sites.T, strict=True):
                local = (scale * cosine(features, expert.prototypes)).softmax(-1)
                answer[:, :, expert.labels] += weight[:, None] * local
            if self.settings.head.enabled:
                answer = answer.lerp(_shared(tensors, frozen.final), grid["blend"][:, None, None])
            return Prediction(answer, route.sites, route.strangeness, deltas)

        return predict


def _shared(tensors: Tensors, final: Tensor) -> Tensor:
    """The shared head's probabilities [candidates, n, classes]."""
    logits = torch.stack([discriminant_logits(head, final) for head in numbered("head", tensors)])
    logits = logits[tensors["grid.head"]]
    return (logits / tensors["grid.head_temperature"][:, None, None]).softmax(-1)
