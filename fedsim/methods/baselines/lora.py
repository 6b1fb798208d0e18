"""What the plain baselines share: one LoRA of fixed rank on the top, under one readout.

It sits where `routed`'s adapters do, and trains with the same optimiser and class weights. A site
teaches only its own classes.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, TypeVar

import torch
from pydantic import Field
from torch import Tensor

from fedsim.adapters.rank_masked import AdapterSettings, adapter_deltas, new_adapter
from fedsim.backbone.blocks import BlockDelta
from fedsim.backbone.cases import Cases
from fedsim.backbone.vit import Backbone, Frozen
from fedsim.methods.base import (
    Candidate,
    Contribution,
    Method,
    Model,
    Prediction,
    Predictor,
    RoundResult,
    Turn,
    grid_tensors,
)
from fedsim.protocol import BackboneShape
from fedsim.settings.sections import Section, Settings
from fedsim.tasks.readouts import readout_for
from fedsim.tensors import Shapes, Tensors, moved, prefixed, section, shapes_of, snapshot
from fedsim.training.optimiser import Best, Optimiser


class LoraSection(Section):
    rank: int = Field(8, ge=1, le=1024)
    scale: float = Field(1.0, gt=0)


class LoraSettings(Settings):
    lora: LoraSection = LoraSection()


LoraT = TypeVar("LoraT", bound=LoraSettings)


class LoraMethod(Method[LoraT]):
    """Its tensors are `adapter.A`, `adapter.B` and those of the `readout`."""

    tuned_settings: ClassVar[Mapping[str, Any]] = {"train.patch_share": 0.5}

    def __init__(self, settings: LoraT, shape: BackboneShape) -> None:
        super().__init__(settings, shape)
        rank, self._readout = settings.lora.rank, readout_for(settings, shape)
        self._adapter = AdapterSettings(min_rank=rank, max_rank=rank, scale=settings.lora.scale)

    @property
    def frozen_blocks(self) -> int | None:
        return 1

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

    def train(
        self,
        turn: Turn,
        backbone: Backbone,
        cases: Cases,
        validation: Cases,
        received: Tensors,
        state: Tensors,
    ) -> RoundResult:
        """A site that trains by itself ends with its best checkpoint on validation data."""
        start, trained = (moved(snapshot(received), backbone.device) for _ in range(2))
        optimiser, best = Optimiser(trained, self.settings.train, state), Best(state)
        loss, figures = self._readout.loss(cases), {}
        generator = self.generator(turn.site, turn.stage, turn.round)

        def objective(frozen: Frozen, targets: Tensor, _progress: float) -> Tensors:
            frozen = backbone.thinned(frozen, self.settings.train.patch_share, generator)
            now, before = (partial(self._logits, t, backbone, frozen) for t in (trained, start))
            task = self._readout.site_loss(loss, now, before, targets, turn.places)
            terms = self.penalties(trained, start)
            return {"loss": sum(terms.values(), task), **terms}

        for epoch in self.epochs_of(turn):
            figures = optimiser.run_epoch(cases, objective, epoch, generator)
            if self.sequential:
                losses = list(self._losses(trained, backbone, validation, turn.places))
                figures |= best.offer(trained, sum(losses) if losses else None)
        reply = best.tensors if self.sequential and self.is_last(turn) else trained
        return RoundResult(snapshot(reply), figures, optimiser.state() | best.state())

    def epochs_of(self, turn: Turn) -> range:
        return self.settings.train.epochs_of(turn.round)

    def reply_shapes(self, turn: Turn) -> Shapes:
        return shapes_of(self.untrained(turn.scope.classes))

    def summarise(self, contribution: Contribution) -> dict[str, Any]:
        count = sum(each.numel() for each in section("adapter", contribution.tensors).values())
        return {"trainable_parameters": count, "active_parameters": count}

    def candidates(self) -> list[Candidate]:
        return [{"temperature": value} for value in self._readout.temperatures()]

    def assemble(self, contributions: Sequence[Contribution], grid: Sequence[Candidate]) -> Tensors:
        return contributions[-1].tensors | grid_tensors(grid)

    def predictor(self, backbone: Backbone, model: Model) -> Predictor:
        tensors = moved(model.tensors, backbone.device)
        deltas, readout = self.deltas(tensors), section("readout", tensors)

        def predict(frozen: Frozen) -> Prediction:
            logits = self._readout.logits(readout, backbone, frozen, deltas)
            answers = [(logits / heat).softmax(1) for heat in tensors["grid.temperature"]]
            return Prediction(torch.stack(answers), deltas=deltas)

        return predict

    def _logits(
        self, tensors: Tensors, backbone: Backbone, frozen: Frozen, places: Tensor | None
    ) -> Tensor:
        readout = section("readout", tensors)
        return self._readout.logits(readout, backbone, frozen, self.deltas(tensors), places)

    @torch.no_grad()
    def _losses(
        self, tensors: Tensors, backbone: Backbone, cases: Cases, places: Tensor
    ) -> Iterator[float]:
        """Each batch's part of the mean loss."""
        if not len(cases):
            return
        loss = self._readout.loss(cases)
        for frozen, targets in cases.batches(self.settings.train.batch_size):
            logits = self._logits(tensors, backbone, frozen, places)
            yield float(loss(logits, targets)) * len(targets) / len(cases)
