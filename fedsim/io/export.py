"""An exported model: a manifest and a safetensors file. docs/reference/models.md has the format."""

import hashlib
import json
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ValidationError

from fedsim.errors import InputError
from fedsim.fingerprints import fingerprint
from fedsim.io.files import write_atomically
from fedsim.io.paths import last_names, methods_folder, remember, remembered
from fedsim.methods.base import Model
from fedsim.methods.own import anchor_method, own_method
from fedsim.methods.registry import method_fingerprint, method_type
from fedsim.methods.resolving import read_settings
from fedsim.protocol import Holdings, Scope
from fedsim.settings.files import explain, flatten
from fedsim.settings.sections import Settings
from fedsim.tasks import TASKS
from fedsim.tensors import Tensors, from_bytes, to_bytes

FORMAT = 2
MANIFEST, TENSORS, CARD = "manifest.json", "model.safetensors", "MODEL_CARD.md"
_SCORES = (
    *("n", "accuracy", "balanced_accuracy", "majority_accuracy", "sensitivity", "specificity"),
    *("dice", "false_alarm_rate", "unfamiliar", "split_by_image"),
    *(key for task in TASKS.values() for key in task.site_means),
    *("healthy_with_mask", "hd95_mm"),
    *("finding_auroc", "finding_balanced", "average_precision", "kappa"),
)


class Weights(BaseModel, frozen=True):
    """Pretrained weights, which an export names and does not hold."""

    name: str
    fingerprint: str


class Files(BaseModel, frozen=True):
    """What the model learnt from. How it was scaled is in the setting `image`."""

    modalities: list[str]
    """DICOM's codes, as far as the files or the settings gave any."""
    series: dict[str, str | None]
    """For each site with DICOM files: its rule for choosing among a study's series."""


class SiteData(BaseModel, frozen=True):
    """Fingerprints of all of a site's cases together, as in its `Description`."""

    content: str
    data: str

    @property
    def is_token(self) -> bool:
        """Whether the site gave one token for both, as a fingerprint would tell of a patient."""
        return self.content == self.data


class ModelManifest(BaseModel, frozen=True):
    version: str
    """Of the fedsim that made the run."""
    run: str
    classes: list[str]
    sites: list[str]
    groups: list[str]
    is_volume: bool
    files: Files | None = None
    """None if the run did not record it, as none in format 1 did."""
    data: dict[str, SiteData] = {}
    prevalence: dict[str, dict[str, float]] = {}
    """Site -> class -> its share of the site's cases outside the test. Older runs give none."""
    leanings: dict[str, dict[str, float]] = {}
    """For the same sites: the shares that the model's probabilities take for granted there."""
    synthetic: bool
    privacy: dict[str, Any] | None = None
    """The guarantee that it has, as in a report. An export that lacks this has no guarantee."""
    results: dict[str, Any]
    """The final scores over all sites' test cases, under the report's keys."""
    site_results: dict[str, dict[str, Any]] = {}
    """Site -> class or structure -> its final scores there. Older exports give none."""
    taught_patients: dict[str, int] = {}
    """About how many each site trained on. Older exports give none."""
    screening_threshold: float | None
    """With the setting `positive`: the summed probability from which a patient is flagged."""
    backbone: Weights
    clip: Weights | None
    method: str | None = None
    """The fingerprint of a user's own method."""
    preprocessing: dict[str, Any]
    """The settings `image` and `volume`."""
    settings: dict[str, Any]
    """All the others."""
    shortened: list[str] = []
    """The settings that were full paths on the machine that exported it, and are last names."""
    finished_at: str | None = None
    """The hospital whose exact data has finished a private model. It then has no guarantee."""

    @property
    def warning(self) -> str | None:
        return self.finished_at and (
            f"This model holds exact statistics of the patients at {self.finished_at}. It has no "
            "privacy guarantee, and must stay in that hospital."
        )


@dataclass(frozen=True)
class Export:
    manifest: ModelManifest
    tensors: Tensors

    @cached_property
    def settings(self) -> Settings:
        return read_settings(self.manifest.settings | self.manifest.preprocessing)

    @property
    def model(self) -> Model:
        own = self.manifest
        return Model(Scope(sites=own.sites, groups=own.groups, classes=own.classes), self.tensors)

    def write(self, folder: Path, card: str) -> None:
        """The manifest goes last, so that a folder which has one is whole."""
        content, own = to_bytes(self.tensors), self.manifest.model_dump()
        settings = flatten(own["settings"])
        paths = {key: value for key, value in settings.items() if last_names(value) != value}
        own |= {key: last_names(own[key]) for key in ("backbone", "clip", "settings")}
        record = {"format": FORMAT, **own, "shortened": [*paths], "tensors": _digest(content)}
        if warning := self.manifest.warning:
            record = {"warning": warning} | record
        record["checksum"] = fingerprint(record)
        text = json.dumps(record, indent=2, ensure_ascii=False) + "\n"
        files = {TENSORS: content, CARD: card.encode(), MANIFEST: text.encode()}
        check_place(folder)
        try:
            for name, data in files.items():
                write_atomically(folder / name, data)
        except OSError as error:
            raise _unwritable(folder, error) from error
        paths.pop("method", None)  # Only the user names code to run.
        if paths:
            remember(self.manifest.run, paths)

    @classmethod
    def read(cls, folder: Path) -> Self:
        record = _read_manifest(folder)
        content = _read(folder, TENSORS)
        if _digest(content) != record["tensors"]:
            raise _damaged(folder, f"{TENSORS} is not the file that was exported")
        record = _with_trusted_method(record, folder)
        try:
            export = cls(_with_paths(ModelManifest.model_validate(record)), from_bytes(content))
            _ = export.settings  # Raises if this version cannot use them.
        except (ValidationError, InputError) as error:
            cause = explain(error) if isinstance(error, ValidationError) else error
            raise InputError(
                f"The model in {folder} was made by fedsim {record.get('version')}, and this "
                f"version cannot use it ({cause}). Upgrade fedsim."
            ) from error
        return export


def check_place(folder: Path) -> None:
    try:
        if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
            raise InputError(f"{folder} exists already. Give --to a new or empty folder.")
    except OSError as error:
        raise _unwritable(folder, error) from error


def prevalence_at(site: Holdings, classes: list[str]) -> dict[str, float]:
    """Each class gets one case more, so that none is ruled out. A withheld one has just that."""
    counts = {
        name: 1 + (site.train[name] + site.validation.get(name, 0) if name in site.taught else 0)
        for name in classes
    }
    return {name: float(f"{n / sum(counts.values()):.2g}") for name, n in counts.items()}


def taught_patients(site: Holdings) -> int:
    """A site tells only how many it has in all. If it does not, its counts are of patients."""
    if not site.patients:
        return site.training_cases
    return max(1, round(site.patients * site.training_cases / max(1, sum(site.splits.values()))))


def main_scores(scores: dict[str, Any]) -> dict[str, Any]:
    """A manifest's `results`: of a part of a report, and of each class or structure in it."""
    kept = {key: scores[key] for key in _SCORES if key in scores}
    kept["intervals"] = {key: each for key, each in scores["intervals"].items() if key in kept}
    for kind in {task.rows.key for task in TASKS.values()} & scores.keys():
        kept[kind] = {name: main_scores(each) for name, each in scores[kind].items()}
    return kept


def _read_manifest(folder: Path) -> dict[str, Any]:
    if not any((folder / name).exists() for name in (MANIFEST, CARD)):
        raise InputError(
            f"{folder} is not an exported model. Give the folder that "
            "'fedsim export --to DIR' wrote."
        )
    try:
        record = json.loads(_read(folder, MANIFEST))
    except ValueError as error:
        raise _damaged(folder, f"{MANIFEST} is not JSON") from error
    if not (isinstance(record, dict) and isinstance(record.get("format"), int)):
        raise _damaged(folder, f"{MANIFEST} names no format")
    if record["format"] > FORMAT:
        raise InputError(
            f"The model in {folder} has format {record['format']}, from a newer fedsim. "
            f"This one reads formats up to {FORMAT}. Upgrade fedsim."
        )
    if record.pop("checksum", None) != fingerprint(record):
        raise _damaged(folder, f"{MANIFEST} has been changed")
    return record


def _with_paths(manifest: ModelManifest) -> ModelManifest:
    """As they were before the export, if this machine made it."""
    paths = {k: v for k, v in remembered(manifest.run).items() if k in manifest.shortened}
    paths.pop("method", None)
    own = manifest.model_dump()
    own["shortened"] = [key for key in manifest.shortened if key not in paths]
    for key, value in paths.items():
        *sections, name = key.split(".")
        table = own["settings"]
        for section in sections:
            table = table.setdefault(section, {})
        table[name] = value
    own["backbone"]["name"] = paths.get("backbone.name", manifest.backbone.name)
    return ModelManifest.model_validate(own)


def _with_trusted_method(record: dict[str, Any], folder: Path) -> dict[str, Any]:
    """A model may come from anyone, so it never brings code, nor points to any.

    It gets what this machine's user has named, installed or defined, if that is what trained it.
    """
    settings = record.get("settings")
    if not (isinstance(settings, dict) and (own := own_method(settings.get("method")))):
        return record
    taught = record.get("method")
    if own.file:
        method = _trusted_file(own.file.name, own.name, taught, folder)
    elif taught != method_fingerprint(method := own.name):
        raise InputError(
            f"The installed '{method}' is not the code that trained the model in {folder}. "
            "Install its package as it was then."
        )
    method_type(method, str(settings.get("task")))
    return record | {"settings": settings | {"method": method}}


def _trusted_file(name: str, attribute: str, taught: str | None, folder: Path) -> str:
    for saved in sorted(methods_folder().glob("*/*.py")):  # From the user's own notebooks.
        method = f"{saved}:{attribute}"
        if saved.stem == attribute and taught == method_fingerprint(method):
            return method
    if not (file := os.environ.get("FEDSIM_METHOD_FILE")):
        raise InputError(
            f"The model in {folder} needs the method '{attribute}' from the file {name}. "
            "If you have that file and trust its code, set FEDSIM_METHOD_FILE to its path."
        )
    method = anchor_method(f"{file}:{attribute}")
    # A run of fedsim 0.2 took the fingerprint of the file alone.
    if taught and all(taught != method_fingerprint(method, imports=i) for i in (True, False)):
        raise InputError(
            f"{file}, or a file that it imports, is not the code that trained the model in "
            f"{folder}. Set FEDSIM_METHOD_FILE to {name} as it was then."
        )
    return method


def _read(folder: Path, name: str) -> bytes:
    try:
        return (folder / name).read_bytes()
    except OSError as error:
        raise _damaged(folder, f"cannot read {name} ({error.strerror})") from error


def _unwritable(folder: Path, error: OSError) -> InputError:
    return InputError(f"Cannot write to {folder}: {error.strerror}. Give --to another folder.")


def _damaged(folder: Path, cause: str) -> InputError:
    return InputError(f"The model in {folder} is damaged: {cause}. Copy or export it again.")


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
