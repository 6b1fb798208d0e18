"""The images among the files and folders that a user names."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from fedsim.errors import InputError, first_few
from sites.case import Case
from sites.files import folder_of, masks_among, site_files, without_suffix
from sites.imaging.formats import detect_format
from sites.imaging.headers import read_header
from sites.listing import Listing
from sites.pacs import find_series

ATTENTION_SUFFIX = ".attention.png"


@dataclass
class Inputs:
    cases: list[Case] = field(default_factory=list)
    """Each once, with paths from the working folder. Reading a bad one says what is wrong."""
    notes: list[str] = field(default_factory=list)
    """What was passed over."""


def find_inputs(paths: Iterable[Path], *, volumes: bool) -> Inputs:
    """A file is always a case. In a folder, DICOM slices are stacked if `volumes` are wanted."""
    inputs = Inputs()
    for path in paths:
        if not path.is_dir():
            inputs.cases.append(Case(str(path), ""))
            continue
        try:
            files = list(site_files(path))
        except OSError as error:
            raise InputError(
                f"Cannot read {error.filename}: {error.strerror}. Check its permissions."
            ) from error
        images = _images(path, files, inputs.notes)
        cases = _stacked(path, images) if volumes else [Case(str(path / f), "") for f in images]
        # An empty folder stays as a case, and is reported like any other that cannot be read.
        inputs.cases += sorted(cases, key=lambda case: case.file) or [Case(str(path), "")]
    inputs.cases = list(dict.fromkeys(inputs.cases))
    if not inputs.cases:
        raise InputError("Name at least one image file or folder.")
    return inputs


def _images(folder: Path, files: list[str], notes: list[str]) -> list[str]:
    files = [file for file in files if not file.endswith(ATTENTION_SUFFIX)]
    # A .hdr stands for its pair.
    files = [f for f in files if not (".img" in f[-7:].lower() and detect_format(folder / f))]
    others = {file for file in files if not _is_image(folder, file)}
    masks = masks_among([file for file in files if file not in others])
    for passed, kind in ((others, "files that are no images"), (masks, "masks")):
        if passed:
            notes.append(f"Passed over {kind} in {folder}: {first_few(sorted(passed), 3)}.")
    return [file for file in files if file not in others and file not in masks]


def _is_image(folder: Path, file: str) -> bool:
    """One that is damaged counts, so that it is reported."""
    found = detect_format(folder / file)
    if found != "DICOM":
        return bool(found) or without_suffix(file) != file
    try:
        return read_header(folder / file) is not None
    except InputError:
        return True


def _stacked(folder: Path, images: list[str]) -> list[Case]:
    stacks = [series for series in find_series(folder, images, Listing()) if series.is_stack]
    slices = {file for series in stacks for file in series.files}
    rest = [file for file in images if file not in slices]
    homes = Counter(folder_of(series.files[0]) for series in stacks)
    cases = []
    for series in stacks:
        home = folder_of(series.files[0])
        name = home if homes[home] == 1 else f"{home}/series {series.header.series_uid}"
        # A damaged file beside the slices may be the first or last of them, which leaves no gap.
        beside = [file for file in rest if folder_of(file) == home and _is_damaged(folder, file)]
        parts = tuple(str(folder / file) for file in (*series.files, *beside))
        cases.append(Case(str(folder / name), "", parts=parts))
    return cases + [Case(str(folder / file), "") for file in rest]


def _is_damaged(folder: Path, file: str) -> bool:
    listing = Listing()
    find_series(folder, [file], listing)
    return bool(listing.unreadable)
