"""FedAvg and FedProx on one LoRA: all sites train, and Flower averages by their cases.

As is usual, the two factors are averaged apart. Each site keeps its own optimiser's moments.
"""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from pydantic import Field

from fedsim.methods.base import Contribution, Returns, Turn
from fedsim.methods.baselines.lora import LoraMethod, LoraSettings, LoraT
from fedsim.settings.sections import Section
from fedsim.tensors import Tensors


class FedAvg(LoraMethod[LoraT]):
    """McMahan et al., 2017."""

    sequential, joint = False, True
    tuned_settings: ClassVar[Mapping[str, Any]] = {
        **LoraMethod.tuned_settings,
        "train.learning_rate": 4e-3,
    }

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
