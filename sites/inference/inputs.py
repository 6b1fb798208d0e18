"""The images among the files and folders that a user names or uploads."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from fedsim.errors import InputError, first_few
from fedsim.io.export import ModelManifest
from sites.catalogue.case import Case, Listing
from sites.catalogue.files import folder_of, masks_among, site_files, without_suffix
from sites.catalogue.pacs import Series, find_series
from sites.imaging import Scan
from sites.imaging.dicom.headers import read_header
from sites.imaging.formats import detect_format
from sites.inference.beside import Tables
from sites.inference.intake import SeriesRule, series_name
from sites.inference.trained import TrainedModel

ATTENTION_SUFFIX = ".attention.png"


class Input(NamedTuple):
    case: Case
    """With paths from the working folder. Reading a bad one says what is wrong."""
    series: str | None = None
    problem: str | None = None
    """Why it gets no answer, where that is known before it is read."""
    joins: tuple[str, ...] = ()
    """What it has in common with the other images of its case, if a table gives it one."""
    listed: int = 1
    """How many images that table has for the case."""


@dataclass
class Inputs:
    found: list[Input] = field(default_factory=list)
    """Each once."""
    notes: list[str] = field(default_factory=list)
    """What was passed over."""


def find_inputs(paths: Iterable[Path], model: ModelManifest, series: Sequence[str] = ()) -> Inputs:
    """A file is always a case. In a folder, DICOM slices are stacked for a model of volumes.

    `series` names those to read, in place of the model's own rule. If the model needs regions or
    joins cases, they come from a table beside the images.
    """
    inputs, rule = Inputs(), SeriesRule.of(model, series)
    for path in paths:
        if not os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises in a locked folder.
            inputs.found += _cases(path, path.parent, [path.name], rule, inputs.notes)
            continue
        files, found = _files(path)
        found += _cases(path, path, _images(path, files, inputs.notes), rule, inputs.notes)
        # An empty folder stays as a case, and is reported like any other that cannot be read.
        found = found or [Input(Case(str(path), ""))]
        inputs.found += sorted(found, key=lambda each: each.case.file)
    inputs.found = list(dict.fromkeys(inputs.found))
    if (region := model.settings.get("region", {}).get("by")) or model.settings.get("by_case"):
        tables = Tables(region, by_case=bool(model.settings.get("by_case")))
        inputs.found = _as_listed(inputs, tables, rule)
    if not inputs.found:
        raise InputError("Name at least one image file or folder.")
    return inputs


def read_upload(model: TrainedModel, name: str, content: bytes) -> tuple[Scan, str | None]:
    """The scan and series in one file from a web page.

    An InputError gives the cause alone: advice about folders and options would be of no use there.
    The readers need a file, so there is one, for this user alone, while they read.
    """
    with TemporaryDirectory() as folder:
        path = Path(folder, "upload")
        path.write_bytes(content)
        if not detect_format(path):
            raise InputError(f"{name} is damaged, or is not in a format that fedsim reads.")
        ((case, series, problem, *_),) = find_inputs([path], model.manifest).found
        try:
            if problem:
                raise InputError(problem)
            return model.read(case), series
        except InputError as error:
            cause = str(error).replace(str(path), "\0").partition(". ")[0].removesuffix(".")
            raise InputError(cause.replace("\0", name) + ".") from None


def _as_listed(inputs: Inputs, tables: Tables, rule: SeriesRule) -> list[Input]:
    """With the region and the case that a table beside each gives it, and without the masks."""
    found, masks = [], []
    rows = [tables.row_of(each.case) for each in inputs.found]
    for each, row in zip(inputs.found, rows, strict=True):
        if row:
            own = row.case
            case = replace(each.case, mask=own.mask, crop=own.crop, case_id=own.case_id)
            # The table says which of a study's series are meant.
            problem = None if tables.by_case and rule.or_only else each.problem
            found.append(Input(case, each.series, problem, row.joins, row.listed))
        elif tables.is_mask(each.case):
            masks.append(each.case.file)
        else:
            found.append(each)
    if masks:
        inputs.notes.append(f"Passed over what a table names as masks: {first_few(masks, 3)}.")
    return found


def _files(folder: Path) -> tuple[list[str], list[Input]]:
    """Those below it, and the folders that cannot be looked into."""
    locked: list[str] = []
    try:
        files = list(site_files(folder, unreadable=locked.append))
    except InputError as error:
        return [], [Input(Case(str(folder), ""), problem=str(error))]
    except OSError:
        files, locked = [], [""]
    return files, [
        Input(Case(str(path), ""), problem=f"Cannot read {path}. Check its permissions.")
        for path in (folder / name for name in locked)
    ]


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
    """One that is damaged or locked counts, so that it is reported."""
    found = detect_format(folder / file)
    if found != "DICOM":
        return bool(found) or without_suffix(file) != file or not os.access(folder / file, os.R_OK)
    try:
        return read_header(folder / file) is not None
    except InputError:
        return True


def _cases(
    named: Path, folder: Path, images: list[str], rule: SeriesRule, notes: list[str]
) -> Iterator[Input]:
    """`images` lie below `folder`, and `named` is what the user called them."""
    found = find_series(folder, images, Listing())
    in_series = {file for series in found for file in series.files}
    rest = [file for file in images if file not in in_series]
    yield from (Input(Case(str(folder / file), "")) for file in rest)
    homes = Counter(folder_of(series.files[0]) for series in found if series.is_stack)
    studies, passed = defaultdict(list), []
    for series in found:
        header = series.header
        studies[header.patient_id, header.study_uid or folder_of(series.files[0])].append(series)
    for study in studies.values():
        # Scouts and screen captures lie beside a study's volumes.
        fitting = [series for series in study if series.is_volume or not rule.volumes] or study
        try:
            places = rule.choose([series.header for series in fitting])
            chosen, problem = [fitting[place] for place in places], None
        except ValueError as error:
            chosen, problem = fitting, f"{named} {error}"
        passed += [series for series in study if series not in chosen]
        for series in chosen:
            cases = [Case(str(folder / file), "") for file in series.files]
            if rule.volumes and series.is_stack:
                cases = [_stacked(folder, series, homes, rest)]
            yield from (Input(case, series_name(series.header), problem) for case in cases)
    if passed:
        names = dict.fromkeys(f"'{series_name(s.header) or s.files[0]}'" for s in passed)
        notes.append(f"Passed over other series in {named}: {first_few(names)}.")


def _stacked(folder: Path, series: Series, homes: Counter[str], rest: list[str]) -> Case:
    home = folder_of(series.files[0])
    name = home if homes[home] == 1 else f"{home}/series {series.header.series_uid}"
    # A damaged file beside the slices may be the first or last of them, which leaves no gap.
    beside = [file for file in rest if folder_of(file) == home and _is_damaged(folder, file)]
    parts = tuple(str(folder / file) for file in (*series.files, *beside))
    return Case(str(folder / name), "", parts=parts)


def _is_damaged(folder: Path, file: str) -> bool:
    listing = Listing()
    find_series(folder, [file], listing)
    return bool(listing.unreadable)
