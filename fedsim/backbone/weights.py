"""A backbone's files, in a folder or on the Hugging Face hub, and what they say of its input."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import huggingface_hub
import timm
from timm.models.vision_transformer import VisionTransformer

from fedsim.errors import InputError
from fedsim.fingerprints import file_fingerprint, fingerprint
from fedsim.text import read_text

Colours = tuple[list[float], list[float]]

_FOLDER_ADVICE = "a folder that holds config.json and model.safetensors"


@dataclass(frozen=True)
class Checkpoint:
    """`config` is timm's or transformers' config.json; `processor` the latter's image settings."""

    name: str
    config: dict[str, Any]
    processor: dict[str, Any]
    weights: Path

    @property
    def from_timm(self) -> bool:
        return "architecture" in self.config

    @property
    def timm_input(self) -> dict[str, Any]:
        """What timm says of the input. Its early files say it at their top level."""
        return dict(self.config.get("pretrained_cfg", self.config))

    def fingerprint(self) -> str:
        return fingerprint(file_fingerprint(self.weights), self.config, self.processor)


def find_checkpoint(name: str) -> Checkpoint:
    """`name` is a folder, a timm model's name or a hub repository."""
    source = Path(name) if Path(name).is_dir() else _repository(name)
    config = _read_json(_fetch(source, "config.json"))
    if "architecture" in config:
        processor = {}
    elif config.get("model_type") in ("vit", "dinov2"):
        processor = _read_json(_fetch(source, "preprocessor_config.json"))
    else:
        raise not_a_vit(name)
    return Checkpoint(name, config, processor, _fetch(source, "model.safetensors"))


def not_a_vit(name: str) -> InputError:
    return InputError(
        f"The backbone '{name}' is not a plain ViT. Set backbone.name to one, "
        "such as facebook/dinov2-small or vit_small_patch16_224."
    )


def _repository(name: str) -> str:
    if name.count("/") == 1 and name[0].isalnum():
        return name
    if not timm.is_model(name):
        raise InputError(
            f"The backbone '{name}' is neither a folder nor a timm model. Set backbone.name to a "
            f"timm ViT, a hub name such as facebook/dinov2-small, or {_FOLDER_ADVICE}."
        )
    try:
        pretrained = timm.get_pretrained_cfg(name)
    except RuntimeError as error:
        raise InputError(f"The backbone '{name}' is unknown to timm: {error}") from error
    if pretrained is None or not pretrained.hf_hub_id:
        raise InputError(
            f"timm has no pretrained weights for '{name}'. "
            f"Set backbone.name to another ViT, or to {_FOLDER_ADVICE}."
        )
    return pretrained.hf_hub_id


def _fetch(source: Path | str, file: str) -> Path:
    if isinstance(source, Path):
        if not (source / file).is_file():
            raise InputError(
                f"The weights folder {source} has no {file}. Copy it there from the model's page."
            )
        return source / file
    try:
        # Look on disk first: once the weights are here, a run makes no connection at all.
        cached = huggingface_hub.try_to_load_from_cache(source, file)
        return Path(
            cached if isinstance(cached, str) else huggingface_hub.hf_hub_download(source, file)
        )
    except Exception as error:  # The hub client lets through the errors of several libraries.
        raise InputError(
            f"Cannot download {file} of the backbone '{source}' ({type(error).__name__}). Check "
            f"the name and the connection, or set backbone.name to {_FOLDER_ADVICE}."
        ) from error


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(read_text(path)))
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is not a JSON object. Download it again.") from error


def normalisation(checkpoint: Checkpoint, vit: VisionTransformer, version: int) -> Colours:
    """The mean and deviation that its library takes from each channel, on a scale of 0 to 1.

    `version` is the setting `backbone.version`.
    """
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
