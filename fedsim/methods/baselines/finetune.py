"""One LoRA and one readout, carried from site to site. Nothing guards against forgetting."""

from collections.abc import Sequence

from fedsim.heads.decoder import DecoderSettings
from fedsim.heads.readout import grown
from fedsim.methods.base import Contribution, Turn
from fedsim.methods.baselines.lora import LoraMethod, LoraSettings
from fedsim.tensors import Tensors


class Finetune(LoraMethod[LoraSettings]):
    settings_type = LoraSettings

    def send(self, turn: Turn, earlier: Sequence[Contribution], returned: Tensors) -> Tensors:
        carried = earlier[-1].tensors if earlier else {}
        return returned or grown(carried, self.untrained(turn.scope.classes))


class FinetuneMaskSettings(LoraSettings):
    decoder: DecoderSettings = DecoderSettings()


class FinetuneMasks(Finetune):
    settings_type = FinetuneMaskSettings
