"""FedProx (Li et al., 2020): FedAvg, with mu / 2 * |w - w_server|^2 added to each site's loss."""

import torch
from pydantic import Field

from fedsim.heads.decoder import DecoderSettings
from fedsim.methods.baselines.fedavg import FedAvg
from fedsim.methods.baselines.lora import LoraSettings
from fedsim.settings.sections import Section
from fedsim.tensors import Tensors


class ProximalSettings(Section):
    mu: float = Field(0.01, ge=0)


class FedProxSettings(LoraSettings):
    proximal: ProximalSettings = ProximalSettings()


class FedProx(FedAvg[FedProxSettings]):
    settings_type = FedProxSettings

    def penalties(self, trained: Tensors, received: Tensors) -> Tensors:
        squares = [(trained[name] - received[name]).square().sum() for name in sorted(trained)]
        return {"proximal": self.settings.proximal.mu / 2 * torch.stack(squares).sum()}


class FedProxMaskSettings(FedProxSettings):
    decoder: DecoderSettings = DecoderSettings()


class FedProxMasks(FedProx):
    settings_type = FedProxMaskSettings
