"""DK-DDIL's fusion (MKI), which the server applies before each round of a later site:

    B <- alpha_e * B + (1 - alpha_e) * mean(B of the earlier sites)

The paper's prose says that alpha decays. Its equation and code make it rise from 0.1, so that
inheritance is strongest first, and we follow those.
"""

import math
from collections.abc import Sequence
from typing import Literal

import torch
from pydantic import Field

from fedsim.settings.sections import Idle, Section, idle_if
from fedsim.tensors import Tensors
from fedsim.training.optimiser import cosine_decay


class FusionSettings(Section):
    enabled: bool = True
    schedule: Literal["cosine", "linear", "exponential", "step"] = "cosine"
    alpha_init: float = Field(0.1, ge=0, le=1)
    # The paper's B is the input side; the authors' code fuses the output side.
    factor: Literal["input", "output"] = "input"
    warm_start: bool = False
    """Ours: begin from all that the site before left, in place of the common draw."""

    def idle_keys(self) -> Idle:
        idle = idle_if(self.alpha_init == 0.5, "at fusion.alpha_init 0.5 alpha stays", "schedule")
        parts = ("schedule", "alpha_init", "factor")
        return idle | idle_if(not self.enabled, "fusion.enabled is false", *parts)


def fusion_alpha(epoch: int, epochs: int, settings: FusionSettings) -> float:
    """alpha_e = alpha_final + (alpha_init - alpha_final) * decay(e / E), for e from 0.

    The paper gives only the cosine. The other three also fall from 1 at e = 0 to 0 at e = E.
    """
    progress = epoch / epochs
    decay = {
        "cosine": cosine_decay(progress),
        "linear": 1 - progress,
        "exponential": (math.exp(-5 * progress) - math.exp(-5)) / (1 - math.exp(-5)),
        "step": 1 - min(3 * epoch // epochs, 2) / 2,
    }[settings.schedule]
    alpha_final = 1 - settings.alpha_init
    return alpha_final + (settings.alpha_init - alpha_final) * decay


def fuse(
    adapter: Tensors, earlier: Sequence[Tensors], alpha: float, settings: FusionSettings
) -> Tensors:
    """`adapter` with one factor pulled towards the earlier sites' mean. The rest is left alone."""
    if not (settings.enabled and earlier):
        return adapter
    name = "B" if settings.factor == "input" else "A"
    inherited = torch.stack([other[name] for other in earlier]).mean(0)
    return adapter | {name: alpha * adapter[name] + (1 - alpha) * inherited}
