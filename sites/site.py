"""A site's answer to each request. Built anew for every message, from the request and the disk."""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import torch

import fedsim
from fedsim import protocol
from fedsim.config import BackboneSettings, Settings, VolumeSettings
from fedsim.fingerprints import fingerprint
from fedsim.learning.calibration import calibration_sums
from fedsim.learning.cases import Cases
from fedsim.methods import method_type
from fedsim.methods.base import Model, Turn
from fedsim.model.backbone import Backbone
from fedsim.model.device import choose_device
from fedsim.model.loading import load_backbone
from fedsim.overrides import resolve_settings
from fedsim.tensors import Tensors
from sites.case import Split
from sites.errors import DataChangedError
from sites.features import FeatureCache, Source
from sites.federation import SiteSpec
from sites.manifest import Manifest, build_manifest, check_labels_unchanged
from sites.preprocessing import preprocessing_fingerprint
from sites.state import RunState

Reply = tuple[protocol.Header, Tensors]


def shared_backbone(settings: Settings, device: str) -> Backbone:
    """The backbone is frozen, so the sites that live in one process can share it."""
    return _backbone(settings.backbone, settings.image.size, settings.volume, device)


def release_backbone() -> None:
    _backbone.cache_clear()


@lru_cache(maxsize=1)
def _backbone(
    settings: BackboneSettings, size: int, volume: VolumeSettings, device: str
) -> Backbone:
    target = choose_device(device)
    return load_backbone(settings, size, volume).to(target)


class Site:
    def __init__(self, spec: SiteSpec, cache: Path, device: str, request: protocol.Request) -> None:
        self._spec = spec
        self._settings = settings = resolve_settings(request.settings)
        self._backbone = shared_backbone(settings, device)
        self._method = method_type(settings.method)(settings, self._backbone.shape)
        self._features = FeatureCache(cache / "features", spec.path, self._backbone, settings)
        self._state = RunState(cache / "runs" / request.run / fingerprint(spec.name)[:16])

    def describe(self, request: protocol.Describe, _tensors: Tensors) -> Reply:
        if stored := self._state.manifest():
            check_labels_unchanged(stored, self._spec)
        manifest = self._manifest(request)
        description = protocol.Description(
            site=self._spec.name,
            joined=self._spec.joined or manifest.earliest(),
            synthetic=self._spec.synthetic,
            is_volume=manifest.is_volume,
            left_out=manifest.left_out,
            patients=len({case.patient for case in manifest.cases}),
            without_patient_id=sum(not case.patient_id for case in manifest.cases),
            train=manifest.counts("train"),
            validation=manifest.counts("validation"),
            test=manifest.counts("test"),
            data=manifest.fingerprint(),
            software=protocol.Software(
                version=fedsim.__version__,
                weights=self._backbone.fingerprint,
                preprocessing=preprocessing_fingerprint(self._settings),
                shape=self._backbone.shape,
            ),
        )
        return description, {}

    def train(self, request: protocol.Train, tensors: Tensors) -> Reply:
        manifest = self._manifest(request)
        state = self._state.before_round(request.stage, request.round)
        classes = self._taught(manifest)
        cases = self._cases(manifest, "train", classes, classes)
        validation = self._cases(manifest, "validation", classes, classes)
        turn = Turn(self._spec.name, request.stage, request.round, classes)
        result = self._method.train(turn, self._backbone, cases, validation, tensors, state)
        self._state.save_round(request.stage, request.round, result.state)
        return protocol.Trained(cases=len(cases), figures=result.figures), result.reply

    @torch.no_grad()
    def calibrate(self, request: protocol.Calibrate, tensors: Tensors) -> Reply:
        # Only sites whose stage is committed are asked, so no round of ours will be retried.
        self._state.forget_rounds()
        manifest = self._manifest(request)
        cases = self._cases(manifest, "validation", self._taught(manifest), request.classes)
        predict = self._method.predictor(
            self._backbone, Model(request.sites, request.classes, tensors)
        )
        batches = (
            (predict(frozen).probabilities, labels)
            for frozen, labels in cases.batches(self._settings.train.batch_size)
        )
        return calibration_sums(batches, len(self._method.candidates()), len(request.classes)), {}

    @torch.no_grad()
    def evaluate(self, request: protocol.Evaluate, tensors: Tensors) -> Reply:
        manifest = self._manifest(request)
        classes = list(manifest.counts("test"))
        cases = self._cases(manifest, "test", classes, classes)
        predict = self._method.predictor(
            self._backbone, Model(request.sites, request.classes, tensors)
        )
        confusion: dict[str, Counter[str]] = {label: Counter() for label in classes}
        routed: Counter[str] = Counter()
        for frozen, labels in cases.batches(self._settings.train.batch_size):
            probabilities, weights = predict(frozen)
            if not probabilities.isfinite().all():
                raise FloatingPointError("the model's probabilities are not finite")
            answers = probabilities[0].argmax(1).tolist()
            for label, answer in zip(labels.tolist(), answers, strict=True):
                confusion[classes[label]][request.classes[answer]] += 1
            routed.update(request.sites[index] for index in weights.argmax(1).tolist())
        # Sorted, since the order of first appearance would tell of single cases.
        evaluation = protocol.Evaluation(
            confusion={label: dict(sorted(row.items())) for label, row in confusion.items()},
            routed=dict(sorted(routed.items())),
        )
        return evaluation, {}

    def _manifest(self, request: protocol.Request) -> Manifest:
        stored = self._state.manifest()
        manifest = stored or build_manifest(self._spec, self._settings, self._features.known)
        if request.data.get(self._spec.name) not in (None, manifest.fingerprint()):
            raise DataChangedError(f"The data in {self._spec.path} has changed.")
        if not stored:
            self._state.save_manifest(manifest)
        return manifest

    def _taught(self, manifest: Manifest) -> list[str]:
        return protocol.taught(manifest.counts("train"), self._settings.min_class_size)

    def _cases(
        self, manifest: Manifest, split: Split, among: Sequence[str], classes: Sequence[str]
    ) -> Cases:
        """The split's cases whose class is `among` these, labelled by its place in `classes`."""
        chosen = [case for case in manifest.cases if case.split == split and case.label in among]
        sources = [Source(c, manifest.digests[c.file], manifest.is_volume) for c in chosen]
        self._features.fill(sources)
        labels = torch.tensor([classes.index(case.label) for case in chosen], dtype=torch.long)
        return Cases(labels, lambda indices: self._features.load([sources[i] for i in indices]))
