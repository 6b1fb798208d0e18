"""Check the sites against each other. A problem is given to each site that it concerns."""

import re
from collections import defaultdict
from difflib import get_close_matches
from itertools import combinations

from fedsim.config import Task
from fedsim.errors import first_few
from fedsim.protocol import SOLE_STRUCTURE
from sites.case import Case
from sites.check.findings import SiteFindings

_MOST_CLASSES = 1000
# Names such as 'grade 1' and 'grade 2', or 'typical' and 'atypical', are meant to differ.
_GRADE = re.compile(r"\d+[a-d]?\b|\d+|\b(?:[ivx]+|[a-z])\b")
_OPPOSITES = ("a", "ab", "non", "no", "not", "un", "in", "pre", "fe")


def check_duplicates(sites: list[SiteFindings]) -> None:
    copies: dict[bytes, list[tuple[SiteFindings, Case]]] = defaultdict(list)
    for site in sites:
        for case in site.cases:
            if case.file in site.pixels:
                copies[site.pixels[case.file]].append((site, case))
    for group in (group for group in copies.values() if len(group) > 1):
        names = [f"{site.spec.name}/{case.file}" for site, case in group]
        if len(labels := sorted({case.label for _, case in group if case.label})) > 1:
            kind, harm = "conflict", f"with conflicting labels ({first_few(labels)})"
        else:
            kind, harm = "duplicate", "which can put one image in both training and test"
        text = f"Duplicate images, {harm}: {first_few(names)}. Keep one."
        for site in {site.spec.name: site for site, _ in group}.values():
            site.warn(kind, text)


def check_patients(sites: list[SiteFindings]) -> None:
    given = [{c.patient_id: c.split for c in site.cases if c.patient_id} for site in sites]
    for (one, ours), (other, theirs) in combinations(zip(sites, given, strict=True), 2):
        shared, names = (
            sorted(ours.keys() & theirs.keys()),
            f"{one.spec.name} and {other.spec.name}",
        )
        if one.spec.hospital and one.spec.hospital == other.spec.hospital:
            shared = [patient for patient in shared if ours[patient] != theirs[patient]]
            text = (
                f"Patients of {one.spec.hospital} are given different splits at {names}: "
                f"{first_few(shared)}. Give each one split, or remove the split columns."
            )
        else:
            text = (
                f"The same patient ids occur at two sites, {names}: {first_few(shared)}. If they "
                "are the same people, give both sites one hospital in federation.toml, so that "
                "each patient stays in one split."
            )
        for site in (one, other) if shared else ():
            site.warn("patients", text)


def check_class_names(sites: list[SiteFindings]) -> None:
    homes = defaultdict(list)
    for site in sites:
        for label in site.classes:
            homes[label].append(site)
    labels = sorted(homes)[:_MOST_CLASSES]
    for index, one in enumerate(labels):
        for other in labels[index + 1 :]:
            apart = not any(site is home for site in homes[one] for home in homes[other])
            if _alike(one, other) or (apart and _abbreviates(*sorted((one, other), key=len))):
                text = (
                    f"The class names '{one}' and '{other}' are nearly identical. If they are one "
                    f'class, put "{one}" = "{other}" under [aliases] in federation.toml.'
                )
                for site in {s.spec.name: s for s in homes[one] + homes[other]}.values():
                    site.warn("classes", text)


def check_classes(sites: list[SiteFindings], task: Task) -> list[str]:
    """What a run refuses once it has heard from every site."""
    labels = {label for site in sites for label in site.classes}
    if task == "classification" and len(labels) == 1:
        return [
            f"Every case has the label '{labels.pop()}', so there is nothing to tell apart. "
            "Check the label column, or the class folders."
        ]
    if task == "segmentation" and SOLE_STRUCTURE in labels and len(labels) > 1:
        sole = first_few(site.spec.name for site in sites if SOLE_STRUCTURE in site.classes)
        return [
            f"The masks at {sole} hold one structure, and those elsewhere several. Say which "
            "values are the same structure, under [structures] in federation.toml."
        ]
    return []


def check_dimensions(sites: list[SiteFindings]) -> None:
    flat = [site for site in sites if site.is_volume is False]
    solid = [site for site in sites if site.is_volume]
    for site in min(solid, flat, key=len):
        site.stop(
            "dimensions",
            f"The federation mixes 2D sites ({first_few(s.spec.name for s in flat)}) with 3D sites "
            f"({first_few(s.spec.name for s in solid)}). Make a federation of each kind.",
        )


def check_chronology(sites: list[SiteFindings]) -> None:
    """For a federation that gives no `order`."""
    for site in sites:
        if site.cases and not site.joined:
            site.warn(
                "date",
                f"{site.spec.name} has no date, so a chronological run would be refused. Give "
                "order or joined in federation.toml, add an acquired column, or run with "
                "--schedule listed.",
            )
            site.needs.append("--schedule listed")
    dated = [(site, site.joined) for site in sites if site.joined]
    for (one, first), (other, second) in combinations(dated, 2):
        unsure = [site for site in (one, other) if site.earliest_at_most]
        ends = (one.earliest_at_most or first, other.earliest_at_most or second)
        for site in unsure if max(first, second) <= min(ends) else ():
            site.stop(
                "date",
                f"Ambiguous dates leave open whether {one.spec.name} or {other.spec.name} came "
                f'first. Put date_order = "dmy" or "mdy" under [sites.{site.spec.name}] in '
                "federation.toml.",
            )


def _alike(one: str, other: str) -> bool:
    short, long = sorted((re.sub(r"[\W_]", "", name) for name in (one, other)), key=len)
    if short == long:
        return one.rstrip("+-") != other.rstrip("+-")
    if _GRADE.findall(one) != _GRADE.findall(other) or long.removesuffix(short) in _OPPOSITES:
        return False
    return len(short) > 3 and bool(get_close_matches(short, [long], cutoff=0.82))


def _abbreviates(short: str, long: str) -> bool:
    initials = "".join(word[0] for word in long.split())
    return len(short) > 2 and short.isalpha() and short in (initials, long[: len(short)])
