"""What the baselines share that have one model for all sites: a steered top under one readout.

It trains with `routed`'s optimiser and class weights. A site teaches only its own classes.
"""

from abc import abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar

from torch import Tensor

from fedsim.backbone import Backbone, BlockDelta, Cases, Frozen
from fedsim.methods.base import (
    Candidate,
    Contribution,
    Model,
    Prediction,
    Predictor,
    SettingsT,
    Turn,
    grid_tensors,
    newest,
)
from fedsim.methods.trained import ReadoutMethod, parameter_counts, tempered
from fedsim.tensors import Shapes, Tensors, moved, prefixed, section, shapes_of
from fedsim.training.loop import Lesson, Objective, RoundResult, fit
from fedsim.training.optimiser import Batch


class SingleModel(ReadoutMethod[SettingsT]):
    """Its tensors are those of the `adapter` and those of the `readout`."""

    frozen_blocks = 1
    tuned_settings: ClassVar[dict[str, Any]] = {"train.patch_share": 0.25, "train.batch_size": 16}

    @abstractmethod
    def new_adapter(self) -> Tensors:
        """One that changes nothing yet."""

    @abstractmethod
    def deltas(self, tensors: Tensors) -> list[BlockDelta]:
        """From the whole model's tensors."""

    def untrained(self, classes: Sequence[str]) -> Tensors:
        readout = prefixed("readout", self._readout.new(classes))
        return prefixed("adapter", self.new_adapter()) | readout

    def send(self, turn: Turn, earlier: Sequence[Contribution], returned: Tensors) -> Tensors:
        return returned or self.untrained(turn.scope.classes)

    def penalties(self, trained: Tensors, received: Tensors) -> Tensors:
        """Named terms to add to the loss."""
        return {}

    def teach(self, turn: Turn, lesson: Lesson) -> RoundResult:
        """A site that trains by itself ends with its best checkpoint on validation data."""
        backbone, start, trained = lesson.backbone, lesson.start(), lesson.start()
        loss, places = self._readout.loss(lesson.cases), turn.places

        def logits(tensors: Tensors, frozen: Frozen, places: Tensor | None) -> Tensor:
            readout = section("readout", tensors)
            return self._readout.logits(readout, backbone, frozen, self.deltas(tensors), places)

        def losses(parameters: Tensors, batch: Batch[Frozen]) -> Tensors:
            now, before = (partial(logits, each, batch.inputs) for each in (parameters, start))
            task = self._readout.site_loss(loss, now, before, batch.targets, places)
            terms = self.penalties(parameters, start)
            return {"loss": sum(terms.values(), task), **terms}

        def validation_loss(held: Cases) -> float:
            loss = self._readout.loss(held)
            return sum(
                float(loss(logits(trained, frozen, places), targets)) * len(targets) / len(held)
                for frozen, targets in held.batches(self.settings.train.batch_size)
            )

        alone = self.sequential or self.pools
        return fit(Objective(trained, losses, validation_loss if alone else None), lesson)

    def reply_shapes(self, turn: Turn) -> Shapes:
        return shapes_of(self.untrained(turn.scope.classes))

    def summarise(self, contribution: Contribution) -> dict[str, Any]:
        return parameter_counts(section("adapter", contribution.tensors))

    def assemble(self, contributions: Sequence[Contribution], grid: Sequence[Candidate]) -> Tensors:
        return newest(contributions).tensors | grid_tensors(grid)

    def predictor(self, backbone: Backbone, model: Model) -> Predictor:
        tensors = moved(model.tensors, backbone.device)
        deltas, readout = self.deltas(tensors), section("readout", tensors)

        def predict(frozen: Frozen) -> Prediction:
            logits = self._readout.logits(readout, backbone, frozen, deltas)
            return Prediction(tempered(logits, tensors), deltas=deltas)

        return predict
