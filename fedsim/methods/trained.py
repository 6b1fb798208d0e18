"""What the methods that descend on a loss share: their way into the one training loop."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from pydantic import create_model
from torch import Tensor

from fedsim.backbone import Backbone, Cases
from fedsim.methods.base import Candidate, Method, SettingsT, Turn
from fedsim.protocol import BackboneShape
from fedsim.tasks import TASKS
from fedsim.tensors import Tensors
from fedsim.training.loop import Lesson, RoundResult, Span


class TrainedMethod(Method[SettingsT]):
    def epochs_of(self, turn: Turn) -> range:
        return self.settings.train.epochs_of(turn.round)

    def passes(self, turn: Turn) -> Sequence[Span]:
        """Those that a site makes over its cases in this round."""
        epochs = self.settings.train.epochs
        return [(epoch / epochs, (epoch + 1) / epochs) for epoch in self.epochs_of(turn)]

    def train(
        self,
        turn: Turn,
        backbone: Backbone,
        cases: Cases,
        validation: Cases,
        received: Tensors,
        state: Tensors,
    ) -> RoundResult:
        lesson = Lesson(
            backbone,
            cases,
            validation,
            received,
            state,
            self.settings.train,
            self.passes(turn),
            self.is_last(turn),
            self.generator(turn.site, turn.stage, turn.round),
        )
        return self.teach(turn, lesson)

    @abstractmethod
    def teach(self, turn: Turn, lesson: Lesson) -> RoundResult:
        """Site: `fit` an objective to the lesson, and add to the reply what else it must hold."""


class ReadoutMethod(TrainedMethod[SettingsT]):
    """One model for all sites, which ends in the task's readout and so serves any task."""

    def __init__(self, settings: SettingsT, shape: BackboneShape) -> None:
        super().__init__(settings, shape)
        self._readout = TASKS[settings.task].readout()(settings, shape)

    @classmethod
    @cache
    def for_task(cls, task: str) -> type[Method[Any]]:
        """With the readout's sections among its settings."""
        if not (sections := TASKS[task].readout().sections):
            return cls
        fields: dict[str, Any] = {name: (type(each), each) for name, each in sections.items()}
        settings = create_model(cls.settings_type.__name__, __base__=cls.settings_type, **fields)
        return type(cls.__name__, (cls,), {"settings_type": settings})

    def candidates(self) -> list[Candidate]:
        return [{"temperature": value} for value in self._readout.temperatures]

    def tempered(self, logits: Tensor, model: Tensors) -> Tensor:
        """Probabilities for each of the model's candidates."""
        heats = model["grid.temperature"]
        return torch.stack([self._readout.probabilities(logits / heat) for heat in heats])


def parameter_counts(trained: Tensors) -> dict[str, Any]:
    """For `summarise`, where all that is trained also acts."""
    count = sum(tensor.numel() for tensor in trained.values())
    return {"trainable_parameters": count, "active_parameters": count}


def grown(old: Tensors, new: Tensors) -> Tensors:
    """`new` overlaid with `old`, whose tensors may have fewer rows: classes or domains."""
    return {
        name: torch.cat([old[name], tensor[len(old[name]) :]]) if name in old else tensor
        for name, tensor in new.items()
    }
