"""What `routed` and `dk-ddil` share: each site trains an adapter and leaves its prototypes."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch
from torch import Tensor

from fedsim.backbone.cases import Cases
from fedsim.backbone.vit import Backbone
from fedsim.methods.base import (
    Candidate,
    Contribution,
    RoundResult,
    Turn,
    grid_tensors,
    label_space,
    places_of,
)
from fedsim.methods.dk_ddil.fused import FusedMethod
from fedsim.methods.dk_ddil.trainer import AdaptedSettings, AdapterTrainer
from fedsim.statistics.moments import Moments
from fedsim.statistics.prototypes import Memory, check_prototypes
from fedsim.tensors import Shapes, Tensors, numbered, prefixed, section, snapshot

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
    tuned_settings: ClassVar[Mapping[str, Any]] = {"train.patch_share": 0.5}

    def send(self, turn: Turn, earlier: Sequence[Contribution], returned: Tensors) -> Tensors:
        place = {label: index for index, label in enumerate(turn.classes)}
        labels = [place.get(label, -1) for part in earlier for label in part.classes]
        prototypes = [part.tensors["prototypes"] for part in earlier]
        return super().send(turn, earlier, returned) | {
            "memory.prototypes": torch.cat([torch.empty(0, self.shape.width), *prototypes]),
            "memory.labels": torch.tensor(labels, dtype=torch.long),
        }

    def train(
        self,
        turn: Turn,
        backbone: Backbone,
        cases: Cases,
        validation: Cases,
        received: Tensors,
        state: Tensors,
    ) -> RoundResult:
        memory = Memory(**section("memory", received))
        adapter = section("adapter", received)
        trainer = AdapterTrainer(backbone, self.settings, cases, adapter, memory, state)
        generator = self.generator(turn.site, turn.stage, turn.round)
        figures: dict[str, float] = {}
        for epoch in self.settings.train.epochs_of(turn.round):
            figures = trainer.train_epoch(epoch, generator) | trainer.keep_if_best(validation)
        if self.is_last(turn):
            reply = prefixed("adapter", trainer.best.tensors)
            reply |= self.describe_features(trainer.moments_under(trainer.best.tensors))
        else:
            reply = prefixed("adapter", trainer.adapter)
        return RoundResult(snapshot(reply), figures, trainer.state())

    def describe_features(self, moments: Moments) -> Tensors:
        """Site: what it sends of its training cases' unit features under its finished adapter."""
        return {"prototypes": moments.means.float()}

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
