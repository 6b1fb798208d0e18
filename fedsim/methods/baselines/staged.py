"""What the baselines of class-incremental learning share, as DK-DDIL's authors ran them.

Each (site, class) pair is an output of its own, and a stage trains only its site's outputs. The
best output wins, and stands for its class. A site that comes back is a further stage.

Shapes: n cases, c classes of a stage, o outputs of all stages, d width.
"""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from fedsim.backbone import Backbone, BlockDelta, Cases, Frozen
from fedsim.methods.base import (
    Candidate,
    Contribution,
    Model,
    Prediction,
    Predictor,
    Returns,
    SettingsT,
    Turn,
    check_weights,
    grid_tensors,
    newest,
)
from fedsim.methods.baselines.parts import class_means, features_of
from fedsim.methods.returning import into_own, summed
from fedsim.methods.trained import TrainedMethod, parameter_counts
from fedsim.settings.sections import Idle
from fedsim.tasks.classification.readout import ClassReadout
from fedsim.tasks.readout import Loss
from fedsim.tensors import Shapes, Tensors, moved, numbered, prefixed, section, shapes_of, uniform
from fedsim.training.loop import Lesson, Objective, RoundResult, fit

MEANS = "prototypes.means"
MOMENTUM = 0.9
NO_SCALE: Idle = {"train.logit_scale": "this method has a linear head"}
COSINE_SCALE = 16.0
"""Puts cosines within the temperatures' reach."""
_TRAINED = ("adapter.", "readout.")

Scorer = Callable[[Frozen], tuple[Tensor, Sequence[BlockDelta] | None]]
"""From images to logits [n, o], and what steered the top if one thing did."""


def recipe(rate: float, batch_size: int, epochs: int, decay: float = 5e-4) -> dict[str, Any]:
    """No paper weights classes or clips gradients. The bound only stops a run-away."""
    return {
        "train.learning_rate": rate,
        "train.batch_size": batch_size,
        "train.epochs": epochs,
        "train.weight_decay": decay,
        "train.clip_norm": 100.0,
        "train.balance_classes": False,
        "train.logit_scale": 1.0,
    }


class Past(NamedTuple):
    """The model after some stages: what they hand on, and what each of them left.

    A stage's `classes` are the places of its outputs among the model's classes.
    """

    shared: Tensors
    stages: list[Tensors]

    @classmethod
    def of(cls, tensors: Tensors) -> Self:
        return cls(section("shared", tensors), numbered("stage", tensors))

    def flat(self, without: tuple[str, ...] = ()) -> Tensors:
        tensors = prefixed("shared", self.shared)
        for index, stage in enumerate(self.stages):
            kept = {name: own for name, own in stage.items() if not name.startswith(without)}
            tensors |= prefixed(f"stage.{index}", kept)
        return tensors

    def each(self, name: str) -> list[Tensor]:
        return [stage[name] for stage in self.stages]


class Staged(TrainedMethod[SettingsT]):
    """The server keeps the whole `Past` in each contribution, beside what the site sent."""

    adds_up = True
    tuned_settings: ClassVar[dict[str, Any]] = {"train.patch_share": 1.0}
    handed_on: ClassVar[tuple[str, ...]] = ()
    """How the names begin of the tensors that the next stage goes on training."""
    for_the_server: ClassVar[tuple[str, ...]] = ()
    """Likewise for those that no site is sent."""
    for_training: ClassVar[tuple[str, ...]] = ()
    """And for those that the finished model lacks."""

    @abstractmethod
    def begin(self, turn: Turn, past: Past) -> Tensors:
        """What the site trains, under `adapter` and `readout`. No shape may depend on `past`."""

    @abstractmethod
    def objective(self, turn: Turn, lesson: Lesson, own: Tensors, past: Past) -> Objective:
        """Site: for training `own`."""

    def described(self, backbone: Backbone, own: Tensors, past: Past, frozen: Frozen) -> Tensor:
        """The features [n, f] whose class means the site sends, if `widths` is not 0."""
        raise NotImplementedError

    def widths(self, turn: Turn) -> int:
        """f, as a multiple of d."""
        return 0

    def concluded(self, turn: Turn, lesson: Lesson, own: Tensors, past: Past) -> Tensors:
        """Site: what the last reply holds besides `own`, or in its place."""
        if not self.widths(turn):
            return {}
        features = features_of(lesson.cases, partial(self.described, lesson.backbone, own, past))
        return {MEANS: class_means(features, lesson.cases.labels)}

    def extended(self, past: Past, reply: Tensors) -> Past:
        """Server: the model after a stage, from its last reply."""
        shared = {name: own for name, own in reply.items() if name.startswith(self.handed_on)}
        stage = {name: own for name, own in reply.items() if name not in shared}
        return Past(past.shared | shared, [*past.stages, stage])

    @abstractmethod
    def scorer(self, backbone: Backbone, past: Past) -> Scorer:
        """Site: for a whole model, on the backbone's device."""

    def send(self, turn: Turn, earlier: Sequence[Contribution], returned: Tensors) -> Tensors:
        past = _past_of(earlier)
        own = returned or self.begin(turn, past)
        own = own if returned else own | {k: v for k, v in past.shared.items() if k in own}
        return own | prefixed("past", past.flat(self.for_the_server))

    def teach(self, turn: Turn, lesson: Lesson) -> RoundResult:
        start, device = lesson.start(), lesson.backbone.device
        own, past = _trained_in(start), Past.of(section("past", start))
        result, widened = RoundResult({}, {}, {}), self.widened(lesson, past)
        if own:
            result = fit(self.objective(turn, widened, own, past), widened)
        if self.is_last(turn):
            with torch.no_grad():
                more = self.concluded(turn, lesson, moved(result.reply, device), past)
            result.reply.update(moved(more, torch.device("cpu")))
        return result

    def widened(self, lesson: Lesson, past: Past) -> Lesson:
        """With any further cases to train on."""
        return lesson

    def reply_shapes(self, turn: Turn) -> Shapes:
        shapes = shapes_of(self.begin(turn, Past({}, [])))
        if self.is_last(turn) and self.widths(turn):
            shapes[MEANS] = (len(turn.classes), self.widths(turn) * self.shape.width)
        return shapes

    def check_reply(self, reply: Tensors) -> None:
        check_weights(_trained_in(reply) or reply, "reply")

    def merge(
        self, returns: Returns, earlier: Sequence[Contribution], returned: Tensors
    ) -> Tensors:
        turn, reply = returns.turns[0], returns.replies[0]
        if not self.is_last(turn):
            return reply
        after = self.extended(_past_of(earlier), reply | {"classes": turn.places})
        sent = {name: own for name, own in reply.items() if not name.startswith("cases.")}
        return sent | prefixed("model", after.flat())

    def absorb(self, earlier: Sequence[Contribution], new: Contribution) -> list[Contribution]:
        def both(old: Contribution, new: Contribution) -> Contribution:
            counted = summed(replace(old, tensors={}), replace(new, tensors={}))
            return replace(counted, tensors={k: v for k, v in new.tensors.items() if k != MEANS})

        return into_own(earlier, new, both)

    def condense(self, contributions: Sequence[Contribution]) -> list[Contribution]:
        last = newest(contributions)
        return [part if part is last else replace(part, tensors={}) for part in contributions]

    def summarise(self, contribution: Contribution) -> dict[str, Any]:
        """Of all stages so far."""
        model = section("model", contribution.tensors)
        return parameter_counts({name: own for name, own in model.items() if "adapter." in name})

    def summed_features(
        self, backbone: Backbone, sent: Tensors, model: Tensors, frozen: Frozen
    ) -> Tensors:
        if MEANS not in sent:
            return {}
        shared, stages = Past.of(section("model", sent))
        before = Past(shared, stages[:-1])
        return {"prototypes": self.described(backbone, _trained_in(sent), before, frozen)}

    def candidates(self) -> list[Candidate]:
        """The temperature turns scores into probabilities, and changes no answer."""
        return [{"temperature": 2.0**power} for power in (0, -4, -3, -2, -1, 1, 2, 3, 4)]

    def assemble(self, contributions: Sequence[Contribution], grid: Sequence[Candidate]) -> Tensors:
        unused = self.for_the_server + self.for_training
        return _past_of(contributions).flat(unused) | grid_tensors(grid)

    def predictor(self, backbone: Backbone, model: Model) -> Predictor:
        tensors = moved(model.tensors, backbone.device)
        past, heat = Past.of(tensors), tensors["grid.temperature"][:, None, None]
        classes = torch.arange(len(model.scope.classes), device=backbone.device)
        stands_for = classes[:, None] == torch.cat(past.each("classes"))
        score = self.scorer(backbone, past)

        def predict(frozen: Frozen) -> Prediction:
            scores, deltas = score(frozen)
            best = scores[:, None].where(stands_for, -torch.inf).amax(2)
            return Prediction((best / heat).softmax(-1), deltas=deltas)

        return predict

    def cross_entropy(self, cases: Cases) -> Loss:
        return ClassReadout(self.settings, self.shape).loss(cases)

    def query(self, frozen: Frozen) -> Tensor:
        """The feature of the unadapted backbone."""
        return frozen.final[:, : self.shape.width]

    def draws(self, turn: Turn, part: str) -> torch.Generator:
        return self.generator(turn.site, turn.stage, part)

    def linear_head(self, turn: Turn) -> Tensors:
        """[c, d + 1], with the bias last."""
        d = self.shape.width
        return {"readout.head": uniform((len(turn.classes), d + 1), d, self.draws(turn, "head"))}

    def cosine_head(self, turn: Turn) -> Tensors:
        rows = self.linear_head(turn)["readout.head"][:, :-1].contiguous()
        scale = torch.tensor([self.settings.train.logit_scale])
        return {"readout.weight": rows, "readout.scale": scale}


class OneRound(Staged[SettingsT]):
    """For a method whose later stages train nothing, or get too much to send it often."""

    rounds = 1

    @classmethod
    def idle_settings(cls, settings: SettingsT) -> Idle:
        return {"train.epochs_per_round": "this method trains in one round"}

    def epochs_of(self, turn: Turn) -> range:
        return range(self.settings.train.epochs)


def _past_of(contributions: Sequence[Contribution]) -> Past:
    return Past.of(section("model", newest(contributions).tensors) if contributions else {})


def _trained_in(tensors: Tensors) -> Tensors:
    return {name: tensor for name, tensor in tensors.items() if name.startswith(_TRAINED)}
