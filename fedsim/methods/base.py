"""What a method must say: what the server does, what a site does, and how it predicts.

A method keeps no state. The same class runs on both sides, and only tensors pass between them.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from torch import Tensor

from fedsim.config import Settings
from fedsim.learning.cases import Cases
from fedsim.model.backbone import Backbone, Frozen
from fedsim.protocol import BackboneShape
from fedsim.tensors import Shapes, Tensors

SettingsT = TypeVar("SettingsT", bound=Settings)
Candidate = dict[str, float]


@dataclass(frozen=True)
class Turn:
    """One round of one site's stage, both counted from 1. Its labels index `classes`."""

    site: str
    stage: int
    round: int
    classes: list[str]


@dataclass(frozen=True)
class Contribution:
    """What a site returned with its last round, and its training cases in each class."""

    site: str
    classes: list[str]
    counts: list[int]
    tensors: Tensors


@dataclass(frozen=True)
class Model:
    """Tensors, with the sites and classes that their axes stand for."""

    sites: list[str]
    classes: list[str]
    tensors: Tensors


class RoundResult(NamedTuple):
    """`reply` and `figures` go to the server; `state` stays on the site's disk."""

    reply: Tensors
    figures: dict[str, float]
    state: Tensors


class Prediction(NamedTuple):
    probabilities: Tensor
    """[candidates, n, classes]."""
    site_weights: Tensor
    """[n, sites]."""


Predictor = Callable[[Frozen], Prediction]


def label_space(contributions: Sequence[Contribution]) -> list[str]:
    """The classes in order of first appearance, so that a later site never moves an index."""
    return list(dict.fromkeys(label for part in contributions for label in part.classes))


class Method(ABC, Generic[SettingsT]):
    settings_type: ClassVar[type[Settings]]

    def __init__(self, settings: SettingsT, shape: BackboneShape) -> None:
        self.settings, self.shape = settings, shape

    @abstractmethod
    def send(self, turn: Turn, earlier: Sequence[Contribution], returned: Tensors) -> Tensors:
        """Server: the tensors for a round. `returned` is the last round's reply, at first empty."""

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

    @abstractmethod
    def reply_shapes(self, turn: Turn) -> Shapes:
        """Server: the tensors that a round's reply must hold."""

    @abstractmethod
    def check_reply(self, reply: Tensors) -> None:
        """Server: raise ValueError if a finite, well-shaped reply still makes no sense."""

    @abstractmethod
    def summarise(self, contribution: Contribution) -> dict[str, Any]:
        """Server: JSON facts about a finished stage, for the report."""

    @abstractmethod
    def candidates(self) -> list[Candidate]:
        """The fixed grid that calibration chooses from. The first serves if nothing can choose."""

    @abstractmethod
    def assemble(self, contributions: Sequence[Contribution], grid: Sequence[Candidate]) -> Tensors:
        """Server: the model's tensors, able to predict as each candidate in `grid`."""

    @abstractmethod
    def predictor(self, backbone: Backbone, model: Model) -> Predictor:
        """Site: a function that scores batches. It is never told where an image came from."""
