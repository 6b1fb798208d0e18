"""Learning without Forgetting (Li and Hoiem, 2016), on `finetune`'s model.

L = CE + weight * KD(the earlier classes' logits now, and as the site received them)
"""

from collections.abc import Sequence

import torch
from pydantic import Field

from fedsim.backbone import Backbone, Frozen, upload
from fedsim.methods.base import Contribution, Turn, newest
from fedsim.methods.baselines.lora import Finetune, LoraSettings
from fedsim.methods.baselines.parts import distilled
from fedsim.settings.sections import Section
from fedsim.tasks.readout import Loss
from fedsim.tensors import Tensors, prefixed, section
from fedsim.training.optimiser import Batch, Losses


class DistillationSettings(Section):
    weight: float = Field(1.0, ge=0)


class LwfSettings(LoraSettings):
    lwf: DistillationSettings = DistillationSettings()


class Lwf(Finetune[LwfSettings]):
    settings_type = LwfSettings

    def send(self, turn: Turn, earlier: Sequence[Contribution], returned: Tensors) -> Tensors:
        teacher = newest(earlier).tensors if earlier else {}
        return super().send(turn, earlier, returned) | prefixed("earlier", teacher)

    def _losses(self, turn: Turn, backbone: Backbone, start: Tensors, loss: Loss) -> Losses[Frozen]:
        if not (teacher := section("earlier", start)):
            return super()._losses(turn, backbone, start, loss)
        places = upload(turn.places, backbone.device)

        def losses(parameters: Tensors, batch: Batch[Frozen]) -> Tensors:
            now = self._logits(backbone, parameters, batch.inputs, None)
            with torch.no_grad():
                before = self._logits(backbone, teacher, batch.inputs, None)
            drift = distilled(now[:, : before.shape[1]], before)
            task = loss(now.index_select(1, places), batch.targets)
            return {"loss": task + self.settings.lwf.weight * drift, "distillation": drift}

        return losses
