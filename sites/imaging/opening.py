"""Hand a file to the reader of its format, or find the one series among DICOM files and read it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from fedsim.errors import InputError, first_few
from sites.imaging.dicom.files import open_header
from sites.imaging.dicom.headers import (
    DicomHeader,
    best_series,
    is_image,
    object_name,
    series_keys,
    summarise,
)
from sites.imaging.dicom.scans import read_dicom
from sites.imaging.formats import DICOM_SUFFIXES, GZIP, VOXEL_SUFFIXES, detect_format, folder_files
from sites.imaging.guard import reading
from sites.imaging.itk.metaimage import read_metaimage
from sites.imaging.itk.nrrd import read_nrrd
from sites.imaging.nifti import read_nifti
from sites.imaging.pictures import read_picture
from sites.imaging.scan import Scan

if TYPE_CHECKING:
    from pydicom import Dataset

_ZIP = b"PK\x03\x04"
_OTHER_PICTURES = {
    "a WebP picture": b"WEBP",
    "a GIF": b"GIF8",
    "a HEIC picture": b"ftyphei",
    "an AVIF picture": b"ftypavi",
    "a JPEG 2000 picture outside DICOM": b"jP  \r\n",
}
_PACKED_NIFTI = (".nii.gz", ".hdr.gz", ".img.gz")


def read_scan(
    path: str | PathLike[str],
    *,
    series: str | None = None,
    volume: int | None = None,
    use_window: bool = True,
) -> Scan:
    """Read a PNG, JPEG, TIFF, BMP, DICOM, NIfTI, NRRD or MetaImage file, or a series' folder.

    `series` picks one series in a folder by its UID, its number or part of its description.
    `volume` picks one volume of 4D data, from 0; data with only one ignores it.
    `use_window=False` leaves out a DICOM window or VOI LUT, but not rescaling or inversion.

    A file that cannot be read raises `fedsim.errors.InputError` with the cause and the fix.
    Too little memory raises a `MemoryError` that is also a `fedsim.errors.RunError`.
    Several threads may read at once.
    """
    path = Path(path)
    with reading(path):
        if path.is_dir():
            return _read_among(path, folder_files(path), series, volume, use_window)
        match detect_format(path):
            case None:
                raise _unknown(path)
            case "NIfTI":
                return read_nifti(path, volume)
            case "NRRD":
                return read_nrrd(path).scan(volume)
            case "MetaImage":
                return read_metaimage(path).scan(volume)
            case "DICOM":
                header = open_header(path)
                if not is_image(header):
                    raise InputError(
                        f"{path} is DICOM but not an image: it is "
                        f"{object_name(header) or 'damaged, or of an unknown kind'}. Leave it out."
                    )
                return read_dicom(path, {path: header}, volume, use_window)
            case picture:
                return read_picture(path, picture)


def _unknown(path: Path) -> InputError:
    """Says why no format was found. A missing or forbidden file raises its own error."""
    path.stat()
    if path.is_file():
        with path.open("rb") as file:
            head = file.read(12)
        if not head:
            return InputError(f"{path} is empty. Copy it again, or leave it out.")
        for name, signature in _OTHER_PICTURES.items():
            if signature in head:
                return InputError(f"{path} is {name}, which is not read. Save it as PNG.")
        if head.startswith((GZIP, _ZIP)) and not path.name.lower().endswith(_PACKED_NIFTI):
            return InputError(f"{path} is a gzip or zip archive. Unpack it first.")
    if path.name.lower().endswith((".img", ".img.gz")):
        return InputError(
            f"{path} is half of a .hdr/.img pair. Put the .hdr file of the same name beside it."
        )
    if path.name.lower().endswith(VOXEL_SUFFIXES):
        return InputError(
            f"{path} holds bare voxels. Name the .mhd or .nhdr file that describes it."
        )
    return InputError(
        f"{path} is damaged, or is not a PNG, JPEG, TIFF, BMP, DICOM, NIfTI, NRRD or MetaImage "
        "image. Replace it, or leave it out."
    )


def read_series(
    files: Sequence[Path], *, volume: int | None = None, use_window: bool = True
) -> Scan:
    """Read the files of one series, in any order. One file gives what `read_scan` gives."""
    if not files:
        raise InputError("A series has no files. Restore them, or leave the case out.")
    if len(files) == 1:
        return read_scan(files[0], volume=volume, use_window=use_window)
    # The folder may hold thousands of other series, so messages name a file.
    label = files[0].with_name(f"{files[0].name} (with {len(files) - 1} more files)")
    return _read_among(label, files, None, volume, use_window)


def _read_among(
    path: Path, files: Sequence[Path], series: str | None, volume: int | None, use_window: bool
) -> Scan:
    headers, found, notes = {}, [], []
    for file in files:
        with reading(file):
            if (header := _image_header(file)) is None:
                notes.append(f"Skipped {file.name}: it is not a DICOM image.")
                continue
            headers[file] = header
            found.append(summarise(header))
    groups: dict[str, dict[Path, Dataset]] = defaultdict(dict)
    summaries = {}
    for file, summary, key in zip(headers, found, series_keys(found), strict=True):
        groups[key][file] = headers[file]
        summaries[key] = summary
    with reading(path):
        scan = read_dicom(path, groups[_choose(path, summaries, series)], volume, use_window)
    return replace(scan, notes=(*notes, *scan.notes))


def _image_header(file: Path) -> "Dataset | None":
    # A lost first or last slice leaves no gap, so what may be one is never passed over.
    with file.open("rb"):
        found = detect_format(file)
    if found is None and file.suffix.lower() in DICOM_SUFFIXES:
        raise InputError(f"{file} is empty or damaged. Export it again, or remove it.")
    if found != "DICOM":
        return None
    header = open_header(file)
    if not is_image(header):
        return None
    if "Rows" not in header:
        raise InputError(f"{file} is cut short. Export it again, or remove it.")
    return header


def _choose(path: Path, found: dict[str, DicomHeader], series: str | None) -> str:
    if not found:
        raise InputError(
            f"{path} holds no DICOM image. Name an image file, or the folder of a DICOM series."
        )
    keys = [list(found)[place] for place in best_series(list(found.values()), series)]
    if len(keys) == 1:
        return keys[0]
    names = [
        f"number {header.series_number or '?'} '{header.series_description or header.modality}'"
        for header in (found[key] for key in keys or found)
    ]
    if len(set(names)) < len(names):
        names = [f"{name} {key}" for name, key in zip(names, keys or found, strict=True)]
    if not keys:
        problem = f"no series that matches '{series}', only"
    else:
        problem = f"{len(keys)} series" + (f" that match '{series}':" if series else ":")
    raise InputError(
        f"{path} holds {problem} {first_few(names, 8)}. Choose one by its number, UID or "
        "description, with `series` under [sites.NAME] in federation.toml."
    )
