"""A backbone's files, in a folder or on the Hugging Face hub."""

import json
import pickle
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import huggingface_hub
import timm
import torch
from huggingface_hub import errors as hub
from safetensors.torch import load_file

from fedsim import plugins
from fedsim.errors import InputError
from fedsim.fingerprints import file_fingerprint, fingerprint
from fedsim.tensors import Tensors
from fedsim.text import read_text

TIMM_VITS = ["vision_transformer", "vision_transformer_hybrid", "deit", "eva", "beit"]
TIMM_CNNS = ["resnet", "convnext", "vgg"]
"""The modules of timm whose models can be backbones."""
_TRANSFORMERS = (
    *("vit", "vit_mae", "dinov2", "dinov2_with_registers", "dinov3_vit"),
    *("clip", "clip_vision_model"),
)

_CONFIG, _CLIP_CONFIG, _INDEX = "config.json", "open_clip_config.json", ".index.json"
_FORMATS = (
    (_CONFIG, "model.safetensors"),
    (_CONFIG, f"model.safetensors{_INDEX}"),
    (_CLIP_CONFIG, "open_clip_model.safetensors"),
    (_CONFIG, "pytorch_model.bin"),
    (_CONFIG, f"pytorch_model.bin{_INDEX}"),
    (_CLIP_CONFIG, "open_clip_pytorch_model.bin"),
)
"""The first that a model has is read, so that all sites read the same."""
_SUFFIXES = (".safetensors", ".bin", ".pth", ".pt")
_FOLDER_ADVICE = "a folder that holds the model's config.json and its weights"


@dataclass(frozen=True)
class Checkpoint:
    """`config` is its library's own file; `processor` is transformers' image settings."""

    name: str
    library: Literal["timm", "transformers", "open_clip"]
    config: dict[str, Any]
    processor: dict[str, Any]
    weights: list[Path]

    @property
    def config_file(self) -> str:
        return _CLIP_CONFIG if self.library == "open_clip" else _CONFIG

    @property
    def timm_input(self) -> dict[str, Any]:
        """What timm says of the input. Its early files say it at their top level."""
        return dict(self.config.get("pretrained_cfg", self.config))

    def fingerprint(self) -> str:
        return fingerprint(*map(file_fingerprint, self.weights), self.config, self.processor)

    def read(self) -> Tensors:
        return {name: each for file in self.weights for name, each in _tensors(file).items()}


def find_checkpoint(name: str) -> Checkpoint:
    """`name` is a folder, a timm model's name, a hub repository or a plug-in."""
    if plugins.is_plugin(name):  # It has no files that fedsim reads, but must be installed.
        return Checkpoint(
            name, "timm", {"code": plugins.code_fingerprint("backbone", name)}, {}, []
        )
    source = _Folder(Path(name)) if Path(name).is_dir() else _Hub(_repository(name))
    found = {_CONFIG: source.find(_CONFIG)}
    refusal = None
    for config_file, weights_file in (*_FORMATS, *source.others()):
        if config_file not in found:
            found[config_file] = source.find(config_file)
        if (path := found[config_file]) is None:
            continue
        config = _read_json(path)
        if config_file == _CONFIG and (kind := _unknown_kind(config)):
            refusal = unsupported(name, kind)  # Before its weights are downloaded.
        elif weights := source.find(weights_file):
            files = _shards(source, weights) if weights_file.endswith(_INDEX) else [weights]
            if config_file == _CLIP_CONFIG:
                return Checkpoint(name, "open_clip", config, {}, files)
            if "architecture" in config:
                return Checkpoint(name, "timm", config, {}, files)
            processor = _read_json(source.need("preprocessor_config.json"))
            return Checkpoint(name, "transformers", config, processor, files)
    if found.get(_CLIP_CONFIG):
        raise source.lacks("open_clip_model.safetensors or open_clip_pytorch_model.bin")
    lacking = "model.safetensors or pytorch_model.bin" if found[_CONFIG] else _CONFIG
    raise refusal or source.lacks(lacking)


def unsupported(name: str, what: str) -> InputError:
    return InputError(
        f"fedsim cannot adapt the backbone '{name}' ({what}). Set backbone.name to a ViT, DINO, "
        "CLIP, MAE, EVA or BEiT, or to a ResNet, ConvNeXt or VGG of timm, such as "
        "facebook/dinov2-small or resnet50.a1_in1k."
    )


def _unknown_kind(config: dict[str, Any]) -> str | None:
    if "architecture" in config:
        kind = str(config["architecture"])
        known = timm.models.is_model_in_modules(kind, TIMM_VITS + TIMM_CNNS)
        return None if known else f"timm's {kind}"
    if "model_type" not in config:
        return "its config.json names no architecture"
    return (
        None if config["model_type"] in _TRANSFORMERS else f"transformers' {config['model_type']}"
    )


def _repository(name: str) -> str:
    name = name.removeprefix("hf-hub:")
    if name.count("/") == 1 and name[0].isalnum():
        return name
    if not timm.is_model(name):
        if (offered := plugins.PREFIX + name) in plugins.installed("backbone"):
            raise InputError(f"There is no backbone '{name}'. Did you mean '{offered}'?")
        raise InputError(
            f"The backbone '{name}' is neither a folder nor a timm model. Set backbone.name to a "
            f"timm model, a hub name such as facebook/dinov2-small, or {_FOLDER_ADVICE}."
        )
    try:
        pretrained = timm.get_pretrained_cfg(name)
    except RuntimeError as error:
        raise InputError(f"The backbone '{name}' is unknown to timm: {error}") from error
    if pretrained is None or not pretrained.hf_hub_id:
        raise InputError(
            f"timm has no pretrained weights for '{name}'. "
            f"Set backbone.name to another model, or to {_FOLDER_ADVICE}."
        )
    return pretrained.hf_hub_id


class _Source(ABC):
    @abstractmethod
    def find(self, file: str) -> Path | None: ...

    @abstractmethod
    def lacks(self, file: str) -> InputError: ...

    def others(self) -> Iterator[tuple[str, str]]:
        """Further `_FORMATS`."""
        yield from ()

    def need(self, file: str) -> Path:
        if (path := self.find(file)) is None:
            raise self.lacks(file)
        return path


class _Folder(_Source):
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def find(self, file: str) -> Path | None:
        return self._folder / file if (self._folder / file).is_file() else None

    def lacks(self, file: str) -> InputError:
        return InputError(
            f"The weights folder {self._folder} has no {file}. Copy it there from the model's page."
        )

    def others(self) -> Iterator[tuple[str, str]]:
        """A sole file of weights may have any name."""
        files = [each.name for each in self._folder.iterdir() if each.suffix in _SUFFIXES]
        if len(files) == 1:
            yield from ((config, files[0]) for config in (_CLIP_CONFIG, _CONFIG))


class _Hub(_Source):
    def __init__(self, repository: str) -> None:
        self._name, self._failure = repository, list[tuple[str, Exception]]()

    def find(self, file: str) -> Path | None:
        try:
            # The cache also knows which files a model lacks, so a later run makes no connection.
            cached = huggingface_hub.try_to_load_from_cache(self._name, file)
            if cached is None and not self._failure:
                return Path(huggingface_hub.hf_hub_download(self._name, file))
            return Path(cached) if isinstance(cached, str) else None
        except hub.RemoteEntryNotFoundError:
            return None
        except Exception as error:  # The hub client lets through the errors of several libraries.
            self._failure.append((file, error))
            return None

    def lacks(self, file: str) -> InputError:
        name, instead = self._name, f"set backbone.name to {_FOLDER_ADVICE}"
        if not self._failure:
            return InputError(f"The model '{name}' on the hub has no {file}. Choose another.")
        file, error = self._failure[0]
        if isinstance(error, hub.GatedRepoError):
            return InputError(
                f"The backbone '{name}' is gated. Ask for access at https://huggingface.co/{name}, "
                f"then run 'hf auth login' or set HF_TOKEN. Or {instead}."
            )
        if isinstance(error, hub.RepositoryNotFoundError):
            return InputError(
                f"The Hugging Face hub shows no model '{name}'. Check the name. For a private "
                f"model, run 'hf auth login' or set HF_TOKEN. Or {instead}."
            )
        return InputError(
            f"Cannot download {file} of the backbone '{name}' ({type(error).__name__}). Check "
            f"the name and the connection, and for a gated model your HF_TOKEN. Or {instead}."
        )


def _shards(source: _Source, index: Path) -> list[Path]:
    places = _read_json(index).get("weight_map")
    files = sorted({*map(str, places.values())}) if isinstance(places, dict) else []
    if not files or any(Path(file).name != file for file in files):
        raise InputError(f"{index} does not list files that lie beside it. Download it again.")
    return [*map(source.need, files)]


def _tensors(file: Path) -> Tensors:
    if file.suffix == ".safetensors":
        return load_file(file)
    try:
        stored = torch.load(file, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, EOFError) as error:
        raise InputError(
            f"{file} is damaged, or holds more than tensors, and fedsim runs no code from a file. "
            "Download it again, or have its authors' code save the weights as model.safetensors."
        ) from error
    for wrapper in ("state_dict", "model"):  # As a training script saves them.
        stored = stored.get(wrapper, stored)
    return {name.removeprefix("module."): each for name, each in stored.items()}


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(read_text(path)))
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is not a JSON object. Download it again.") from error
