"""DK-DDIL, and what `routed` shares with it: a site trains an adapter and leaves its prototypes."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from fedsim.adapters.expert import expert_deltas, mixer
from fedsim.backbone import Backbone, Frozen
from fedsim.methods.base import (
    Candidate,
    Contribution,
    Model,
    Prediction,
    Predictor,
    Turn,
    grid_tensors,
    label_space,
    places_of,
)
from fedsim.methods.dk_ddil.fused import FusedMethod
from fedsim.methods.dk_ddil.loss import TEMPERATURES, AdaptedSettings, AdapterLoss
from fedsim.statistics.moments import Moments
from fedsim.statistics.prototypes import check_prototypes, cosine
from fedsim.tensors import Shapes, Tensors, moved, numbered, prefixed, section, snapshot
from fedsim.training.loop import Lesson, RoundResult, fit

AdaptedT = TypeVar("AdaptedT", bound=AdaptedSettings)


class Expert(NamedTuple):
    """One site's adapter, its prototypes [c, d], and their places [c] in the label space."""

    adapter: Tensors
    prototypes: Tensor
    labels: Tensor


def experts_of(tensors: Tensors) -> list[Expert]:
    return [
        Expert(section("adapter", part), part["prototypes"], part["labels"])
        for part in numbered("site", tensors)
    ]


class AdaptedMethod(FusedMethod[AdaptedT]):
    tuned_settings: ClassVar[dict[str, Any]] = {"train.patch_share": 0.5}

    def send(self, turn: Turn, earlier: Sequence[Contribution], returned: Tensors) -> Tensors:
        place = {label: index for index, label in enumerate(turn.classes)}
        labels = [place.get(label, -1) for part in earlier for label in part.classes]
        prototypes = [part.tensors["prototypes"] for part in earlier]
        return super().send(turn, earlier, returned) | {
            "memory.prototypes": torch.cat([torch.empty(0, self.shape.width), *prototypes]),
            "memory.labels": torch.tensor(labels, dtype=torch.long),
        }

    def teach(self, turn: Turn, lesson: Lesson) -> RoundResult:
        loss = AdapterLoss(self.settings, lesson, (self.sites_in(turn), len(turn.classes)))
        adapter, figures, state = fit(loss.objective(), lesson)
        reply = prefixed("adapter", adapter)
        if self.is_last(turn):
            moments = loss.moments_under(adapter)
            prototypes = {"prototypes": loss.class_means(moments)}
            reply |= snapshot(prototypes | self.describe_features(moments))
        return RoundResult(reply, figures, loss.state() | state)

    def sites_in(self, turn: Turn) -> int:
        """How many sites a lesson tells apart. Its labels are then site * classes + class."""
        return 1

    def describe_features(self, moments: Moments) -> Tensors:
        """Site: what else it sends of its cases' unit features under its finished adapter."""
        return {}

    def summed_features(
        self, backbone: Backbone, sent: Tensors, model: Tensors, frozen: Frozen
    ) -> Tensors:
        deltas = expert_deltas(section("adapter", sent), self.settings.adapter, frozen)
        return {"prototypes": normalize(backbone.top(frozen.tokens, deltas))}

    def reply_shapes(self, turn: Turn) -> Shapes:
        shapes = super().reply_shapes(turn)
        if self.is_last(turn):
            shapes["prototypes"] = (len(turn.classes), self.shape.width)
        return shapes

    def check_reply(self, reply: Tensors) -> None:
        super().check_reply(reply)
        if "prototypes" in reply:
            check_prototypes(reply["prototypes"])

    def assemble(self, contributions: Sequence[Contribution], grid: Sequence[Candidate]) -> Tensors:
        classes, tensors = label_space(contributions), grid_tensors(grid)
        for index, part in enumerate(contributions):
            expert = prefixed("adapter", section("adapter", part.tensors)) | {
                "prototypes": part.tensors["prototypes"],
                "labels": places_of(part.classes, classes),
            }
            tensors |= prefixed(f"site.{index}", expert)
        return tensors


class DkDdil(AdaptedMethod[AdaptedSettings]):
    """As released: one pass for each adapter, and the nearest (site, class) prototype wins."""

    settings_type = AdaptedSettings

    def candidates(self) -> list[Candidate]:
        """The temperature turns cosines into probabilities, and changes no answer."""
        return [{"temperature": value} for value in TEMPERATURES]

    def predictor(self, backbone: Backbone, model: Model) -> Predictor:
        tensors = moved(model.tensors, backbone.device)
        experts, settings = experts_of(tensors), self.settings.adapter
        mix = mixer([expert.adapter for expert in experts], settings)
        scale = self.settings.train.logit_scale / tensors["grid.temperature"][:, None, None]

        def predict(frozen: Frozen) -> Prediction:
            shape = (len(experts), len(frozen.tokens), len(model.scope.classes))
            cosines = torch.full(shape, -torch.inf, device=backbone.device)
            for index, expert in enumerate(experts):
                deltas = expert_deltas(expert.adapter, settings, frozen)
                features = backbone.top(frozen.tokens, deltas)
                cosines[index][:, expert.labels] = cosine(features, expert.prototypes)
            winner = one_hot(cosines.amax(2).argmax(0), len(experts)).float()
            probabilities = (scale * cosines.amax(0)).softmax(-1)
            return Prediction(probabilities, winner, deltas=mix(frozen, winner))

        return predict
