"""What the baselines share that have one model for all sites: a steered top under one readout.

It trains with `routed`'s optimiser and class weights. A site teaches only its own classes.
"""

from abc import abstractmethod
from collections.abc import Sequence
from functools import partial
from secrets import randbits
from typing import Any, ClassVar

import torch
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
from fedsim.methods.returning import into_own
from fedsim.methods.trained import ReadoutMethod, parameter_counts
from fedsim.privacy.patients import Labelled, Patients
from fedsim.tasks.readout import Loss
from fedsim.tensors import Shapes, Tensors, moved, prefixed, section, shapes_of, snapshot
from fedsim.training.loop import Lesson, Objective, RoundResult, fit
from fedsim.training.noisy import fit_noisily
from fedsim.training.optimiser import Batch, Losses


class SingleModel(ReadoutMethod[SettingsT]):
    """Its tensors are those of the `adapter` and those of the `readout`.

    What a site is sent under `earlier` only serves its loss.
    """

    frozen_blocks, adds_up = 1, True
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
        backbone, trained = lesson.backbone, model_in(lesson.start())
        losses = self._losses(turn, backbone, lesson.start(), self._readout.loss(lesson.cases))

        def validation_loss(held: Cases) -> float:
            loss, logits = self._readout.loss(held), partial(self._logits, backbone, trained)
            totals = held.each(lambda f, own: loss(logits(f, turn.places), own) * len(own))
            return float(torch.stack([*totals]).sum()) / len(held)

        alone = self.sequential or self.pools
        return fit(Objective(trained, losses, validation_loss if alone else None), lesson)

    def train_privately(
        self, turn: Turn, backbone: Backbone, patients: Patients[Labelled], received: Tensors
    ) -> Tensors:
        settings, start = self.settings.train, moved(received, backbone.device)
        trained = moved(snapshot(received), backbone.device)
        told = self._readout.labels_like(turn.counts, turn.cases)
        losses = self._losses(turn, backbone, start, self._readout.loss(Cases(told, _no_images)))
        # From the run's seed, the patches that one patient loses would depend on those before.
        generator = torch.Generator().manual_seed(randbits(63))

        def loss(frozen: Frozen, targets: Tensor) -> Tensor:
            thinned = backbone.thinned(frozen, settings.patch_share, generator)
            return losses(trained, Batch(thinned, targets, 0.0))["loss"]

        fit_noisily(trained, loss, patients, turn.cases, settings, [*self.passes(turn)])
        return snapshot(trained)

    def reply_shapes(self, turn: Turn) -> Shapes:
        return shapes_of(self.untrained(turn.scope.classes))

    def absorb(self, earlier: Sequence[Contribution], new: Contribution) -> list[Contribution]:
        return into_own(earlier, new)

    def summarise(self, contribution: Contribution) -> dict[str, Any]:
        return parameter_counts(section("adapter", contribution.tensors))

    def assemble(self, contributions: Sequence[Contribution], grid: Sequence[Candidate]) -> Tensors:
        return model_in(newest(contributions).tensors) | grid_tensors(grid)

    def predictor(self, backbone: Backbone, model: Model) -> Predictor:
        tensors = moved(model.tensors, backbone.device)
        deltas, readout = self.deltas(tensors), section("readout", tensors)

        def predict(frozen: Frozen) -> Prediction:
            logits = self._readout.logits(readout, backbone, frozen, deltas)
            return Prediction(self.tempered(logits, tensors), deltas=deltas)

        return predict

    def _logits(
        self, backbone: Backbone, tensors: Tensors, frozen: Frozen, places: Tensor | None
    ) -> Tensor:
        readout = section("readout", tensors)
        return self._readout.logits(readout, backbone, frozen, self.deltas(tensors), places)

    def _losses(self, turn: Turn, backbone: Backbone, start: Tensors, loss: Loss) -> Losses[Frozen]:
        places, logits = turn.places, partial(self._logits, backbone)

        def losses(parameters: Tensors, batch: Batch[Frozen]) -> Tensors:
            now, before = (partial(logits, each, batch.inputs) for each in (parameters, start))
            task = self._readout.site_loss(loss, now, before, batch.targets, places)
            terms = self.penalties(parameters, start)
            return {"loss": sum(terms.values(), task), **terms}

        return losses


def model_in(tensors: Tensors) -> Tensors:
    return {k: v for k, v in tensors.items() if k.startswith(("adapter.", "readout."))}


def _no_images(_indices: list[int]) -> Frozen:
    raise LookupError("these labels only stand for the counts that the site has told")
