"""What a checkpoint says of its input: the mean and deviation of each channel."""

import math
from statistics import fmean
from typing import Any

from timm.data.constants import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from fedsim.backbone.base import Colours
from fedsim.backbone.loading.files import Checkpoint
from fedsim.errors import InputError


def normalisation(checkpoint: Checkpoint, network: Any, channels: int, version: int) -> Colours:
    """As its library takes them, on a scale of 0 to 1. `version` is `backbone.version`."""
    if channels not in (1, 3):
        raise InputError(
            f"The backbone '{checkpoint.name}' reads {channels} channels, and images have one or "
            "three. Set backbone.name to a model for grey or RGB images."
        )
    file, scale = checkpoint.config_file, 1.0
    if checkpoint.library == "transformers":
        file = "preprocessor_config.json"
        mean, std, scale = _of_processor(checkpoint.processor, version)
    elif checkpoint.library == "timm":
        own = checkpoint.timm_input if version > 1 else checkpoint.config.get("pretrained_cfg", {})
        mean, std = ((network.pretrained_cfg | own)[key] for key in ("mean", "std"))
    else:
        own = checkpoint.config.get("preprocess_cfg") or {}
        mean, std = own.get("mean") or OPENAI_CLIP_MEAN, own.get("std") or OPENAI_CLIP_STD
    try:
        means, deviations = ([x / scale for x in _spread(v, channels)] for v in (mean, std))
        if not (all(map(math.isfinite, means + deviations)) and min(deviations) > 0):
            raise ValueError
    except (TypeError, ValueError, ZeroDivisionError):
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
