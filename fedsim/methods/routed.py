"""The default method: DK-DDIL's adapters, mixed in one pass by a router, beside a shared head.

    p      = router(style of the image)                          weights over the sites
    f      = top(tokens) with h = W x + sum_d p_d * delta_d(x)
    routed = sum_d p_d * softmax(cos(f, prototypes of d) * logit_scale / temperature)
    answer = (1 - blend) * routed + blend * softmax(head(frozen features) / head_temperature)

A site sees only its own images, so it cannot train a classifier of sites as DCRM-ViT does. Router
and head are discriminants, which the server solves from the sites' summed statistics.
"""

from collections.abc import Sequence
from itertools import product

import torch
from pydantic import Field
from torch import Tensor

from fedsim.config import Section
from fedsim.errors import InputError
from fedsim.learning.cases import Cases
from fedsim.learning.prototypes import cosine
from fedsim.learning.statistics import Moments, measure, pool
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
)
from fedsim.model.adapter import AdapterBank
from fedsim.model.backbone import Backbone, Frozen
from fedsim.model.discriminant import discriminant_logits, solve_discriminant
from fedsim.protocol import BackboneShape
from fedsim.tensors import Shapes, Tensors, moved, prefixed, section


class RouterSettings(Section):
    block: int | None = Field(None, ge=1)
    shrinkage: float = Field(0.1, ge=1e-3, le=1)


class HeadSettings(Section):
    enabled: bool = True


class RoutedSettings(AdaptedSettings):
    router: RouterSettings = RouterSettings()
    head: HeadSettings = HeadSettings()


class Routed(AdaptedMethod[RoutedSettings]):
    settings_type = RoutedSettings

    def __init__(self, settings: RoutedSettings, shape: BackboneShape) -> None:
        super().__init__(settings, shape)
        self._block = settings.router.block or max(1, 5 * shape.depth // 12)
        if self._block > shape.depth:
            raise InputError(
                f"router.block is {self._block}, but this backbone has only {shape.depth} blocks. "
                "Lower it."
            )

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
        moments = {
            "router": pool(
                measure(self._style(frozen), torch.zeros_like(labels), 1)
                for frozen, labels in cases.batches(size)
            )
        }
        if self.settings.head.enabled:
            moments["head"] = pool(
                measure(frozen.final, labels, len(turn.classes))
                for frozen, labels in cases.batches(size)
            )
        for name, (_, means, scatter) in moments.items():
            result.reply.update(
                prefixed(name, {"means": means.float(), "scatter": scatter.float()})
            )
        return result

    def reply_shapes(self, turn: Turn) -> Shapes:
        shapes, f = super().reply_shapes(turn), 2 * self.shape.width
        if self.is_last(turn):
            shapes |= {"router.means": (1, f), "router.scatter": (f, f)}
            if self.settings.head.enabled:
                shapes |= {"head.means": (len(turn.classes), f), "head.scatter": (f, f)}
        return shapes

    def check_reply(self, reply: Tensors) -> None:
        super().check_reply(reply)
        for name in ("router", "head"):
            if not (moments := section(name, reply)):
                continue
            scatter = moments["scatter"].double()
            rounding = 1e-5 * scatter.trace().abs() + 1e-12
            _, failed = torch.linalg.cholesky_ex(scatter + rounding * torch.eye(len(scatter)))
            if failed or (scatter - scatter.T).abs().max() > rounding or not moments["means"].any():
                raise ValueError(f"its {name} statistics cannot have come from any images")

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
        tensors = super().assemble(contributions, grid)
        by_site = pool(
            _moments(part, "router", [sum(part.counts)], [index], len(contributions))
            for index, part in enumerate(contributions)
        )
        tensors |= prefixed("router", solve_discriminant(by_site, self.settings.router.shrinkage))
        if self.settings.head.enabled:
            classes = label_space(contributions)
            by_class = pool(
                _moments(
                    part, "head", part.counts, [*map(classes.index, part.classes)], len(classes)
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
        experts = experts_of(tensors, len(model.sites))
        bank = AdapterBank([expert.adapter for expert in experts], self.settings.adapter)
        router, grid = section("router", tensors), section("grid", tensors)
        scale = self.settings.train.logit_scale / grid["temperature"][:, None, None]

        def predict(frozen: Frozen) -> Prediction:
            weights = discriminant_logits(router, self._style(frozen)).softmax(1)
            features = backbone.top(frozen.tokens, bank.mix(weights))
            answer = features.new_zeros(len(scale), len(features), len(model.classes))
            for expert, weight in zip(experts, weights.T, strict=True):
                local = (scale * cosine(features, expert.prototypes)).softmax(-1)
                answer[:, :, expert.labels] += weight[:, None] * local
            if self.settings.head.enabled:
                answer = answer.lerp(_shared(tensors, frozen.final), grid["blend"][:, None, None])
            return Prediction(answer, weights)

        return predict

    def _style(self, frozen: Frozen) -> Tensor:
        return frozen.style[:, self._block - 1]


def _moments(
    part: Contribution, name: str, counts: list[int], groups: list[int], total: int
) -> Moments:
    means, scatter = part.tensors[f"{name}.means"], part.tensors[f"{name}.scatter"]
    own = Moments(torch.tensor(counts).double(), means.double(), scatter.double())
    return own.placed(torch.tensor(groups), total)


def _shared(tensors: Tensors, final: Tensor) -> Tensor:
    """The shared head's probabilities [candidates, n, classes]."""
    which = tensors["grid.head"]
    heads = [section(f"head.{index}", tensors) for index in range(int(which.max()) + 1)]
    logits = torch.stack([discriminant_logits(head, final) for head in heads])[which]
    return (logits / tensors["grid.head_temperature"][:, None, None]).softmax(-1)
