"""An exported model on its backbone: a scan in, an answer out."""

import threading
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedsim.errors import InputError
from fedsim.export import Export
from fedsim.methods import build_method
from fedsim.methods.base import Prediction
from fedsim.model.backbone import BlockDelta, Frozen
from fedsim.model.device import choose_device, memory_errors
from fedsim.model.familiarity import THRESHOLD
from fedsim.model.loading import load_backbone
from sites.case import Case
from sites.geometry import Geometry
from sites.imaging import Scan
from sites.preprocessing import preprocess
from sites.reading import read_case


@dataclass(frozen=True, eq=False, kw_only=True)
class Answer:
    """What the task or the method does not give is None. Arrays have the scan's own shape."""

    features: Tensor
    """[2d] from the frozen backbone, if the model has a map into CLIP's space."""
    site_weights: dict[str, float] | None
    unfamiliar: bool | None
    label: str | None = None
    probabilities: dict[str, float] | None = None
    positive: bool | None = None
    """Whether the run's `positive` classes together reach the threshold that it chose."""
    mask: NDArray[np.uint8] | None = None
    """0, or 1 + the place of a structure among the model's classes."""
    structures: dict[str, int] | None = None
    """The pixels or voxels of each."""
    attention: NDArray[np.float32] | None = None
    """From 0 to 1, where 1 is the most."""


class TrainedModel:
    def __init__(self, export: Export, backbone: Path | None = None, device: str = "auto") -> None:
        """`backbone` is a folder with the weights, if they are not where the run had them."""
        self.manifest, self.model, self.settings = export.manifest, export.model, export.settings
        own, settings, target = self.manifest.backbone, self.settings, choose_device(device)
        name = _backbone_name(own.name, backbone)
        chosen = settings.backbone.model_copy(update={"name": name})
        self.backbone = load_backbone(chosen, settings.image.size, settings.volume).to(target)
        if self.backbone.fingerprint != own.fingerprint:
            raise InputError(
                f"'{name}' is another backbone than the model was trained on: its fingerprint is "
                f"{self.backbone.fingerprint[:12]}, and that of '{own.name}' was "
                f"{own.fingerprint[:12]}. Give --backbone a folder with those weights."
            )
        self._shape = self.backbone.shape_for(is_volume=self.manifest.is_volume)
        method = build_method(settings, self._shape)
        self.predictor = method.predictor(self.backbone, self.model)
        self._blocks = None if self.manifest.clip else method.frozen_blocks
        # A pass steers the one backbone through hooks, so passes must not overlap.
        self._lock = threading.Lock()

    @classmethod
    def open(cls, folder: Path, backbone: Path | None, device: str) -> Self:
        return cls(Export.read(folder.expanduser()), backbone, device)

    @property
    def segments(self) -> bool:
        return self.settings.task == "segmentation"

    def read(self, case: Case) -> Scan:
        """As the sites read theirs. The case's paths are from the working folder."""
        scan = read_case(Path(), case, self.settings.image)
        if scan.is_volume != self.manifest.is_volume:
            fault = "a 2D image, and this model reads 3D volumes. Give a NIfTI file or a series"
            if scan.is_volume:
                fault = "a 3D volume, and this model reads 2D images. Give single slices"
            raise InputError(f"{case.file} is {fault}.")
        return scan

    def read_upload(self, name: str, content: bytes) -> Scan:
        """The readers need a file, so there is one, for this user alone, while they read."""
        with TemporaryDirectory() as folder:
            path = Path(folder, "upload")
            path.write_bytes(content)
            try:
                return self.read(Case(str(path), ""))
            except InputError as error:
                raise InputError(str(error).replace(str(path), name)) from None

    @torch.no_grad()
    def answer(self, scan: Scan, *, attention: bool = False) -> Answer:
        geometry, classes = Geometry.of(scan, self.settings), self.manifest.classes
        with self._lock, memory_errors():
            frozen = self._encode(scan)
            prediction = self.predictor(frozen)
            looks = self._attention(frozen, prediction, geometry) if attention else None
        probabilities, weights = prediction.probabilities[0, 0].cpu(), prediction.site_weights
        if not probabilities.isfinite().all():
            raise FloatingPointError("the model's probabilities are not finite")
        answer = Answer(
            features=frozen.final[0],
            site_weights=None if weights is None else _named(self.manifest.sites, weights[0]),
            unfamiliar=self._is_unfamiliar(prediction),
            attention=looks,
        )
        if self.segments:
            mask = geometry.restore_mask(probabilities)
            sizes = torch.bincount(mask.flatten(), minlength=1 + len(classes))[1:].tolist()
            structures = dict(zip(classes, sizes, strict=True))
            return replace(answer, mask=mask.numpy(), structures=structures)
        label = classes[int(probabilities.argmax())]
        named = _named(classes, probabilities)
        return replace(answer, label=label, probabilities=named, positive=self._is_positive(named))

    def _encode(self, scan: Scan) -> Frozen:
        """Rounded as in a site's feature cache, from which the model learnt and was scored."""
        pixels = preprocess(scan, self.settings)[None].to(self.backbone.device)
        frozen = self.backbone.encode(pixels, self._blocks)
        return Frozen(*(field.half().float() for field in frozen))

    def _attention(
        self, frozen: Frozen, prediction: Prediction, geometry: Geometry
    ) -> NDArray[np.float32]:
        deltas = prediction.deltas or [BlockDelta()] * self._shape.top_blocks
        looks = self.backbone.attention(frozen.tokens, deltas)[0].cpu()
        restored = geometry.restore(looks.view(self._shape.grid))
        return (restored / restored.max()).numpy()

    def _is_positive(self, probabilities: dict[str, float]) -> bool | None:
        if (threshold := self.manifest.screening_threshold) is None:
            return None
        return sum(probabilities.get(name, 0) for name in {*self.settings.positive}) >= threshold

    def _is_unfamiliar(self, prediction: Prediction) -> bool | None:
        threshold = self.model.tensors.get(THRESHOLD)
        if threshold is None or prediction.strangeness is None:
            return None
        return bool(prediction.strangeness.cpu() > threshold)


def _backbone_name(own: str, given: Path | None) -> str:
    if given is not None:
        if not given.is_dir():
            raise InputError(f"{given} is not a folder. Give --backbone the weights of '{own}'.")
        return str(given)
    # A model may come from another system, and with it a path in that system's style.
    if (own.startswith("/") or "\\" in own) and not Path(own).is_dir():
        raise InputError(
            f"The model was trained on the backbone in {own}, which is not here. "
            "Give --backbone a copy of that folder."
        )
    return own


def _named(names: list[str], values: Tensor) -> dict[str, float]:
    return dict(zip(names, values.tolist(), strict=True))
