"""Whether a series or a scan is of the kind that a model learnt from."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from fedsim.errors import InputError, first_few
from fedsim.io.export import ModelManifest
from fedsim.settings.sections import ImageSettings
from sites.cases.intensities import scaling
from sites.imaging import Scan
from sites.imaging.dicom.headers import DicomHeader, best_series, is_numbered

_SILENT = ("", "OT", "SC")
"""Codes that tell nothing: 'other' and 'secondary capture'."""
_SAME = {"CR": "DX"}
"""Both are plain radiographs."""


@dataclass(frozen=True)
class SeriesRule:
    """Which series of a DICOM study a model is asked about."""

    volumes: bool
    """Whether the model reads volumes."""
    wanted: tuple[str, ...]
    """Numbers, UIDs or parts of descriptions, of which any one will do."""
    or_only: bool
    """Whether a study's only series will do too, as it did at a site that had no rule."""
    own: bool = True
    """Whether it is the model's, and not the user's."""

    @classmethod
    def of(cls, model: ModelManifest, given: Sequence[str] = ()) -> Self:
        if not all(text.strip() for text in given):
            raise InputError("--series is empty. Give a series' number, UID or description.")
        if given:
            return cls(model.is_volume, tuple(given), or_only=False, own=False)
        rules = list(model.files.series.values()) if model.files else []
        wanted = list(dict.fromkeys(filter(None, rules)))
        if len(wanted) > 1:  # One site's number may be another series at the next.
            wanted = [rule for rule in wanted if not is_numbered(rule)]
        return cls(model.is_volume, tuple(wanted), None in rules or not wanted)

    def choose(self, study: Sequence[DicomHeader]) -> list[int]:
        """Places in `study`: several views, but one volume. Raises ValueError with the cause."""
        found = sorted({place for rule in self.wanted for place in best_series(study, rule)})
        if not found and not self.or_only:
            whose = "The model learnt from" if self.own else "You asked for"
            raise ValueError(
                f"holds no series {' or '.join(map(repr, self.wanted))}, only {_names(study)}. "
                f"{whose} that one. If it has another name here, give that with --series."
            )
        found = found or list(range(len(study)))
        if self.volumes and len(found) > 1:
            raise ValueError(
                f"holds {len(found)} series of one study, and nothing says which kind the model "
                f"learnt from: {_names([study[place] for place in found])}. Choose one by its "
                "number, UID or description, with --series."
            )
        return found


def series_name(header: DicomHeader) -> str | None:
    """Its number and description, as far as it has them."""
    return f"{header.series_number} {header.series_description}".strip() or None


def _names(study: Sequence[DicomHeader]) -> str:
    return first_few((f"'{series_name(each) or each.series_uid}'" for each in study), 8)


def admit(model: ModelManifest, settings: ImageSettings, name: str, scan: Scan) -> None:
    """Raises InputError for a scan to which the model's scores do not apply."""
    if scan.is_volume != model.is_volume:
        fault = "a 2D image, and this model reads 3D volumes. Give a NIfTI file or a series"
        if scan.is_volume:
            fault = "a 3D volume, and this model reads 2D images. Give single slices"
        raise InputError(f"{name} is {fault}.")
    taught = _taught(model)
    own_windows = settings.use_file_window and not (settings.window or scan.is_volume)
    from_dicom = taught or settings.modality == "CT"
    if own_windows and from_dicom and scan.format != "DICOM" and scaling(scan, settings) != "fixed":
        raise InputError(
            f"{name} has no window, and this model learnt through each DICOM file's own. "
            "Give it as DICOM."
        )
    if not taught:
        return
    learnt = f"this model learnt from {' and '.join(taught)}"
    if scan.modality not in _SILENT and _kind(scan.modality) not in map(_kind, taught):
        raise InputError(
            f"{name} is {scan.modality}, and {learnt}. Give it a model that learnt from "
            f"{scan.modality}."
        )
    if "CT" in taught and scaling(scan, settings) == "unknown":
        raise InputError(
            f"{name} does not say whether it is CT, and {learnt}, which it scales differently. "
            "Give it as DICOM."
        )


def remarks(model: ModelManifest, scan: Scan) -> list[str]:
    """What the reader assumed, and what could not be compared."""
    if scan.modality in _SILENT or _taught(model):
        return list(scan.notes)
    return [*scan.notes, f"It is {scan.modality}. The model does not record what its images were."]


def _taught(model: ModelManifest) -> list[str]:
    return [code for code in model.files.modalities if code not in _SILENT] if model.files else []


def _kind(code: str) -> str:
    return _SAME.get(code, code)
