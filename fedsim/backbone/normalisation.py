"""The mean and deviation that a checkpoint's library takes from an image, on a scale of 0 to 1."""

import math
from statistics import fmean
from typing import Any

from timm.models.vision_transformer import VisionTransformer

from fedsim.backbone.weights import Checkpoint
from fedsim.errors import InputError

Colours = tuple[list[float], list[float]]


def normalisation(checkpoint: Checkpoint, vit: VisionTransformer, version: int) -> Colours:
    """One of each for every channel. `version` is the setting `backbone.version`."""
    channels = vit.patch_embed.proj.in_channels
    if checkpoint.from_timm:
        own = checkpoint.timm_input if version > 1 else checkpoint.config.get("pretrained_cfg", {})
        usual: Any = vit.pretrained_cfg
        mean, std = ((usual | own)[key] for key in ("mean", "std"))
        scale = 1.0
    else:
        mean, std, scale = _of_processor(checkpoint.processor, version)
    try:
        means, deviations = ([x / scale for x in _spread(v, channels)] for v in (mean, std))
        if not (all(map(math.isfinite, means + deviations)) and min(deviations) > 0):
            raise ValueError
    except (TypeError, ValueError, ZeroDivisionError):
        file = "config.json" if checkpoint.from_timm else "preprocessor_config.json"
        raise InputError(
            f"The backbone '{checkpoint.name}' normalises by the mean {mean} and the deviation "
            f"{std}. In its {file}, make each one number or {channels}, the deviation above 0."
        ) from None
    return means, deviations


def _of_processor(processor: dict[str, Any], version: int) -> tuple[Any, Any, float]:
    """With the value that white has when they are applied."""
    mean, std = processor.get("image_mean"), processor.get("image_std")
    if version == 1 and mean and std:
        return mean, std, 1.0
    if not processor.get("do_normalize", True):
        mean, std = 0, 1
    factor = processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1
    return mean, std, round(255 * factor, 6)


def _spread(value: Any, channels: int) -> list[float]:
    values = list(value) if isinstance(value, list | tuple) else [value]
    if channels == 1:  # A grey model often keeps its parent's three. timm's loader averages them.
        return [fmean(values)]
    if len(values) not in (1, channels):
        raise ValueError
    return values * (channels // len(values))
