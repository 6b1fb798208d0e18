"""DCRM-ViT's parameter synthesiser (PSN): a small hypernetwork on an image's frozen embedding e.

    output = up(ReLU(down(norm(e)) + shift))

`shift` carries the domain's weights p into it, where there are several domains.
"""

import math
from collections.abc import Sequence

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import layer_norm, linear

from fedsim.settings.sections import Idle, Section, idle_if
from fedsim.tensors import Tensors, uniform


class SynthesiserSettings(Section):
    enabled: bool = False
    bottleneck: int = Field(120, ge=1, le=4096)

    def idle_keys(self) -> Idle:
        return idle_if(not self.enabled, "synthesiser.enabled is false", "bottleneck")


def new_synthesiser(
    features: int, output: Sequence[int], settings: SynthesiserSettings, generator: torch.Generator
) -> Tensors:
    """One that answers 0, in the shape `output`, for every image."""
    return {
        "down": uniform((settings.bottleneck, features), features, generator),
        "shift": torch.zeros(settings.bottleneck),
        "up": torch.zeros(*output, settings.bottleneck),
    }


def synthesise(synthesiser: Tensors, embedding: Tensor, shift: Tensor | float = 0.0) -> Tensor:
    """[n, *output] from embeddings [n, features]."""
    normed = layer_norm(embedding, embedding.shape[1:])
    hidden = (linear(normed, synthesiser["down"], synthesiser["shift"]) + shift).relu()
    up = synthesiser["up"]
    # Adam moves every weight alike, so without the root a wider bottleneck would jump further.
    return (hidden @ up.flatten(0, -2).T).view(-1, *up.shape[:-1]) / math.sqrt(up.shape[-1])
