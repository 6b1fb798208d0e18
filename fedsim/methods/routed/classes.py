"""The default method: DK-DDIL's adapters, mixed in one pass by a router, beside a shared head.

For an image:

    p      = router(its style)                                   weights over the sites
    f      = top(tokens) with h = W x + sum_d p_d * delta_d(x)
    routed = sum_d p_d * softmax(cos(f, prototypes of d) * logit_scale / temperature)
    answer = (1 - blend) * routed + blend * softmax(head(frozen features, f) / head_temperature)
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product

import torch

from fedsim.adapters.expert import mixer
from fedsim.backbone import Backbone, Frozen
from fedsim.heads.router import Router, RouterSettings
from fedsim.heads.shared import ADAPTED, FROZEN, Head, HeadSettings
from fedsim.methods.base import (
    Candidate,
    Contribution,
    Model,
    Prediction,
    Predictor,
    Turn,
    moments_by_class,
    moments_by_site,
)
from fedsim.methods.dk_ddil.loss import AdaptedSettings
from fedsim.methods.dk_ddil.method import AdaptedMethod, experts_of
from fedsim.protocol import BackboneShape
from fedsim.statistics.discriminant import solve_discriminant
from fedsim.statistics.moments import Moments, as_reply, check_moments, gathered
from fedsim.statistics.prototypes import cosine
from fedsim.tensors import Shapes, Tensors, moved, prefixed, section
from fedsim.training.contrast import ContrastSettings
from fedsim.training.loop import Lesson, RoundResult
from fedsim.training.routing import solve_router


class RoutedSettings(AdaptedSettings):
    router: RouterSettings = RouterSettings()
    head: HeadSettings = HeadSettings()


class Routed(AdaptedMethod[RoutedSettings]):
    settings_type = RoutedSettings
    tuned_settings = AdaptedMethod.tuned_settings | {
        "train.learning_rate": 4e-3,
        "fusion.warm_start": True,
        **{f"contrast.{term}": 0.0 for term in ContrastSettings.model_fields},
    }

    def __init__(self, settings: RoutedSettings, shape: BackboneShape) -> None:
        super().__init__(settings, shape)
        self._router = Router(settings.router, shape)
        self._head = Head(settings.head, shape)

    @property
    def frozen_blocks(self) -> int | None:
        reads_final = self.settings.head.enabled or self.settings.synthesiser.enabled
        return None if reads_final else self._router.block

    def teach(self, turn: Turn, lesson: Lesson) -> RoundResult:
        result = super().teach(turn, lesson)
        if not self.is_last(turn):
            return result
        cases, size = lesson.cases, self.settings.train.batch_size
        result.reply.update(prefixed("router", self._router.measure(cases, size)))
        if self.settings.head.enabled:
            moments = self._head.measure_frozen(cases, len(turn.classes), size)
            result.reply.update(prefixed(FROZEN, moments))
        return result

    def describe_features(self, moments: Moments) -> Tensors:
        head = prefixed(ADAPTED, as_reply(moments)) if ADAPTED in self._head.parts else {}
        return super().describe_features(moments) | head

    def reply_shapes(self, turn: Turn) -> Shapes:
        shapes = super().reply_shapes(turn)
        if self.is_last(turn):
            shapes |= self._router.reply_shapes("router")
            shapes |= self._head.reply_shapes(len(turn.classes))
        return shapes

    def check_reply(self, reply: Tensors) -> None:
        super().check_reply(reply)
        for name in ("router", *self._head.parts):
            check_moments(reply, name)

    def condense(self, contributions: Sequence[Contribution]) -> list[Contribution]:
        # A learned router draws from each site's own Gaussian. All else reads only the sum.
        router = [] if self.settings.router.kind == "learned" else ["router"]
        tensors = gathered([part.tensors for part in contributions], [*self._head.parts, *router])
        return [replace(part, tensors=t) for part, t in zip(contributions, tensors, strict=True)]

    def candidates(self) -> list[Candidate]:
        grid: dict[str, tuple[float, ...]] = {"temperature": (1.0, 0.5, 2.0, 4.0)}
        if self.settings.head.enabled:
            grid |= {
                "blend": (0.5, 0.1, 0.3, 0.7, 0.9),
                "shrinkage": (0.3, 0.03, 0.1, 0.6),
                "head_temperature": (4.0, 1.0, 2.0, 8.0),
            }
            if self._head.is_wide:  # More features from the same cases make it surer of itself.
                grid["shrinkage"] += (0.85,)
                grid["head_temperature"] += (16.0,)
        return [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]

    def assemble(self, contributions: Sequence[Contribution], grid: Sequence[Candidate]) -> Tensors:
        styles, groups = moments_by_site(contributions, "router"), [c.group for c in contributions]
        router = solve_router(self._router, styles, groups, self.settings.seed)
        tensors = super().assemble(contributions, grid) | prefixed("router", router)
        if not self.settings.head.enabled:
            return tensors
        shrinkages = sorted({row["shrinkage"] for row in grid})
        for name in self._head.parts:
            by_class = moments_by_class(contributions, name)
            for index, shrinkage in enumerate(shrinkages):
                tensors |= prefixed(f"{name}.{index}", solve_discriminant(by_class, shrinkage))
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
                logits = self._head.logits(tensors, frozen, features)[grid["head"]]
                shared = (logits / grid["head_temperature"][:, None, None]).softmax(-1)
                answer = answer.lerp(shared, grid["blend"][:, None, None])
            return Prediction(answer, route.sites, route.strangeness, deltas)

        return predict
