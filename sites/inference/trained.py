"""An exported model on its backbone: a scan in, an answer out."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedsim.backbone import (
    Backbone,
    BlockDelta,
    Frozen,
    batch_size_for,
    choose_device,
    halving,
    load_backbone,
    memory_errors,
    upload,
)
from fedsim.errors import InputError
from fedsim.heads.router import Router, RouterSettings
from fedsim.io.export import Export, ModelManifest
from fedsim.methods.base import Prediction
from fedsim.methods.registry import build_method, private_type
from fedsim.methods.routed.home import HOME
from fedsim.settings.sections import Settings
from fedsim.statistics.familiarity import THRESHOLD
from fedsim.tasks import TASKS
from fedsim.tensors import section
from sites.cases.intensities import each_frame, frame_of, scaling
from sites.cases.reading import read_case
from sites.catalogue.case import Case
from sites.features.preprocessing import Geometry, preprocess
from sites.imaging import Scan
from sites.inference.answer import Answer, Floats, loop_note, named, prevalence_note
from sites.inference.intake import admit, remarks
from sites.inference.prepared import Prepared
from sites.inference.prevalence import choose_prevalence, of_sites

_SAME_PROBABILITY = 0.05
_CLEARLY_STRANGER = 2
_NO_MR = -20
"""CT goes below this wherever it shows fat or air. MR does not, even when standardised."""


class _Frame(NamedTuple):
    """One row of a batch, on the CPU."""

    result: NDArray[Any]
    """Its probabilities, or the mask that they give."""
    features: Floats
    style: Floats | None
    site_weights: Floats | None
    strangeness: np.float32 | None


class TrainedModel:
    def __init__(
        self,
        export: Export,
        backbone: Path | None = None,
        device: str = "auto",
        ct_window: bool | None = None,
        site: str | None = None,
        prevalence: Mapping[str, float] | None = None,
        threshold: float | None = None,
    ) -> None:
        """`backbone` is a folder with the weights, if they are not where the run had them.

        `ct_window` says whether a model that does not record it learnt from CT DICOM.
        `site` says where the scans to come are from, and `prevalence` how common each class is.
        `threshold` is for screening, in place of the run's own.
        """
        _check_threshold(export, threshold)
        self._given_threshold = threshold
        self.threshold = export.manifest.screening_threshold if threshold is None else threshold
        self.prevalence = choose_prevalence(export, site, prevalence)
        self.site_prevalences = of_sites(export.manifest)
        self.manifest, self.model, self.settings = export.manifest, export.model, export.settings
        self.task, image = TASKS[self.settings.task], self.settings.image
        self.every_frame = image.frame == "middle"
        """The default frame stands for any. Another was chosen for what it shows."""
        self.scores_every_frame = self.every_frame and self.task.has_one_class
        self._unsure = _lacks_scaling(export)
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
        self._styled = method.styled_blocks
        home = f"{HOME}.own." if self.manifest.finished_at else ""
        self.familiar = section(f"{home}router.familiar", self.model.tensors)
        """What `solve_familiarity` gave, if the model has that."""
        router = getattr(settings, "router", None) if self.familiar else None
        self._router = Router(router, self._shape) if isinstance(router, RouterSettings) else None
        self.batch_size = batch_size_for(self.backbone, is_volume=self.manifest.is_volume)

    @classmethod
    def open(
        cls,
        folder: Path,
        backbone: Path | None,
        device: str,
        ct_window: bool | None = None,
        site: str | None = None,
        prevalence: Mapping[str, float] | None = None,
        threshold: float | None = None,
    ) -> Self:
        export = Export.read(folder.expanduser())
        return cls(export, backbone, device, ct_window, site, prevalence, threshold)

    def beside(
        self, folder: Path, backbone: Path | None, device: str, ct_window: bool | None
    ) -> Self:
        """Another model, under those of the options that were given for this one and suit it."""
        export = Export.read(folder.expanduser())
        same = export.manifest.backbone.fingerprint == self.manifest.backbone.fingerprint
        window = ct_window if _lacks_scaling(export) else None
        return type(self)(export, backbone if same else None, device, window)

    @property
    def knows_styles(self) -> bool:
        return self._router is not None

    def styles(self, frozen: Frozen) -> Tensor | None:
        """[n, 2d], to hold against `familiar`."""
        return self._router.style(frozen) if self._router else None

    def read(self, case: Case, root: Path = Path()) -> Scan:
        """As the sites read theirs. Raises InputError for one that is unfit or of another kind."""
        if (kind := self.settings.region.by) and not case.crop:
            raise InputError(
                f"{root / case.file} comes without a {kind}, and this model reads only the region "
                f"within one. List it in a labels.csv beside it, with the columns file and {kind}."
            )
        scan = read_case(root, case, self.settings.image, every_frame=self.every_frame)
        admit(self.manifest, self.settings.image, str(root / case.file), scan)
        if self._unsure:
            first = next(each_frame(scan, self.settings.image))[1] if self.every_frame else scan
            self._doubt_window(str(root / case.file), first)
        return scan

    def prepare(self, scan: Scan, *, keep_pixels: bool = True) -> Prepared:
        return Prepared.of(
            scan, self.settings, every_frame=self.every_frame, keep_pixels=keep_pixels
        )

    def answer(self, scan: Scan, *, attention: bool = False) -> Answer:
        prepared = self.prepare(scan)
        return self.attended(prepared) if attention else self.answers([prepared])[0]

    def answers(self, scans: Sequence[Prepared]) -> list[Answer]:
        """Their frames pass together, a batch at a time. Raises if any of them fails."""
        views = [view for each in scans for view in each.views.values()]
        frames = chain.from_iterable(halving(self._judge, views, self.batch_size))
        return [self._answer(each, islice(frames, len(each.views))) for each in scans]

    def attended(self, prepared: Prepared) -> Answer:
        """The answer with its attention map."""
        if len(prepared.views) > 1:
            (answer,) = self.answers([prepared])
            passed = self._pass([prepared.views[answer.frame or 0]])
        else:
            passed = self._pass([*prepared.views.values()])
            answer = self._answer(prepared, self._fetch(*passed))
        geometry = Geometry.of(prepared.scan, self.settings)
        return replace(answer, attention=self._attention(*passed, geometry))

    def joined(self, answers: Sequence[Answer]) -> Answer:
        """The one answer for a case, from those for its images, as the run's tests made it."""
        if len(answers) == 1:
            return answers[0]
        classes, first = self.manifest.classes, answers[0]

        def table(key: str) -> Floats:
            return np.array([[*getattr(each, key).values()] for each in answers], np.float32)

        def fused(key: str) -> Floats:
            return self.task.fused(torch.from_numpy(table(key))[None]).numpy()

        flags, styles = [each.unfamiliar for each in answers], [each.style for each in answers]
        answer = Answer(
            features=np.concatenate([each.features for each in answers]),
            style=None if first.style is None else _stacked(styles).mean(0),
            site_weights=first.site_weights
            and named(self.manifest.sites, table("site_weights").mean(0)),
            unfamiliar=None if None in flags else 2 * flags.count(True) >= len(flags),
            frames=None,
            shown=first.shown,
        )
        if self.task.has_findings:
            return answer.reporting(classes, fused("probabilities"), loop=False)
        screened, _ = self._classified(answer, fused("worst"), loop=False)
        return screened.among(classes, fused("probabilities"), loop=False)

    def notes(self, scan: Scan, answer: Answer) -> list[str]:
        loop = loop_note(scan, answer, self.settings.image.frame)
        notes = [*loop, *remarks(self.manifest, scan), *prevalence_note(answer)]
        if self._given_threshold is not None and answer.positive is not None:
            notes.append(f"Screening goes by your threshold of {self.threshold}, not the run's.")
        return notes

    @torch.no_grad()
    def predict(self, pixels: Tensor) -> tuple[Frozen, Prediction]:
        """For a batch of the backbone's inputs, on its device."""
        frozen = self.backbone.encode(pixels, self._blocks, self._styled)
        if not self.task.has_masks:
            frozen = frozen._replace(pixels=frozen.final[:, :0])
        # Not rounded as in a site's cache: that would magnify the last digits of each runtime.
        return frozen, self.predictor(frozen)

    def _pass(self, views: Sequence[Tensor]) -> tuple[Frozen, Prediction]:
        with memory_errors():
            return self.predict(upload(torch.stack([*views]), self.backbone.device))

    def _judge(self, views: Sequence[Tensor]) -> list[_Frame]:
        return self._fetch(*self._pass(views))

    def _fetch(self, frozen: Frozen, prediction: Prediction) -> list[_Frame]:
        probabilities = self.task.finished(_finite(prediction), self.model.tensors)[0]
        of_the_router = self.styles(frozen), prediction.site_weights, prediction.strangeness
        fields = probabilities, frozen.final, *of_the_router
        columns = (repeat(None) if each is None else each.cpu().numpy() for each in fields)
        return list(map(_Frame, *columns))

    def _answer(self, prepared: Prepared, frames: Iterable[_Frame]) -> Answer:
        scan, numbers = prepared.scan, list(prepared.views)
        if self.task.has_masks:  # One by one, so that a long loop's probabilities are let go.
            restore = Geometry.of(scan, self.settings).restore_mask
            frames = (
                f._replace(result=restore(torch.from_numpy(f.result)).numpy()) for f in frames
            )
        each, features, styles, weights, strangeness = map(_stacked, zip(*frames, strict=True))
        answer = Answer(
            features=features,
            style=None if styles is None else styles.mean(0),
            site_weights=None if weights is None else named(self.manifest.sites, weights.mean(0)),
            unfamiliar=self.is_unfamiliar(strangeness),
            frames=len(numbers) if scan.frames > 1 else None,
            shown=scan,
        )
        loop = scan.frames > 1 and self.every_frame
        if self.task.has_masks:
            classes = self.manifest.classes
            counts = (torch.from_numpy(m).flatten().bincount(None, 1 + len(classes)) for m in each)
            sizes = torch.stack([*counts])[:, 1:]
            structures = dict(zip(classes, sizes.sum(0).tolist(), strict=True))
            mask = np.zeros((scan.frames if loop else 1, *each.shape[1:]), np.uint8)
            mask[numbers] = each
            answer = replace(answer, mask=mask if loop else mask[0], structures=structures)
            telling = int(sizes.sum(1).argmax())
        elif self.task.has_findings:
            answer = answer.reporting(self.manifest.classes, each, loop=loop)
            telling = int(each.max(1).argmax())
        else:
            answer, telling = self._classified(answer, each, loop=loop)
        number = numbers[telling]
        return replace(answer, shown=frame_of(scan, number), frame=number) if loop else answer

    def _classified(self, answer: Answer, each: Floats, *, loop: bool) -> tuple[Answer, int]:
        """From the probabilities [frames, classes]; and the frame that tells most."""
        classes, threshold = self.manifest.classes, self.threshold
        suspect = each[:, [name in self.settings.positive for name in classes]].sum(1, np.float64)
        positive = None if threshold is None else float(suspect.max()) >= threshold
        answer = replace(answer, worst=named(classes, each[suspect.argmax()]), positive=positive)
        telling = (suspect if positive else each[:, each.mean(0).argmax()]).argmax() if loop else 0
        return answer.among(classes, each, loop=loop), int(telling)

    def _attention(
        self, frozen: Frozen, prediction: Prediction, geometry: Geometry
    ) -> NDArray[np.float32]:
        deltas = prediction.deltas or [BlockDelta()] * self._shape.top_blocks
        with memory_errors():
            looks = self.backbone.attention(frozen.tokens, deltas)[0].cpu()
        restored = geometry.restore(looks.view(self._shape.grid))
        return (restored / restored.max()).numpy()

    def is_unfamiliar(self, strangeness: Floats | None) -> bool | None:
        """A loop is, if half of its frames are."""
        threshold = self.model.tensors.get(THRESHOLD)
        if threshold is None or strangeness is None:
            return None
        return 2 * int((strangeness > float(threshold)).sum()) >= len(strangeness)

    def _doubt_window(self, name: str, scan: Scan) -> None:
        """Format 1 does not say whether CT came as DICOM, with a window, or as NIfTI, without.

        The scan is tried both ways, and refused if the model's own statistics speak for the other
        one. A model without statistics refuses what looks like CT and gets two answers.
        """
        if (way := scaling(scan, self.settings.image)) not in ("window", "unknown"):
            return
        ways = self.settings, _windowed(self.settings, way != "window")
        own, other = (self._pass([preprocess(scan, settings)])[1] for settings in ways)
        gap = float((_finite(own) - _finite(other)).abs().max())
        if own.strangeness is not None and other.strangeness is not None:
            doubtful = bool(own.strangeness > _CLEARLY_STRANGER * other.strangeness)
        else:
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


def _lacks_scaling(export: Export) -> bool:
    image = export.settings.image
    return export.manifest.files is None and not (image.window or image.modality)


def _check_threshold(export: Export, threshold: float | None) -> None:
    if threshold is None:
        return
    if not export.settings.positive:
        raise InputError("This model was trained without 'positive'. Leave out --threshold.")
    if not 0 <= threshold <= 1:
        raise InputError(
            f"The threshold is {threshold:g}. Give a probability between 0 and 1, such as 0.2."
        )


def _windowed(settings: Settings, ct_window: bool) -> Settings:
    image = settings.image.model_copy(update={"modality": "CT" if ct_window else "OT"})
    return settings.model_copy(update={"image": image})


def _finite(prediction: Prediction) -> Tensor:
    """Its probabilities, on the CPU."""
    if not (probabilities := prediction.probabilities.cpu()).isfinite().all():
        raise FloatingPointError("the model's probabilities are not finite")
    return probabilities


def _stacked(rows: Sequence[Any]) -> Any:
    return None if rows[0] is None else np.array(rows)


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
