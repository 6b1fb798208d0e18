"""The plain baselines: one LoRA of fixed rank on the top, under one readout.

It sits where `routed`'s adapters do.
"""

from collections.abc import Sequence
from typing import ClassVar, TypeVar

import torch
from pydantic import Field

from fedsim.adapters.rank_masked import AdapterSettings, adapter_deltas, new_adapter
from fedsim.backbone import BlockDelta
from fedsim.methods.base import (
    Contribution,
    Returns,
    Turn,
    newest,
)
from fedsim.methods.baselines.single import SingleModel
from fedsim.methods.trained import grown
from fedsim.protocol import BackboneShape
from fedsim.settings.sections import Section, Settings
from fedsim.tensors import Tensors, section


class LoraSection(Section):
    rank: int = Field(8, ge=1, le=1024)
    scale: float = Field(1.0, gt=0)


class LoraSettings(Settings):
    lora: LoraSection = LoraSection()


LoraT = TypeVar("LoraT", bound=LoraSettings)


class LoraMethod(SingleModel[LoraT]):
    settings_type: ClassVar[type[Settings]] = LoraSettings

    def __init__(self, settings: LoraT, shape: BackboneShape) -> None:
        super().__init__(settings, shape)
        rank = settings.lora.rank
        self._adapter = AdapterSettings(min_rank=rank, max_rank=rank, scale=settings.lora.scale)

    def new_adapter(self) -> Tensors:
        adapter = new_adapter(self.shape, self._adapter, self.generator("adapter"))
        return {name: adapter[name] for name in "AB"}

    def deltas(self, tensors: Tensors) -> list[BlockDelta]:
        adapter = section("adapter", tensors)
        all_on = adapter["B"].new_ones(adapter["B"].shape[:3])
        return adapter_deltas(adapter | {"scores": all_on}, self._adapter)


class Finetune(LoraMethod[LoraT]):
    """The one model is carried from site to site. Nothing guards against forgetting."""

    def send(self, turn: Turn, earlier: Sequence[Contribution], returned: Tensors) -> Tensors:
        carried = newest(earlier).tensors if earlier else {}
        return returned or grown(carried, self.untrained(turn.scope.classes))


class FedAvg(LoraMethod[LoraT]):
    """McMahan et al., 2017: all sites train, and Flower averages by their cases.

    As is usual, the two factors are averaged apart. Each site keeps its own optimiser's moments.
    """

    sequential, joint, sums = False, True, True
    tuned_settings = LoraMethod.tuned_settings | {"train.learning_rate": 4e-3}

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
