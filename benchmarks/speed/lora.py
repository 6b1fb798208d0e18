"""The baseline: PEFT's LoRA on a timm ViT, under a linear classifier."""

import copy
from collections.abc import Iterable

import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from fedsim.backbone.vit import Backbone

# The usual rates for LoRA on a ViT, and for a new linear layer.
_RATES = (5e-4, 2e-3)


class Lora(nn.Module):
    def __init__(self, backbone: Backbone, blocks: Iterable[int], rank: int, classes: int) -> None:
        super().__init__()
        layers = [f"blocks.{block}.attn.{name}" for block in blocks for name in ("qkv", "proj")]
        config = LoraConfig(r=rank, lora_alpha=rank, target_modules=layers)
        self.vit = inject_adapter_in_model(config, copy.deepcopy(backbone.vit))
        self.head = nn.Linear(backbone.shape.width, classes)
        self._mean, self._std = backbone.mean, backbone.std

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.head(self.vit((images - self._mean) / self._std))
        return logits

    def optimiser(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(
            {"params": [p for p in part.parameters() if p.requires_grad], "lr": rate}
            for part, rate in zip((self.vit, self.head), _RATES, strict=True)
        )

    def step(
        self, adam: torch.optim.Optimizer, images: Tensor, labels: Tensor, weights: Tensor | None
    ) -> None:
        adam.zero_grad()
        cross_entropy(self(images), labels, weights).backward()
        nn.utils.clip_grad_norm_(self.parameters(), 1.0)
        adam.step()
