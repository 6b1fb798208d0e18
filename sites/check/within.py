"""Check one site by itself."""

import hashlib
import os
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedsim.config import Settings
from fedsim.errors import InputError, first_few
from fedsim.protocol import taught
from sites.case import Case
from sites.check.findings import Problem, SiteFindings
from sites.decoding import inspect_each, mixed_dimensions
from sites.errors import DataError
from sites.federation import SiteSpec
from sites.files import masks_among, site_files, without_suffix
from sites.masks import MaskValues, inspect_mask, make_legend
from sites.pacs import STUDY_AS_PATIENT
from sites.reading import read_case
from sites.splits import split_cases
from sites.survey import survey

_PLAIN_VALUES = 8
_SAMPLED = 20_000


class _Summary(NamedTuple):
    pixels: bytes
    is_volume: bool
    format: str
    scanner: str
    notes: tuple[str, ...]
    mask: MaskValues | None
    is_plain: bool


def check_site(spec: SiteSpec, settings: Settings) -> SiteFindings:
    listing = survey(spec, settings.task)
    site = SiteFindings(
        spec, listing.cases, listing.left_out, listing.notes, listing.earliest_at_most
    )
    site.stop("listing", *listing.problems)
    site.warn("left out", *listing.warnings)
    _decode(site, settings, listing.unreadable)
    _check_masks(site, settings)
    _check_patient_ids(site)
    if not listing.problems:
        _note_unused(site)
    _check_splits(site, settings, complete=not listing.problems)
    if len(site.scanners) > 1:
        scanners = first_few(f"{name} ({count})" for name, count in site.scanners.most_common())
        site.warn(
            "scanner",
            f"The scanner changes within {spec.name}: {scanners}. To measure what that does, "
            "make each scanner a site, with one hospital named for all of them.",
        )
    return site


def _summarise(root: Path, case: Case, settings: Settings) -> _Summary:
    scan = read_case(root, case, settings.image)
    segments, pixels = settings.task == "segmentation", scan.pixels
    mask = inspect_mask(root, case, scan, settings.image) if segments else None
    if not scan.is_volume and (pixels[..., 1:] == pixels[..., :1]).all():
        pixels = pixels[..., :1]  # A grey picture is the same picture when it is saved in colour.
    digest = hashlib.sha256(str(pixels.shape).encode())
    digest.update(np.ascontiguousarray(pixels).data)
    return _Summary(
        digest.digest(),
        scan.is_volume,
        scan.format,
        scan.scanner,
        scan.notes,
        mask,
        _is_plain(pixels),
    )


def _is_plain(pixels: NDArray[np.float32]) -> bool:
    """Whether it has as few values as a mask. A sample settles that for nearly every image."""
    sample = pixels.flat[:: pixels.size // _SAMPLED + 1]
    return all(len(np.unique(values)) <= _PLAIN_VALUES for values in (sample, pixels))


def _decode(site: SiteFindings, settings: Settings, unreadable: list[str]) -> None:
    root, is_volume = site.spec.path, {}
    noted, plain = defaultdict(list), []
    for case, result in inspect_each(site.cases, lambda case: _summarise(root, case, settings)):
        if isinstance(result, InputError):
            unreadable.append(str(result))
            continue
        site.pixels[case.file], is_volume[case.file] = result.pixels, result.is_volume
        site.formats[result.format] += 1
        if result.mask:
            site.masks[case.file] = result.mask
        if result.scanner:
            site.scanners[result.scanner] += 1
        if result.is_plain:
            plain.append(case.file)
        for note in result.notes:
            noted[note].append(case.file)
    site.notes += [f"{first_few(files, 2)}: {note}" for note, files in noted.items()]
    if 0 < len(plain) < len(site.pixels):
        site.warn(
            "plain",
            f"Some images at {site.spec.name} are blank, or have as few values as a mask: "
            f"{first_few(plain)}. If they are no scans, leave them out.",
        )
    unreadable = list(dict.fromkeys(unreadable))
    stops = not (settings.skip_bad_files and site.pixels)
    site.problems += [Problem("unreadable", text, stops) for text in unreadable]
    site.left_out["unreadable"] = 0 if stops else len(unreadable)
    site.stop("dimensions", *mixed_dimensions(root, is_volume))
    if len(kinds := set(is_volume.values())) == 1:
        site.is_volume = kinds.pop()


def _check_masks(site: SiteFindings, settings: Settings) -> None:
    root = site.spec.path
    if settings.task == "segmentation":
        try:
            site.legend = make_legend(site.spec, site.masks.values()) if site.masks else None
        except InputError as error:
            site.stop("masks", str(error))
        return
    if gone := [c.mask for c in site.cases if c.mask and not os.path.lexists(root / c.mask)]:
        site.warn(
            "masks", f"Masks are missing from {root}: {first_few(gone)}. Correct their names."
        )
    if site.cases and not site.classes:
        site.notes.append(
            "It has masks but no labels, so a classification run would be refused. "
            "To check the masks, give --task segmentation."
        )
        site.needs.append("--task segmentation")


def _note_unused(site: SiteFindings) -> None:
    """A table that was cut short, or saved while filtered, shows in nothing else."""
    used = {name for case in site.cases for name in (case.file, case.mask, *case.parts)}
    with suppress(OSError):  # A folder that no case needs may be closed.
        files = [file for file in site_files(site.spec.path) if without_suffix(file) != file]
        masks = masks_among(files)
        if unused := [
            file
            for file in files
            if file not in masks
            and used.isdisjoint((file, (site.spec.path / file).as_posix()))
            and used.isdisjoint(map(str, PurePosixPath(file).parents))
        ]:
            site.notes.append(f"Image files that belong to no case: {first_few(unused, 3)}.")


def _check_patient_ids(site: SiteFindings) -> None:
    ids = [case.patient_id for case in site.cases]
    if absent := sum(not name or name.startswith(STUDY_AS_PATIENT) for name in ids):
        site.warn(
            "patients",
            f"{absent} of {len(site.cases)} cases at {site.spec.name} have no patient id, so one "
            "patient's images can fall in both training and test, which inflates the scores. "
            "If any patient has several, give each a patient_id in a table.",
        )
    spellings = defaultdict(set)
    for case in site.cases:
        if case.patient_id.isdecimal():
            spellings[case.patient_id.lstrip("0")].add(case.patient_id)
    if alike := [" and ".join(sorted(ids)) for ids in spellings.values() if len(ids) > 1]:
        site.warn(
            "patients",
            f"Patient ids at {site.spec.name} differ only in leading zeros, and count as "
            f"different patients: {first_few(alike)}. If they are one, spell them alike.",
        )


def _check_splits(site: SiteFindings, settings: Settings, *, complete: bool) -> None:
    """Sizes are judged only where the listing is `complete`, as they would follow from a fault."""
    spec, least = site.spec, settings.min_class_size
    cases = [replace(c, label=c.label or "+".join(site.classes_of(c))) for c in site.cases]
    if settings.skip_bad_files:
        cases = [case for case in cases if case.file in site.pixels]
    try:
        cases = split_cases(cases, settings.split, settings.split_seed, spec.name, spec.hospital)
    except DataError as error:
        site.stop("splits", *error.problems)
        return
    if not (complete and cases and site.classes):
        return
    train = Counter(name for c in cases if c.split == "train" for name in site.classes_of(c))
    if not (kept := taught(train, least)):
        site.stop(
            "size",
            f"{spec.name} has too few training cases ({train.total()}): a site needs at least "
            f"{least} in one class. Add cases, leave the site out, or lower min_class_size.",
        )
        return
    if withheld := sorted(site.classes.keys() - kept):
        site.notes.append(
            f"With fewer than {least} training cases, these classes are withheld here: "
            f"{first_few(withheld)}."
        )
    if settings.split.test and not any(case.split == "test" for case in cases):
        site.warn(
            "size",
            f"{spec.name} has no test case among its {site.patients} patients, so it gets no "
            "score. Check its patient ids and its split column.",
        )
