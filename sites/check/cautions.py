"""What is worth knowing beyond what the gate says: of one site, and of the sites side by side."""

import os
from collections.abc import Sequence
from contextlib import suppress
from itertools import combinations
from pathlib import PurePosixPath

from fedsim.admission import MOST_CLASSES, abbreviates, nearly_identical
from fedsim.errors import first_few
from fedsim.protocol import Holdings
from fedsim.settings.sections import Settings
from fedsim.tasks import TASKS
from sites.cases.splits.sides import Place
from sites.catalogue.files import masks_among, site_files, without_suffix
from sites.check.findings import SiteFindings
from sites.gate import Admission


def check_sites(admission: Admission, settings: Settings) -> list[SiteFindings]:
    """A warning about several sites goes to each of them."""
    sites = [SiteFindings(admission, name) for name in admission.sites]
    for site in sites:
        _check_cases(site, settings)
        sharers = [each for each in sites if each.spec.path == site.spec.path and each.spec.share]
        if site is (together := sharers if site.spec.share else [site])[0]:
            _note_unused(together, sites)
        if (holdings := admission.holdings.get(site.spec.name)) and holdings.taught:
            _check_sizes(site, holdings, settings)
    _check_copies(sites, admission.copies)
    _check_patients(sites)
    _check_class_names(sites)
    return sites


def _check_cases(site: SiteFindings, settings: Settings) -> None:
    name, root, looks = site.spec.name, site.spec.path, site.looks
    if 0 < len(plain := [file for file, look in looks.items() if look.is_plain]) < len(looks):
        site.warn(
            "plain",
            f"Some images at {name} have as few values as a mask: {first_few(plain)}. "
            "If they are no scans, leave them out.",
        )
    if len(site.scanners) > 1:
        scanners = first_few(f"{each} ({count})" for each, count in site.scanners.most_common())
        site.warn(
            "scanner",
            f"The scanner changes within {name}: {scanners}. To measure what that does, "
            "make each scanner a site, with one hospital named for all of them.",
        )
    masks = [case.mask for case in site.cases if case.mask and not TASKS[settings.task].has_masks]
    if gone := [mask for mask in masks if not os.path.lexists(root / mask)]:
        site.warn(
            "masks", f"Masks are missing from {root}: {first_few(gone)}. Correct their names."
        )
    if site.without_patient_id:
        site.warn(
            "patients",
            f"{site.without_patient_id} of {site.count} cases at {name} have no patient id. "
            "One patient's images may then fall in both training and test, so its scores are "
            'labelled "split by image". To mend that, give each a patient_id in a table.',
        )


def _note_unused(together: list[SiteFindings], sites: list[SiteFindings]) -> None:
    """A table that was cut short, or saved while filtered, shows in nothing else.

    The sites that are `together` have one folder and one table.
    """
    if any(each.listing.problems for each in together):
        return
    site, cases = together[0], (case for each in together for case in each.cases)
    used = {name for case in cases for name in (case.file, case.mask, *case.parts)}
    used |= {each.spec.path.name for each in sites if each.spec.path.parent == site.spec.path}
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


def _check_sizes(site: SiteFindings, holdings: Holdings, settings: Settings) -> None:
    if withheld := sorted(holdings.classes.keys() - holdings.taught):
        site.notes.append(
            f"With fewer than {holdings.min_class_size} training patients, these classes are "
            f"withheld here: {first_few(withheld)}."
        )
    if settings.split.test_share and not holdings.splits["test"]:
        site.warn(
            "size",
            f"{holdings.site} has no test case, so it gets no score. Check its patient ids and "
            "its split column.",
        )


def _check_copies(sites: list[SiteFindings], copies: Sequence[list[Place]]) -> None:
    by_name = {site.spec.name: site for site in sites}
    labels = {Place(name, c.file): c.label for name, site in by_name.items() for c in site.cases}
    for group in copies:
        kind, harm = "duplicate", "which count twice, or are left out if their splits differ"
        if len(differing := sorted({labels[place] for place in group} - {""})) > 1:
            kind, harm = "conflict", f"with conflicting labels ({first_few(differing)})"
        names = first_few(f"{place.site}/{place.file}" for place in group)
        for name in dict.fromkeys(place.site for place in group):
            by_name[name].warn(kind, f"Copies of one picture, {harm}: {names}. Keep one.")


def _check_patients(sites: list[SiteFindings]) -> None:
    for one, other in combinations(sites, 2):
        shared = sorted(one.patients[key] for key in one.patients.keys() & other.patients.keys())
        if shared and not (one.spec.hospital and other.spec.hospital):
            text = (
                f"The same patient ids occur at two sites, {one.spec.name} and {other.spec.name}: "
                f"{first_few(shared)}. If they are the same people, give both sites one hospital "
                "in federation.toml."
            )
            one.warn("patients", text)
            other.warn("patients", text)


def _check_class_names(sites: list[SiteFindings]) -> None:
    labels = sorted({label for site in sites for label in site.classes})[:MOST_CLASSES]
    homes = {label: {site for site in sites if label in site.classes} for label in labels}
    for one, other in combinations(labels, 2):
        apart = homes[one].isdisjoint(homes[other])
        if nearly_identical(one, other) or (apart and abbreviates(*sorted((one, other), key=len))):
            for site in homes[one] | homes[other]:
                site.warn(
                    "classes",
                    f"The class names '{one}' and '{other}' are nearly identical. If they are one "
                    f'class, put "{one}" = "{other}" under [aliases] in federation.toml.',
                )
