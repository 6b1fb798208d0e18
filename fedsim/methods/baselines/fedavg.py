"""FedAvg (McMahan et al., 2017) on one LoRA: all sites train, and Flower averages by their cases.

As is usual, the two factors are averaged apart. Each site keeps its own optimiser's moments.
"""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from fedsim.heads.decoder import DecoderSettings
from fedsim.methods.base import Contribution, Returns, Turn
from fedsim.methods.baselines.lora import LoraMethod, LoraSettings, LoraT
from fedsim.tensors import Tensors


class FedAvg(LoraMethod[LoraT]):
    settings_type = LoraSettings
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


class FedAvgMaskSettings(LoraSettings):
    decoder: DecoderSettings = DecoderSettings()


class FedAvgMasks(FedAvg[FedAvgMaskSettings]):
    settings_type = FedAvgMaskSettings
