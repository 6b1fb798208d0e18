"""Score an exported model on a hospital's labelled cases, all of them, as a run scores a site."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from fedsim.errors import InputError
from fedsim.metrics.class_scores import ClassScores
from fedsim.metrics.intervals import FEWEST_PATIENTS, Scores, exact_interval
from fedsim.metrics.mask_scores import MaskScores
from fedsim.metrics.ranking import EDGES
from fedsim.metrics.screening import Threshold
from fedsim.overrides import read_toml
from sites.case import SPLIT_NAMES, Case
from sites.dataset import Dataset
from sites.features import FeatureCache
from sites.federation import FILE_NAME, SiteSpec, read_federation
from sites.files import TABLE_NAMES
from sites.inference.trained import TrainedModel
from sites.labels import tidy_label
from sites.manifest import Manifest, build_manifest
from sites.scoring import Scorer

FORMAT = 1
Track = Callable[[Sequence[list[Case]]], Iterable[list[Case]]]
"""Hands batches on, and may show how far they are."""

_BATCH = 32


def evaluate(model: TrainedModel, folder: Path, track: Track = iter) -> Scores:
    """`folder` is one site, or a federation of several. docs/models.md has the keys."""
    folder, own = folder.expanduser().resolve(), model.manifest
    manifests = [(spec, _manifest(model, spec)) for spec in _sites_in(folder, own.classes)]
    counts = {spec.name: _count(model, spec, manifest, track) for spec, manifest in manifests}
    cases = [(manifest, case) for _, manifest in manifests for case in manifest.cases]
    labels = Counter(label for manifest, case in cases for label in manifest.classes_of(case))
    left_out = sum((Counter(manifest.left_out) for _, manifest in manifests), Counter[str]())
    return {
        "format": FORMAT,
        "name": folder.name,
        "task": model.settings.task,
        "model": own.model_dump(include={"run", "classes", "sites", "synthetic", "results"}),
        "positive": list(model.settings.positive),
        "new_classes": {
            label: n for label, n in sorted(labels.items()) if label not in own.classes
        },
        "left_out": dict(left_out),
        "without_patient_id": sum(not case.patient_id for _, case in cases),
        "pooled": _scores(model, list(counts.values())),
        "sites": {name: _scores(model, [each]) for name, each in counts.items()},
    }


def _sites_in(folder: Path, classes: list[str]) -> list[SiteSpec]:
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Give the one with your labelled images.")
    if (folder / FILE_NAME).exists():
        _refuse_a_site(folder, classes)
    if _is_federation(folder, {*classes, *SPLIT_NAMES}):
        return read_federation(folder).sites
    # The federation around a site may say what its columns, labels and mask values mean.
    around = read_federation(folder.parent).sites if (folder.parent / FILE_NAME).exists() else []
    listed = [spec for spec in around if spec.path == folder]
    return listed or [SiteSpec(name=folder.name, path=folder)]


def _refuse_a_site(folder: Path, classes: list[str]) -> None:
    """With a federation.toml inside it, a site's class folders would be taken for sites."""
    file = read_toml(folder / FILE_NAME)
    aliases = file["aliases"] if isinstance(file.get("aliases"), dict) else {}
    telling = {*TABLE_NAMES, *classes, *map(tidy_label, aliases)}
    if not file.keys() & {"sites", "order"} and _names_in(folder) & telling:
        raise InputError(
            f"{folder} is one site, and a {FILE_NAME} belongs beside a site, not in it. "
            f"Move that file to {folder.parent}."
        )


def _is_federation(folder: Path, telling: set[str]) -> bool:
    """`telling` are the names of folders that lie in a site."""

    def is_site(path: Path) -> bool:
        return bool(_names_in(path) & {*TABLE_NAMES, *telling})

    return (folder / FILE_NAME).exists() or (
        not is_site(folder) and any(map(is_site, folder.iterdir()))
    )


def _names_in(path: Path) -> set[str]:
    return {tidy_label(child.name) for child in path.iterdir()} if path.is_dir() else set()


def _manifest(model: TrainedModel, spec: SiteSpec) -> Manifest:
    settings = model.settings.model_copy(update={"skip_bad_files": True, "subgroups": ()})
    manifest = build_manifest(spec, settings, lambda _digest: None)
    if manifest.is_volume != model.manifest.is_volume:
        kinds = ("2D images", "3D volumes")
        raise InputError(
            f"{spec.path} holds {kinds[manifest.is_volume]}, and this model reads "
            f"{kinds[model.manifest.is_volume]}. Give another folder or another model."
        )
    return manifest.model_copy(update={"cases": [replace(c, split="test") for c in manifest.cases]})


@torch.no_grad()
def _count(model: TrainedModel, spec: SiteSpec, manifest: Manifest, track: Track) -> Any:
    """Features are patient data, so they last no longer than they are needed."""
    settings, cases = model.settings, manifest.cases
    with TemporaryDirectory() as scratch:
        features = FeatureCache(Path(scratch), spec.path, model.backbone, settings)
        data = Dataset(spec.path, manifest, features, Path(scratch), settings)
        labels = sorted({case.label for case in cases})
        for batch in track([cases[i : i + _BATCH] for i in range(0, len(cases), _BATCH)]):
            data.cases(batch, labels)
        return Scorer(data, model.model, model.predictor, settings).test()


def _scores(model: TrainedModel, counts: list[Any]) -> Scores:
    scorer = MaskScores(counts) if model.segments else ClassScores(counts)
    scores = scorer.overall() | scorer.details(_threshold(model))
    share = interval = None
    if all(each.unfamiliar is not None for each in counts):
        share = sum(each.unfamiliar for each in counts) / scorer.cases
        # As if all of a patient's images were alike.
        enough = scorer.patients >= FEWEST_PATIENTS
        interval = exact_interval(share, scorer.patients) if enough else None
    intervals = scores["intervals"] | {"unfamiliar": interval}
    return scores | {"unfamiliar": share, "intervals": intervals}


def _threshold(model: TrainedModel) -> Threshold | None:
    """The run's own, from its validation patients. These cases choose nothing."""
    if (probability := model.manifest.screening_threshold) is None:
        return None
    nearest = int(np.abs(EDGES - probability).argmin())
    return Threshold(model.settings.target_sensitivity, nearest, patients=0)
