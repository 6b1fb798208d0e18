"""Classify by text: the model's features, mapped into CLIP's space, against CLIP's prompts."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from fedsim.backbone.clip import Clip
from fedsim.errors import InputError
from fedsim.statistics.alignment import align
from fedsim.statistics.prototypes import cosine
from fedsim.tensors import moved, section
from sites.inference.trained import TrainedModel


class Prompts:
    def __init__(self, model: TrainedModel, texts: Sequence[str], clip: Path | None = None) -> None:
        """`clip` is the CLIP model's folder or checkpoint, if it is not where the run had it."""
        own, settings, device = model.manifest.clip, model.settings.zero_shot, model.backbone.device
        if own is None:
            raise InputError(
                "This model has no map into CLIP's space. Train one with zero_shot.model set, as "
                "in --set zero_shot.model=ViT-B-32 --set zero_shot.weights=laion2b_s34b_b79k."
            )
        self.texts = list(dict.fromkeys(text.strip() for text in texts))
        if len(self.texts) < 2 or not all(self.texts):
            raise InputError(
                "Give two or more different prompts, none of them empty, as in "
                "--prompt 'a benign mass' --prompt 'a malignant mass'."
            )
        if clip and not clip.exists():
            raise InputError(f"{clip} does not exist. Give --clip a folder or a checkpoint.")
        if clip and clip.is_dir():
            settings, clip = settings.model_copy(update={"model": str(clip), "weights": None}), None
        loaded = Clip(settings, device, checkpoint=clip)
        if loaded.shape.weights != own.fingerprint:
            raise InputError(
                f"This is another CLIP model than the run had as '{own.name}'. "
                "Give --clip the folder or checkpoint with those weights."
            )
        with torch.no_grad():
            self._embeddings, self._scale = loaded.embed_texts(self.texts), loaded.logit_scale
        self._alignment = moved(section("zero_shot", model.model.tensors), device)

    def probabilities(self, features: Tensor) -> Tensor:
        """[frames, texts]: CLIP's own softmax over the prompts. Nothing has calibrated it."""
        cosines = cosine(align(self._alignment, features), self._embeddings)
        return (self._scale * cosines).softmax(1).cpu()
