"""What a method must say: what the server does, what a site does, and how it predicts.

A method keeps no state. The same class runs on both sides, and only tensors pass between them.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Generic, Literal, NamedTuple, Self, TypeVar

import torch
from torch import Tensor

from fedsim.backbone import Backbone, BlockDelta, Cases, Frozen
from fedsim.fingerprints import derive_seed
from fedsim.privacy.patients import Labelled, Patients
from fedsim.protocol import BackboneShape, Batch, Scope
from fedsim.settings.sections import Settings, TaskName
from fedsim.statistics.moments import Moments, from_reply, pool, scatter_matrix
from fedsim.tasks import DEFAULT_TASK
from fedsim.tensors import Shapes, Tensors, section
from fedsim.training.loop import RoundResult

SettingsT = TypeVar("SettingsT", bound=Settings)
Inheritance = Literal["nothing", "influence", "model"]
Candidate = dict[str, float]
Average = Callable[[Sequence[Tensors], Sequence[int]], Tensors]

# Trained weights stay near 1. Ones this large would overflow the top at every other site.
_LARGEST_WEIGHT = 1e4


@dataclass(frozen=True)
class Turn:
    """One site's part in one round of a stage, both counted from 1.

    The site's labels index `classes`. `counts` are its training cases with each, out of `cases`.
    """

    site: str
    stage: int
    round: int
    classes: list[str]
    counts: list[int]
    cases: int
    scope: Scope

    @classmethod
    def of(cls, site: str, batch: Batch, stage: int, round: int, scope: Scope) -> Self:
        classes = sorted(batch.train)
        return cls(
            site,
            stage,
            round,
            classes,
            [*map(batch.train.__getitem__, classes)],
            batch.cases,
            scope,
        )

    @property
    def places(self) -> Tensor:
        """Where the site's classes stand among the model's."""
        return places_of(self.classes, self.scope.classes)


@dataclass(frozen=True)
class Contribution:
    """What a site has taught, as in its `Turn`, and the tensors that this left.

    A method gets one for each site, in the order in which they joined, unless its `absorb` adds
    more. `stage` is that of the latest turn in it: see `newest`.
    """

    site: str
    group: str
    classes: list[str]
    counts: list[int]
    cases: int
    tensors: Tensors
    stage: int = 0
    known: Sequence[str] = ()
    """The model's classes at that stage, once a site has come back and so upset their order."""


@dataclass(frozen=True)
class Returns:
    """A round's replies, in order of site name. `average` is Flower's weighted mean."""

    turns: list[Turn]
    replies: list[Tensors]
    average: Average

    def mean(self, parts: Sequence[Tensors]) -> Tensors:
        """Of one part of each reply, weighted by the sites' training cases."""
        return self.average(parts, [turn.cases for turn in self.turns]) if parts[0] else {}


@dataclass(frozen=True)
class Model:
    """Tensors, with the sites and classes that their axes stand for."""

    scope: Scope
    tensors: Tensors
    site: str | None = None
    """Where it is used. Only a method that asks is told."""


class Prediction(NamedTuple):
    probabilities: Tensor
    """[candidates, n, classes]; for masks [candidates, n, 1 + structures, *size]."""
    site_weights: Tensor | None = None
    """[n, sites], if the method routes."""
    strangeness: Tensor | None = None
    """[n]: how unlike every site each image is, if the method can tell."""
    deltas: Sequence[BlockDelta] | None = None
    """What steered the top, if anything did, for `Backbone.attention`."""


Predictor = Callable[[Frozen], Prediction]


def newest(contributions: Sequence[Contribution]) -> Contribution:
    """That of the latest stage. It is the last one, unless a site has come back."""
    return max(reversed(contributions), key=lambda part: part.stage)


def label_space(contributions: Sequence[Contribution]) -> list[str]:
    """The classes in order of first appearance, as in `Scope`."""
    held = dict.fromkeys(label for part in contributions for label in part.classes)
    known = newest(contributions).known if contributions else ()
    return list(dict.fromkeys([*filter(held.__contains__, known), *held]))


def pooled_turn(turns: Sequence[Turn]) -> Turn:
    """The turn of the scope's first site, if it holds the cases of all `turns`."""
    scope, counts = turns[0].scope, Counter[str]()
    for turn in turns:
        counts.update(dict(zip(turn.classes, turn.counts, strict=True)))
    return replace(
        turns[0],
        site=scope.sites[0],
        classes=scope.classes,
        counts=[counts[label] for label in scope.classes],
        cases=sum(turn.cases for turn in turns),
    )


def places_of(classes: Sequence[str], among: Sequence[str]) -> Tensor:
    return torch.tensor([among.index(label) for label in classes], dtype=torch.long)


def moments_by_site(contributions: Sequence[Contribution], name: str) -> list[Moments]:
    """Those that each site sent under `name`, of all its cases as one group."""
    return [from_reply(section(name, part.tensors), [part.cases]) for part in contributions]


def moments_by_class(contributions: Sequence[Contribution], name: str) -> Moments:
    """Those that the sites sent under `name`, pooled in the order of `label_space`."""
    classes = label_space(contributions)
    return pool(
        from_reply(section(name, part.tensors), part.counts).placed(
            places_of(part.classes, classes), len(classes)
        )
        for part in contributions
    )


def moments_by_cell(contributions: Sequence[Contribution], name: str) -> Moments:
    """As `moments_by_class`, but with a group for each class at each site, site by site."""
    classes, counts, means = label_space(contributions), [], []
    for part in contributions:
        own = from_reply(section(name, part.tensors), part.counts)
        own = own.placed(places_of(part.classes, classes), len(classes))
        counts.append(own.counts)
        means.append(own.means)
    scatter = sum(scatter_matrix(part.tensors[f"{name}.scatter"]) for part in contributions)
    return Moments(torch.cat(counts), torch.cat(means), torch.as_tensor(scatter))


def grid_tensors(grid: Sequence[Candidate]) -> Tensors:
    """`grid.NAME` [candidates] for each name in the candidates."""
    return {f"grid.{name}": torch.tensor([row[name] for row in grid]) for name in grid[0]}


def check_weights(weights: Tensors, name: str) -> None:
    """Raise ValueError for trained tensors that are all zeros, or far too large."""
    if not any(tensor.any() for tensor in weights.values()):
        raise ValueError(f"its {name} is all zeros")
    if any(tensor.abs().max() > _LARGEST_WEIGHT for tensor in weights.values()):
        raise ValueError(f"its {name} has blown up")


class Method(ABC, Generic[SettingsT]):
    settings_type: ClassVar[type[Settings]] = Settings
    task: ClassVar[TaskName] = DEFAULT_TASK.name
    """Of a user's own method. `METHODS` says it for the others."""
    sequential: ClassVar[bool] = True
    """Whether sites may take turns, one in each stage."""
    joint: ClassVar[bool] = False
    """Whether all sites may train in every round of one stage. That needs `merge`, and `send` and
    `reply_shapes` must then give the same for every site."""
    sums: ClassVar[bool] = False
    """Whether `merge` needs only the weighted mean of a joint round's replies. The server can then
    be given that mean as each site's reply, from a secure sum."""
    pools: ClassVar[bool] = False
    """Whether the first site trains for all, on their joined cases. Only a simulation can."""
    told_site: ClassVar[bool] = False
    """Whether `Model.site` is given."""
    inherits: ClassVar[Inheritance] = "model"
    """What a stage takes from those before it. If it is the model itself, an earlier site cannot
    withdraw unless the later ones train again."""
    adds_up: ClassVar[bool] = False
    """Whether it has `absorb`. A site that comes back then teaches its new cases alone. Otherwise
    it teaches all that it still has, and what it sends takes the place of what it sent before."""
    tuned_settings: ClassVar[dict[str, Any]] = {}
    """Its own defaults for classifying, by dotted name; the paper preset has none. A method may
    be given `train.patch_share` below 1 only if this names it. `fit` then thins each batch."""
    recipe: ClassVar[dict[str, Any]] = {}
    """Defaults from its own paper, which no preset overrules."""

    def __init__(self, settings: SettingsT, shape: BackboneShape) -> None:
        self.settings, self.shape = settings, shape

    @classmethod
    def for_task(cls, task: str) -> "type[Method[Any]]":
        """The class that runs `task`, where `METHODS` names this one for several."""
        return cls

    @classmethod
    def idle_settings(cls, settings: SettingsT) -> dict[str, str]:
        """Those that this method does not act on, each with the reason. Giving one is refused.

        Names are dotted, and may end in *.
        """
        return {}

    @property
    def rounds(self) -> int:
        """In each stage."""
        return self.settings.train.rounds

    @property
    def frozen_blocks(self) -> int | None:
        """If the predictor never reads `Frozen.final`: the blocks whose `style` it does read."""
        return None

    @property
    def styled_blocks(self) -> set[int] | None:
        """If the predictor reads the `style` of only some blocks: those, counted from 1."""
        return None

    def is_last(self, turn: Turn) -> bool:
        return turn.round == self.rounds

    def generator(self, *stream: object) -> torch.Generator:
        """Random numbers that depend on the run's seed and on `stream` alone."""
        return torch.Generator().manual_seed(derive_seed(self.settings.seed, *stream))

    def send(self, turn: Turn, earlier: Sequence[Contribution], returned: Tensors) -> Tensors:
        """Server: the tensors for a round. `returned` is what `merge` last gave, at first empty."""
        return returned

    @abstractmethod
    def train(
        self,
        turn: Turn,
        backbone: Backbone,
        cases: Cases,
        validation: Cases,
        received: Tensors,
        state: Tensors,
    ) -> RoundResult:
        """Site: train for a round. `state` is what the round before left, at first empty."""

    def train_privately(
        self, turn: Turn, backbone: Backbone, patients: Patients[Labelled], received: Tensors
    ) -> Tensors:
        """Site: a round's reply under differential privacy, for a method that `PRIVATE` names.

        The turn's counts are noisy, and of patients.
        """
        raise NotImplementedError("it has no private form")

    @abstractmethod
    def reply_shapes(self, turn: Turn) -> Shapes:
        """Both: the tensors that a round's reply must hold. No others can leave a site."""

    def check_reply(self, reply: Tensors) -> None:
        """Server: raise ValueError if a finite, well-shaped reply still makes no sense."""
        check_weights(reply, "reply")

    def merge(
        self, returns: Returns, earlier: Sequence[Contribution], returned: Tensors
    ) -> Tensors:
        """Server: what to keep of a round. After the last, it is the sites' contribution."""
        return returns.replies[0]

    def absorb(self, earlier: Sequence[Contribution], new: Contribution) -> list[Contribution]:
        """Server: the condensed contributions, with a further batch from one of their sites."""
        raise NotImplementedError("its batches do not add up")

    def condense(self, contributions: Sequence[Contribution]) -> list[Contribution]:
        """Server: what stays in memory for `send` and `assemble`. The workspace keeps it all."""
        return list(contributions)

    def summarise(self, contribution: Contribution) -> dict[str, Any]:
        """Server: JSON facts about a finished stage, for the report."""
        return {}

    def candidates(self) -> list[Candidate]:
        """The fixed grid that calibration chooses from. The first serves if nothing can choose."""
        return [{}]

    @abstractmethod
    def assemble(self, contributions: Sequence[Contribution], grid: Sequence[Candidate]) -> Tensors:
        """Server: the model's tensors, able to predict as each candidate in `grid`."""

    def summed_features(
        self, backbone: Backbone, sent: Tensors, model: Tensors, frozen: Frozen
    ) -> Tensors:
        """Audit: the features [n, f] of which a site's contribution, `sent`, holds statistics.

        Under a name it must hold their means [groups, f], as NAME or `NAME.means`, and may hold
        `NAME.scatter`. `model` is the run's final one.
        """
        return {}

    @abstractmethod
    def predictor(self, backbone: Backbone, model: Model) -> Predictor:
        """Site: a function that scores batches. Only `told_site` lets it know their site."""
