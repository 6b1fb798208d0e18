"""Find the one series among DICOM files, and read it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from fedsim.errors import InputError, first_few
from sites.imaging.dicom.files import open_header
from sites.imaging.dicom.headers import DicomHeader, best_series, is_image, series_keys, summarise
from sites.imaging.dicom.scans import read_dicom
from sites.imaging.formats import detect_format, folder_files
from sites.imaging.guard import reading
from sites.imaging.scan import Scan
from sites.imaging.single import read_file

if TYPE_CHECKING:
    from pydicom import Dataset


def read_series(
    files: Sequence[Path], *, volume: int | None = None, use_window: bool = True
) -> Scan:
    """Read the files of one series, in any order. One file gives what `read_scan` gives."""
    if not files:
        raise InputError("A series has no files. Restore them, or leave the case out.")
    if len(files) == 1:
        return read_file(files[0], volume, use_window)
    # The folder may hold thousands of other series, so messages name a file.
    label = files[0].with_name(f"{files[0].name} (with {len(files) - 1} more files)")
    return _read(label, files, None, volume, use_window)


def read_folder(folder: Path, series: str | None, volume: int | None, use_window: bool) -> Scan:
    return _read(folder, folder_files(folder), series, volume, use_window)


def _read(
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
    if found is None and file.suffix.lower() in (".dcm", ".dicom", ".ima"):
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
    names = [_describe(found[key]) for key in keys or found]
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


def _describe(header: DicomHeader) -> str:
    return f"number {header.series_number or '?'} '{header.series_description or header.modality}'"
