"""SimpleCIL: the nearest class prototype on the frozen backbone. Nothing is trained."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from fedsim.backbone import Backbone, Cases, Frozen
from fedsim.methods.base import (
    Candidate,
    Contribution,
    Method,
    Model,
    Prediction,
    Predictor,
    Turn,
    grid_tensors,
    label_space,
    places_of,
)
from fedsim.methods.returning import into_own
from fedsim.privacy.patients import Labelled, Patients
from fedsim.settings.sections import Idle, Settings, TrainSettings
from fedsim.statistics.prototypes import PrototypeMeter, check_prototypes, cosine
from fedsim.tensors import Shapes, Tensors, moved
from fedsim.training.loop import RoundResult


class SimpleCil(Method[Settings]):
    inherits = "nothing"
    rounds, adds_up = 1, True

    @classmethod
    def idle_settings(cls, settings: Settings) -> Idle:
        training = TrainSettings.model_fields.keys() - {"batch_size", "logit_scale"}
        keys = ["backbone.top_blocks", *(f"train.{name}" for name in training)]
        return dict.fromkeys(keys, "the method 'simplecil' trains nothing")

    def train(
        self,
        turn: Turn,
        backbone: Backbone,
        cases: Cases,
        validation: Cases,
        received: Tensors,
        state: Tensors,
    ) -> RoundResult:
        meter = PrototypeMeter(len(turn.classes), self.shape.width, backbone.device)
        for frozen, labels in cases.batches(self.settings.train.batch_size):
            meter.add(frozen.final[:, : self.shape.width], labels)
        return RoundResult({"prototypes": meter.prototypes().cpu()}, {}, {})

    def train_privately(
        self, turn: Turn, backbone: Backbone, patients: Patients[Labelled], received: Tensors
    ) -> Tensors:
        def by_class(part: Labelled) -> Tensor:
            frozen, labels = part
            members = one_hot(labels, len(turn.classes)).float()
            return members.T @ normalize(frozen.final[:, : self.shape.width]) / len(labels)

        sums = patients.total(by_class, self.reply_shapes(turn)["prototypes"], 1.0, 1.0)
        return {"prototypes": normalize(sums)}

    def summed_features(
        self, backbone: Backbone, sent: Tensors, model: Tensors, frozen: Frozen
    ) -> Tensors:
        return {"prototypes": normalize(frozen.final[:, : self.shape.width])}

    def reply_shapes(self, turn: Turn) -> Shapes:
        return {"prototypes": (len(turn.classes), self.shape.width)}

    def check_reply(self, reply: Tensors) -> None:
        check_prototypes(reply["prototypes"])

    def absorb(self, earlier: Sequence[Contribution], new: Contribution) -> list[Contribution]:
        return into_own(earlier, new)

    def candidates(self) -> list[Candidate]:
        return [{"temperature": value} for value in (1.0, 0.125, 0.25, 0.5, 2.0, 4.0)]

    def assemble(self, contributions: Sequence[Contribution], grid: Sequence[Candidate]) -> Tensors:
        classes = label_space(contributions)
        sums = torch.zeros(len(classes), self.shape.width)
        for part in contributions:
            counts = torch.tensor(part.counts)[:, None]
            sums[places_of(part.classes, classes)] += counts * part.tensors["prototypes"]
        return grid_tensors(grid) | {"prototypes": sums}

    def predictor(self, backbone: Backbone, model: Model) -> Predictor:
        tensors = moved(model.tensors, backbone.device)
        scale = self.settings.train.logit_scale / tensors["grid.temperature"][:, None, None]

        def predict(frozen: Frozen) -> Prediction:
            cosines = cosine(frozen.final[:, : self.shape.width], tensors["prototypes"])
            return Prediction((scale * cosines).softmax(-1))

        return predict
