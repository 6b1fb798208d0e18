"""The baseline: PEFT's LoRA on a timm ViT, under a linear classifier, with fedsim's own tricks.

Those are bfloat16 where fedsim would use it, fused attention and AdamW, and patch dropout.
"""

import copy
from collections.abc import Iterable

import torch
from peft import LoraConfig, inject_adapter_in_model
from timm.layers import PatchDropout
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from fedsim.backbone.vit import VitBackbone

# The usual rates for LoRA on a ViT, and for a new linear layer.
_RATES = (5e-4, 2e-3)


class Lora(nn.Module):
    def __init__(
        self,
        backbone: VitBackbone,
        blocks: Iterable[int],
        rank: int,
        classes: int,
        patch_share: float = 1.0,
    ) -> None:
        super().__init__()
        layers = [f"blocks.{block}.attn.{name}" for block in blocks for name in ("qkv", "proj")]
        config = LoraConfig(r=rank, lora_alpha=rank, target_modules=layers)
        vit = copy.deepcopy(backbone.vit)
        vit.patch_drop = PatchDropout(1 - patch_share, vit.num_prefix_tokens)
        self.vit = inject_adapter_in_model(config, vit)
        self.head = nn.Linear(backbone.shape.width, classes)
        self._mean, self._std, self._bfloat16 = backbone.mean, backbone.std, backbone.in_bfloat16
        self.to(backbone.device)

    def forward(self, images: Tensor) -> Tensor:
        """For values from 0 to 1."""
        with torch.autocast(images.device.type, torch.bfloat16, enabled=self._bfloat16):
            logits: Tensor = self.head(self.vit((images - self._mean) / self._std))
        return logits.float()

    def optimiser(self) -> torch.optim.Optimizer:
        groups = [
            {"params": [p for p in part.parameters() if p.requires_grad], "lr": rate}
            for part, rate in zip((self.vit, self.head), _RATES, strict=True)
        ]
        return torch.optim.AdamW(groups, fused=True)

    def step(
        self, adam: torch.optim.Optimizer, images: Tensor, labels: Tensor, weights: Tensor | None
    ) -> None:
        adam.zero_grad()
        cross_entropy(self(images), labels, weights).backward()
        nn.utils.clip_grad_norm_([p for group in adam.param_groups for p in group["params"]], 1.0)
        adam.step()
