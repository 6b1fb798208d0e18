"""An exported model on its backbone: a scan in, an answer out."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedsim.backbone import (
    Backbone,
    BlockDelta,
    Frozen,
    choose_device,
    load_backbone,
    memory_errors,
)
from fedsim.errors import InputError
from fedsim.io.export import Export, ModelManifest
from fedsim.methods.base import Prediction
from fedsim.methods.registry import build_method, private_type
from fedsim.settings.sections import Settings
from fedsim.statistics.familiarity import THRESHOLD
from fedsim.tasks import TASKS
from sites.cases.intensities import each_frame, scaling
from sites.cases.reading import read_case
from sites.catalogue.case import Case
from sites.features.preprocessing import Geometry, preprocess
from sites.imaging import Scan
from sites.inference.answer import Answer, loop_note, named, prevalence_note
from sites.inference.intake import admit, remarks
from sites.inference.prevalence import choose_prevalence, of_sites

_BATCH = 16
_SAME_PROBABILITY = 0.05
_CLEARLY_STRANGER = 2
_NO_MR = -20
"""CT goes below this wherever it shows fat or air. MR does not, even when standardised."""


class TrainedModel:
    def __init__(
        self,
        export: Export,
        backbone: Path | None = None,
        device: str = "auto",
        ct_window: bool | None = None,
        site: str | None = None,
        prevalence: Mapping[str, float] | None = None,
    ) -> None:
        """`backbone` is a folder with the weights, if they are not where the run had them.

        `ct_window` says whether a model that does not record it learnt from CT DICOM.
        `site` says where the scans to come are from, and `prevalence` how common each class is.
        """
        self.prevalence = choose_prevalence(export, site, prevalence)
        self.site_prevalences = of_sites(export.manifest)
        self.manifest, self.model, self.settings = export.manifest, export.model, export.settings
        self.task, image = TASKS[self.settings.task], self.settings.image
        self.every_frame = image.frame == "middle"
        """The default frame stands for any. Another was chosen for what it shows."""
        self.scores_every_frame = self.every_frame and not self.task.has_masks
        self._unsure = self.manifest.files is None and not (image.window or image.modality)
        if ct_window is not None:
            if not self._unsure:
                raise InputError(
                    "This model records how it scaled its images. Leave out --ct-window and "
                    "--no-ct-window."
                )
            self.settings, self._unsure = _windowed(self.settings, ct_window), False
        settings, target = self.settings, choose_device(device)
        name = backbone_name(self.manifest, backbone)
        chosen = settings.backbone.model_copy(update={"name": name})
        self.backbone = load_backbone(chosen, settings.image.size, settings.volume).to(target)
        check_backbone(self.manifest, name, self.backbone)
        self._shape = self.backbone.shape_for(is_volume=self.manifest.is_volume)
        method = build_method(settings, self._shape)
        if self.manifest.finished_at:  # Its settings have no epsilon, as it has no guarantee.
            method = private_type(settings.method, settings.task)(settings, self._shape)
        self.predictor = method.predictor(self.backbone, self.model)
        self._blocks = None if self.manifest.clip else method.frozen_blocks

    @classmethod
    def open(
        cls,
        folder: Path,
        backbone: Path | None,
        device: str,
        ct_window: bool | None = None,
        site: str | None = None,
        prevalence: Mapping[str, float] | None = None,
    ) -> Self:
        return cls(Export.read(folder.expanduser()), backbone, device, ct_window, site, prevalence)

    def read(self, case: Case, root: Path = Path()) -> Scan:
        """As the sites read theirs. Raises InputError for one that is unfit or of another kind."""
        scan = read_case(root, case, self.settings.image, every_frame=self.every_frame)
        admit(self.manifest, self.settings.image, str(root / case.file), scan)
        if self._unsure:
            self._doubt_window(str(root / case.file), self._views(scan)[0][1])
        return scan

    @torch.no_grad()
    def answer(self, scan: Scan, *, attention: bool = False) -> Answer:
        numbers, views = zip(*self._views(scan), strict=True)
        geometry, classes = Geometry.of(scan, self.settings), self.manifest.classes
        features, predictions = [], []
        results: list[Tensor] = []
        for frozen, prediction in self._passes(views, self.settings):
            each = self.task.finished(prediction.probabilities.cpu(), self.model.tensors)[0]
            features.append(frozen.final)
            results += map(geometry.restore_mask, each) if self.task.has_masks else each
            predictions.append((prediction.site_weights, prediction.strangeness))
        weights, strangeness = map(_joined, zip(*predictions, strict=True))
        answer = Answer(
            features=torch.cat(features),
            site_weights=None if weights is None else named(self.manifest.sites, weights.mean(0)),
            unfamiliar=self._is_unfamiliar(strangeness),
            frames=len(views) if scan.frames > 1 else None,
            shown=scan,
        )
        each, loop = torch.stack(results), scan.frames > 1 and self.every_frame
        if self.task.has_masks:
            sizes = torch.stack([m.flatten().bincount(minlength=1 + len(classes)) for m in each])
            structures = dict(zip(classes, sizes[:, 1:].sum(0).tolist(), strict=True))
            mask = np.zeros((scan.frames if loop else 1, *each.shape[1:]), np.uint8)
            mask[list(numbers)] = each.numpy()
            answer = replace(answer, mask=mask if loop else mask[0], structures=structures)
            telling = int(sizes[:, 1:].sum(1).argmax())
        else:
            answer, telling = self._classified(answer, each, loop=loop)
        if loop:
            answer = replace(answer, shown=views[telling], frame=numbers[telling])
        if not attention:
            return answer
        if loop:
            ((frozen, prediction),) = self._passes([answer.shown], self.settings)
        return replace(answer, attention=self._attention(frozen, prediction, geometry))

    def notes(self, scan: Scan, answer: Answer) -> list[str]:
        loop = loop_note(scan, answer, self.settings.image.frame)
        return [*loop, *remarks(self.manifest, scan), *prevalence_note(answer)]

    def _views(self, scan: Scan) -> list[tuple[int, Scan]]:
        return list(each_frame(scan, self.settings.image)) if self.every_frame else [(0, scan)]

    def _passes(
        self, views: Sequence[Scan], settings: Settings
    ) -> Iterator[tuple[Frozen, Prediction]]:
        for start in range(0, len(views), _BATCH):
            pixels = torch.stack([preprocess(v, settings) for v in views[start : start + _BATCH]])
            with memory_errors():
                frozen = self.backbone.encode(pixels.to(self.backbone.device), self._blocks)
                # As in a site's feature cache, from which the model learnt and was scored.
                frozen = Frozen(*(field.half().float() for field in frozen))
                prediction = self.predictor(frozen)
            if not prediction.probabilities.isfinite().all():
                raise FloatingPointError("the model's probabilities are not finite")
            yield frozen, prediction

    def _classified(self, answer: Answer, each: Tensor, *, loop: bool) -> tuple[Answer, int]:
        """From the probabilities [frames, classes]; and the frame that tells most."""
        classes, threshold = self.manifest.classes, self.manifest.screening_threshold
        suspect = each[:, [name in self.settings.positive for name in classes]].double().sum(1)
        positive = None if threshold is None else float(suspect.max()) >= threshold
        answer = replace(answer, worst=named(classes, each[suspect.argmax()]), positive=positive)
        telling = (suspect if positive else each[:, each.mean(0).argmax()]).argmax()
        return answer.among(classes, each, loop=loop), int(telling)

    def _attention(
        self, frozen: Frozen, prediction: Prediction, geometry: Geometry
    ) -> NDArray[np.float32]:
        deltas = prediction.deltas or [BlockDelta()] * self._shape.top_blocks
        with memory_errors():
            looks = self.backbone.attention(frozen.tokens, deltas)[0].cpu()
        restored = geometry.restore(looks.view(self._shape.grid))
        return (restored / restored.max()).numpy()

    def _is_unfamiliar(self, strangeness: Tensor | None) -> bool | None:
        """A loop is, if half of its frames are."""
        threshold = self.model.tensors.get(THRESHOLD)
        if threshold is None or strangeness is None:
            return None
        return 2 * int((strangeness > threshold).sum()) >= len(strangeness)

    @torch.no_grad()
    def _doubt_window(self, name: str, scan: Scan) -> None:
        """Format 1 does not say whether CT came as DICOM, with a window, or as NIfTI, without.

        The scan is tried both ways, and refused if the model's own statistics speak for the other
        one. A model without statistics refuses what looks like CT and gets two answers.
        """
        if (way := scaling(scan, self.settings.image)) not in ("window", "unknown"):
            return
        ((_, own),) = self._passes([scan], self.settings)
        ((_, other),) = self._passes([scan], _windowed(self.settings, way != "window"))
        if own.strangeness is not None and other.strangeness is not None:
            doubtful = bool(own.strangeness > _CLEARLY_STRANGER * other.strangeness)
        else:
            gap = float((own.probabilities - other.probabilities).abs().max())
            doubtful = gap > _SAME_PROBABILITY and (way == "window" or scan.pixels.min() < _NO_MR)
        if doubtful:
            raise InputError(
                f"{name} may be CT, and this model does not record whether it learnt through the "
                "CT window. Give --ct-window if it learnt from CT in DICOM files, and "
                "--no-ct-window if from anything else."
            )


def problem_with(file: str | Path, error: Exception) -> str:
    if isinstance(error, MemoryError):
        return f"There is not enough memory for {file}. Free some, or give --device cpu."
    if isinstance(error, FloatingPointError):
        return f"{file} gives values that are not finite. Check the image."
    return str(error)


def _windowed(settings: Settings, ct_window: bool) -> Settings:
    image = settings.image.model_copy(update={"modality": "CT" if ct_window else "OT"})
    return settings.model_copy(update={"image": image})


def _joined(parts: Sequence[Tensor | None]) -> Tensor | None:
    given = [part.cpu() for part in parts if part is not None]
    return torch.cat(given) if given else None


def check_backbone(manifest: ModelManifest, name: str, loaded: Backbone) -> None:
    if loaded.fingerprint != (own := manifest.backbone).fingerprint:
        raise InputError(
            f"'{name}' is another backbone than the model was trained on: its fingerprint is "
            f"{loaded.fingerprint[:12]}, and that of '{own.name}' was "
            f"{own.fingerprint[:12]}. Give --backbone a folder with those weights."
        )


def backbone_name(manifest: ModelManifest, given: Path | None) -> str:
    own = manifest.backbone.name
    if given is not None:
        if not given.is_dir():
            raise InputError(f"{given} is not a folder. Give --backbone the weights of '{own}'.")
        return str(given.resolve())
    if "backbone.name" in manifest.shortened:
        raise InputError(
            f"The model was trained on the backbone in a folder '{own}', on the machine that "
            "exported it. Give --backbone a copy of that folder."
        )
    # A model may come from another system, and with it a path in that system's style.
    if (own.startswith("/") or "\\" in own) and not Path(own).is_dir():
        raise InputError(
            f"The model was trained on the backbone in {own}, which is not here. "
            "Give --backbone a copy of that folder."
        )
    return own
