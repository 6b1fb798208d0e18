"""A pretrained open_clip model: the space that zero-shot classification happens in."""

import hashlib
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import constants as hub
from torch import Tensor
from torch.nn.functional import normalize

from fedsim.errors import InputError
from fedsim.protocol import ClipShape
from fedsim.settings.sections import ZeroShotSettings

_ADVICE = (
    "Set zero_shot.model to an open_clip name such as ViT-B-32, with zero_shot.weights a tag such "
    "as laion2b_s34b_b79k or a checkpoint file; or to hf-hub:NAME; or to a folder that holds "
    "open_clip_config.json and the weights."
)


class Clip:
    def __init__(
        self, settings: ZeroShotSettings, device: torch.device, checkpoint: Path | None = None
    ) -> None:
        """`checkpoint` is a copy of the weights that `settings` name, to be read in their place."""
        import open_clip  # Takes seconds.
        from open_clip.transformer import QuickGELU

        name = str(settings.model)
        self._name = f"local-dir:{name}" if Path(name).is_dir() else name
        weights = str(checkpoint) if checkpoint else settings.weights
        if weights and self._name.startswith(("local-dir:", "hf-hub:")):
            raise InputError(
                f"The CLIP model '{name}' brings its own weights, so '{weights}' would "
                f"not be read. {_ADVICE}"
            )
        tag = _tag(settings)
        create = partial(
            open_clip.create_model,
            self._name,
            weights,
            force_quick_gelu=settings.version > 1 and tag.get("quick_gelu", False),
            force_preprocess_cfg={key: tag[key] for key in ("mean", "std") if key in tag},
            require_pretrained=True,
        )
        logging.disable(logging.ERROR)  # open_clip logs each failure, and then raises it too.
        try:
            model = _cache_first(create)
        except Exception as error:  # It lets through the errors of several libraries.
            raise InputError(
                f"The CLIP model '{name}' cannot be loaded with pretrained weights "
                f"({_cause(error)}). {_ADVICE}"
            ) from error
        finally:
            logging.disable(logging.NOTSET)
        digest = hashlib.sha256()
        for tensor in model.state_dict().values():
            digest.update(tensor.numpy().tobytes())
        self._model, self._device = model.eval().requires_grad_(False).to(device), device
        preparation = open_clip.get_model_preprocess_cfg(model)
        self.size = int(torch.tensor(preparation["size"]).max())
        self._mean, self._std = (
            torch.tensor(preparation[key], device=device).view(3, 1, 1) for key in ("mean", "std")
        )
        if settings.version > 1:
            quick = any(isinstance(layer, QuickGELU) for layer in model.modules())
            digest.update(repr([quick, self._mean.tolist(), self._std.tolist()]).encode())
        width = self.embed_images(torch.zeros(1, 3, self.size, self.size)).shape[1]
        self.shape = ClipShape(weights=digest.hexdigest(), width=width)

    @property
    def logit_scale(self) -> float:
        return float(self._model.logit_scale.exp())

    def embed_images(self, images: Tensor) -> Tensor:
        """Unit vectors, for RGB images [n, 3, size, size] from 0 to 1."""
        normalised = (images.to(self._device) - self._mean) / self._std
        return normalize(self._model.encode_image(normalised), dim=1)

    def embed_texts(self, texts: Sequence[str]) -> Tensor:
        import open_clip

        try:
            tokenizer = _cache_first(partial(open_clip.get_tokenizer, self._name))
        except Exception as error:  # Some are downloaded apart from the weights.
            raise InputError(
                f"The tokenizer of the CLIP model '{self._name}' cannot be loaded "
                f"({_cause(error)}). This model's needs the package transformers, and its files "
                "from the Hugging Face hub or in the model's folder."
            ) from error
        tokens = tokenizer(list(texts))
        if len(tokens.unique(dim=0)) < len(texts):
            raise InputError(
                "Two prompts are the same to CLIP, which reads only the first "
                f"{tokens.shape[1]} tokens and may ignore capitals. Shorten or reword them."
            )
        return normalize(self._model.encode_text(tokens.to(self._device)), dim=1)


def exact_name(settings: ZeroShotSettings) -> str:
    """`settings.model`, such that it gives the same activation with a file in place of the tag."""
    import open_clip

    name = str(settings.model)
    quick = _tag(settings).get("quick_gelu") and settings.version > 1
    twin = f"{name.replace('/', '-')}-quickgelu"
    return twin if quick and twin in open_clip.list_models() else name


def _tag(settings: ZeroShotSettings) -> dict[str, Any]:
    """A tag knows the activation and the colours that its weights were trained with."""
    import open_clip

    name = str(settings.model).replace("/", "-")
    return dict(open_clip.get_pretrained_cfg(name, settings.weights or ""))


def _cache_first(load: Callable[[], Any]) -> Any:
    """open_clip asks the hub about every file, cached or not, unless the hub is switched off."""
    before, hub.HF_HUB_OFFLINE = hub.HF_HUB_OFFLINE, True
    try:
        with suppress(Exception):  # If no file is missing, it comes again below.
            return load()
    finally:
        hub.HF_HUB_OFFLINE = before
    return load()


def _cause(error: Exception) -> str:
    return " ".join(str(error).split())[:200]
