"""A second reference: all of the backbone's blocks, fine-tuned on the sites' pooled images.

What is trained is a change to each weight, so that weight decay pulls towards the pretrained ones.
The patch embedding stays as it is, which is the usual way to keep a ViT's training stable.
"""

import torch
from pydantic import Field

from fedsim.backbone import BlockDelta
from fedsim.methods.baselines.single import SingleModel
from fedsim.protocol import BackboneShape
from fedsim.settings.sections import Section, Settings
from fedsim.tensors import Tensors, numbered

_LAYERS = {"attn.qkv": (3, 1), "attn.proj": (1, 1), "mlp.fc1": (4, 1), "mlp.fc2": (1, 4)}
"""Outputs and inputs, as multiples of the width."""


def no_changes(shape: BackboneShape) -> Tensors:
    """Zeros for every linear layer and norm of the top, under its block's number."""
    d = shape.width
    shapes = {f"{norm}.{part}": [d] for norm in ("norm1", "norm2") for part in ("weight", "bias")}
    for name, (outputs, inputs) in _LAYERS.items():
        shapes |= {f"{name}.weight": [outputs * d, inputs * d], f"{name}.bias": [outputs * d]}
    blocks = range(shape.top_blocks)
    return {f"{n}.{name}": torch.zeros(size) for n in blocks for name, size in shapes.items()}


def changed_weights(tensors: Tensors) -> list[BlockDelta]:
    """From an `adapter` that began as `no_changes`."""
    return [BlockDelta(weights=block) for block in numbered("adapter", tensors)]


class FullSection(Section):
    rate_factor: float = Field(0.01, gt=0, le=1)
    layer_decay: float = Field(0.8, gt=0, le=1)


class FullSettings(Settings):
    full: FullSection = FullSection()


class PooledFull(SingleModel[FullSettings]):
    settings_type = FullSettings
    sequential, joint, pools = False, True, True
    tuned_settings = SingleModel.tuned_settings | {"backbone.top_blocks": "all"}

    def new_adapter(self) -> Tensors:
        return no_changes(self.shape)

    def deltas(self, tensors: Tensors) -> list[BlockDelta]:
        """Adam's steps do not depend on a gradient's size, so a factor here is one on the rate."""
        full, blocks = self.settings.full, numbered("adapter", tensors)
        factors = (full.rate_factor * full.layer_decay**n for n in reversed(range(len(blocks))))
        return [
            BlockDelta(weights={name: factor * change for name, change in block.items()})
            for block, factor in zip(blocks, factors, strict=True)
        ]
