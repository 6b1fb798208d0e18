"""Sites that are folders of images, named for their classes."""

import re
from collections import defaultdict
from dataclasses import replace

from fedsim.errors import first_few
from sites.catalogue.aliases import site_classes
from sites.catalogue.case import SPLIT_NAMES, Case, Listing
from sites.catalogue.files import (
    TABLE_NAMES,
    folder_of,
    masks_among,
    may_be_dicom,
    site_files,
    without_suffix,
)
from sites.catalogue.pacs import find_series, pick_series, tagged
from sites.catalogue.spec import SiteSpec
from sites.errors import DataError
from sites.imaging.dicom.headers import matches_series
from sites.imaging.formats import VOXEL_SUFFIXES, detect_format

_NO_CLASS = {"images", "image", "imgs", "img", "imagestr", "imagests", "dicom", "data", "scans"}
_PATIENT = re.compile(r"(?:patient|pat|subject|sub|case)[ _-]?\d+")
_TABLES = (".csv", ".tsv", ".xlsx", ".xls", ".ods")
_SIDECARS = (".txt", ".md", ".json", ".xml", ".toml", ".cfg", ".bval", ".bvec", ".img", ".img.gz")


def list_folders(spec: SiteSpec, listing: Listing) -> None:
    """Cases from CLASS/image.png, or from train/CLASS/image.png beside test/ and validation/."""
    files = _images(spec, listing)
    if not any("/" in file for file in files):
        raise DataError(
            f"{spec.path} has neither a labels.csv nor class folders with images. Add a table "
            "with the columns file and label, or put each class's images in a sub-folder. "
            "If it is itself a class, give the folder that holds the sites."
        )
    by_split = all(file.split("/")[0].lower() in SPLIT_NAMES for file in files)
    depth = 2 if by_split else 1
    folders = defaultdict(list)
    for file in files:
        folders[folder_of(file)].append(file)
    typed = (file.split("/")[depth - 1] for file in files if file.count("/") >= depth)
    classes, unlabelled = site_classes(typed, spec, listing), set()
    for folder, members in folders.items():
        names = members[0].split("/")[:-1]
        if len(names) < depth:
            listing.problems += [
                f"{spec.path / file} is in no class folder. Move it into one." for file in members
            ]
            continue
        split = SPLIT_NAMES[names[0].lower()] if by_split else None
        case = Case(folder, classes[names[depth - 1]], split=split)
        try:
            cases = _cases(spec, case, members, listing, may_be_series=len(names) > depth)
        except ValueError as error:
            listing.problems.append(f"{spec.path / folder}: {error}")
            continue
        if case.label:
            listing.cases += cases
        else:
            listing.left_out["unlabelled"] += len(cases)
            unlabelled.add(f"'{names[depth - 1]}'")
    if unlabelled:
        listing.warnings.append(
            f"{spec.path}: the images in {first_few(sorted(unlabelled))} are left out, as that "
            "names no class. Move them into their classes' folders to use them."
        )
    _doubt_classes(spec, listing)


def _doubt_classes(spec: SiteSpec, listing: Listing) -> None:
    """Not every folder's name is a class."""
    labels = {case.label for case in listing.cases}
    if labels and labels <= _NO_CLASS:
        listing.problems.append(
            f"{spec.path} has images but no labels. Add a labels.csv with file and label."
        )
    elif len(labels) > 2 and all(map(_PATIENT.fullmatch, labels)):
        listing.problems.append(
            f"The folders of {spec.path} are named for patients, not classes: "
            f"{first_few(sorted(labels), 3)}. Move them into a folder for each class, or add a "
            "labels.csv with file and label."
        )
    elif labels & {"train", "training"}:
        listing.problems.append(
            f"{spec.path} has split folders beside others: {first_few(sorted(labels))}. "
            "Put every class folder inside train, validation or test, or none."
        )
    elif len(labels) == 1 and len(below := {folder_of(c.file) for c in listing.cases}) > 1:
        listing.warnings.append(
            f"All of {spec.path} is read as the one class '{labels.pop()}'. If the classes are "
            f"{first_few(sorted(below), 3)}, give their parent as the site's path in "
            "federation.toml."
        )


def _images(spec: SiteSpec, listing: Listing) -> list[str]:
    files, others = [], []
    for file in site_files(spec.path):
        is_half = file.lower().endswith((".img", ".img.gz"))
        if without_suffix(file) != file or (not is_half and detect_format(spec.path / file)):
            files.append(file)
        elif "/" in file and not file.lower().endswith(_SIDECARS + VOXEL_SUFFIXES):
            others.append(file)
    _doubt_others(spec, others, listing)
    if masks := masks_among(files):
        listing.notes.append(f"These are masks, not cases: {first_few(sorted(masks), 3)}.")
    return [file for file in files if file not in masks]


def _doubt_others(spec: SiteSpec, files: list[str], listing: Listing) -> None:
    """`files` lie in the site's sub-folders and are no images."""
    if tables := [file for file in files if file.lower().endswith(_TABLES)]:
        usual = [file for file in tables if file.lower().rpartition("/")[2] in TABLE_NAMES]
        (listing.problems if usual else listing.warnings).append(
            f"{spec.path}: folders are taken for classes, and {first_few(usual or tables)} is not "
            f'read. If it holds the labels, put table = "{(usual or tables)[0]}" under '
            f"[sites.{spec.name}] in federation.toml; if not, move it away."
        )
    if unread := [file for file in files if not file.lower().endswith(_TABLES)]:
        listing.warnings.append(
            f"{spec.path}: {first_few(unread)} are in formats that are not read, and are no "
            "cases. If they are images, unpack them or convert them to PNG, DICOM or NIfTI."
        )


def _cases(
    spec: SiteSpec, case: Case, files: list[str], listing: Listing, *, may_be_series: bool
) -> list[Case]:
    """The cases among the files of one folder, which is `case.file`."""
    found = find_series(spec.path, files, listing)
    if may_be_series and any(series.is_stack for series in found):
        # Pictures beside the slices are previews.
        picked = pick_series(found, case, spec, listing)
        has_folders = any(path.is_dir() for path in (spec.path / case.file).iterdir())
        return picked if spec.series or has_folders else [tagged(spec.path, case)]
    if any(series.is_stack for series in found):
        listing.notes.append(
            f"Each DICOM slice in {case.file} is a 2D case. For volumes, give each series a folder."
        )
    cases = [replace(case, file=file) for file in files if not may_be_dicom(file)]
    for series in found:
        if not spec.series or matches_series(series.header, spec.series):
            own = [tagged(spec.path, replace(case, file=file)) for file in series.files]
            # Slices that were given a study each are still one scan.
            cases += [replace(c, together=own[0].together) for c in own] if series.is_stack else own
    # A picture or a NIfTI file may have lost its extension, or been given DICOM's.
    return cases + [
        replace(case, file=file)
        for file in files
        if may_be_dicom(file) and detect_format(spec.path / file) not in (None, "DICOM")
    ]
