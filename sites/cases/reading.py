"""Read and fingerprint a case, whether it is a file, a folder or files picked from a folder."""

from dataclasses import replace
from pathlib import Path

from fedsim.errors import InputError
from fedsim.fingerprints import file_fingerprint, fingerprint
from fedsim.settings.sections import ImageSettings
from sites.cases.intensities import each_frame, is_blank, lacks_hounsfield_units, scaling
from sites.cases.opening import open_case
from sites.cases.regions import marked
from sites.catalogue.case import Case
from sites.imaging import Scan
from sites.imaging.formats import scan_files
from sites.imaging.guard import absent
from sites.imaging.scan import Unfit

KEY_PREFIX = 32


def read_case(
    root: Path, case: Case, settings: ImageSettings, *, every_frame: bool = False
) -> Scan:
    """A scan that is fit to learn from or to judge. Any other raises `InputError`.

    `every_frame` is for a caller that looks at all of a cine loop, and not at one frame of it.
    """
    scan, path = reread_case(root, case, settings), root / case.file
    for note in scan.notes:
        if isinstance(note, Unfit):
            raise InputError(f"{path} cannot be used: {note[0].lower()}{note[1:]}")
    if next(each_frame(scan, settings), None) is None:
        if scaling(scan, settings) == "window" and scan.pixels.min() < scan.pixels.max():
            raise InputError(
                f"{path} is blank in the CT window: its values run from {scan.measured.min():g} to "
                f"{scan.measured.max():g}. Save it in Hounsfield units, or give an image.window "
                "that shows it."
            )
        raise InputError(f"{path} is blank: it is one flat colour. Replace it, or leave it out.")
    if (settings.version > 1 or settings.modality) and lacks_hounsfield_units(scan, settings):
        raise InputError(
            f"{path} is taken for CT, but its values, from {scan.measured.min():g} to "
            f"{scan.measured.max():g}, are no Hounsfield units. Give it as DICOM, or as NIfTI or "
            "TIFF in which water is 0 and air -1000."
        )
    if every_frame or scan.frames == 1:
        return scan
    if is_blank(scan, settings):
        raise InputError(
            f"{path} is a loop whose {settings.frame} frame, which stands for it, is blank. "
            "Save the frame that shows the finding as a picture, or choose another image.frame."
        )
    chosen = "the mean of its frames" if settings.frame == "mean" else f"its {settings.frame} frame"
    return replace(scan, notes=(*scan.notes, f"It is a loop, and {chosen} alone stands for it."))


def reread_case(root: Path, case: Case, settings: ImageSettings) -> Scan:
    """A case that a run has accepted already."""
    return marked(root, case, open_case(root, case, settings), settings)


def case_fingerprint(root: Path, case: Case) -> str:
    """Of the content alone, so that renaming or moving files changes nothing."""
    path = root / case.file
    try:
        files = [root / part for part in case.parts] or scan_files(path)
        digests = sorted(map(file_fingerprint, files))
    except FileNotFoundError as error:
        raise InputError(absent(error.filename)) from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error
    return digests[0] if len(digests) == 1 else fingerprint(digests)


def mask_fingerprint(root: Path, case: Case) -> str:
    return case_fingerprint(root, Case(case.mask, case.label))


def region_fingerprint(root: Path, case: Case) -> str:
    """Of all that decides where the case is cropped. Blank if it is not."""
    if not (crop := case.crop):
        return ""
    mask = mask_fingerprint(root, case) if crop.box is None and case.mask else None
    return fingerprint(crop.box, mask, crop.structures)


def feature_key(digest: str, region: str) -> str:
    """It begins as the image's fingerprint does, so an erasure finds the crop of every mask."""
    return digest[:KEY_PREFIX] + fingerprint(digest, region)[KEY_PREFIX:] if region else digest
