"""The plain baselines: one LoRA of fixed rank on the top, under one readout.

It sits where `routed`'s adapters do, and trains with the same optimiser and class weights. A site
teaches only its own classes.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar, TypeVar

import torch
from pydantic import Field
from torch import Tensor

from fedsim.adapters.rank_masked import AdapterSettings, adapter_deltas, new_adapter
from fedsim.backbone import Backbone, BlockDelta, Cases, Frozen
from fedsim.methods.base import (
    Candidate,
    Contribution,
    Model,
    Prediction,
    Predictor,
    Returns,
    Turn,
    grid_tensors,
    newest,
)
from fedsim.methods.trained import ReadoutMethod, grown, parameter_counts, tempered
from fedsim.protocol import BackboneShape
from fedsim.settings.sections import Section, Settings
from fedsim.tensors import Shapes, Tensors, moved, prefixed, section, shapes_of
from fedsim.training.loop import Lesson, Objective, RoundResult, fit
from fedsim.training.optimiser import Batch


class LoraSection(Section):
    rank: int = Field(8, ge=1, le=1024)
    scale: float = Field(1.0, gt=0)


class LoraSettings(Settings):
    lora: LoraSection = LoraSection()


LoraT = TypeVar("LoraT", bound=LoraSettings)


class LoraMethod(ReadoutMethod[LoraT]):
    """Its tensors are `adapter.A`, `adapter.B` and those of the `readout`."""

    settings_type = LoraSettings
    frozen_blocks = 1
    tuned_settings: ClassVar[dict[str, Any]] = {"train.patch_share": 0.5}

    def __init__(self, settings: LoraT, shape: BackboneShape) -> None:
        super().__init__(settings, shape)
        rank = settings.lora.rank
        self._adapter = AdapterSettings(min_rank=rank, max_rank=rank, scale=settings.lora.scale)

    def untrained(self, classes: Sequence[str]) -> Tensors:
        adapter = new_adapter(self.shape, self._adapter, self.generator("adapter"))
        factors = {f"adapter.{name}": adapter[name] for name in "AB"}
        return factors | prefixed("readout", self._readout.new(classes))

    def deltas(self, tensors: Tensors) -> list[BlockDelta]:
        adapter = section("adapter", tensors)
        all_on = adapter["B"].new_ones(adapter["B"].shape[:3])
        return adapter_deltas(adapter | {"scores": all_on}, self._adapter)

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

        return fit(Objective(trained, losses, validation_loss if self.sequential else None), lesson)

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


class Finetune(LoraMethod[LoraSettings]):
    """The one model is carried from site to site. Nothing guards against forgetting."""

    def send(self, turn: Turn, earlier: Sequence[Contribution], returned: Tensors) -> Tensors:
        carried = newest(earlier).tensors if earlier else {}
        return returned or grown(carried, self.untrained(turn.scope.classes))


class FedAvg(LoraMethod[LoraT]):
    """McMahan et al., 2017: all sites train, and Flower averages by their cases.

    As is usual, the two factors are averaged apart. Each site keeps its own optimiser's moments.
    """

    sequential, joint = False, True
    tuned_settings = LoraMethod.tuned_settings | {"train.learning_rate": 4e-3}

    def send(self, turn: Turn, earlier: Sequence[Contribution], returned: Tensors) -> Tensors:
        return returned or self.untrained(turn.scope.classes)

    def merge(
        self, returns: Returns, earlier: Sequence[Contribution], returned: Tensors
    ) -> Tensors:
        return returns.mean(returns.replies)


class ProximalSettings(Section):
    mu: float = Field(0.01, ge=0)


class FedProxSettings(LoraSettings):
    proximal: ProximalSettings = ProximalSettings()


class FedProx(FedAvg[FedProxSettings]):
    """Li et al., 2020: each site's loss gains mu / 2 * |w - w_server|^2."""

    settings_type = FedProxSettings

    def penalties(self, trained: Tensors, received: Tensors) -> Tensors:
        squares = [(trained[name] - received[name]).square().sum() for name in sorted(trained)]
        return {"proximal": self.settings.proximal.mu / 2 * torch.stack(squares).sum()}
