"""Whether a scan is of the kind that a model learnt from."""

from fedsim.errors import InputError
from fedsim.io.export import ModelManifest
from fedsim.settings.sections import ImageSettings
from sites.cases.intensities import scaling
from sites.imaging import Scan

_SILENT = ("", "OT", "SC")
"""Codes that tell nothing: 'other' and 'secondary capture'."""
_SAME = {"CR": "DX"}
"""Both are plain radiographs."""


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
