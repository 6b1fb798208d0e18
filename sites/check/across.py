"""Warnings that come from seeing the sites side by side. Each goes to the sites it concerns."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import combinations

from fedsim.admission import MOST_CLASSES
from fedsim.admission.vocabulary import abbreviates, nearly_identical
from fedsim.errors import first_few
from sites.cases.splits.sides import Place
from sites.check.findings import SiteFindings


def check_copies(sites: list[SiteFindings], copies: Sequence[list[Place]]) -> None:
    by_name = {site.spec.name: site for site in sites}
    labels = {Place(name, c.file): c.label for name, site in by_name.items() for c in site.cases}
    for group in copies:
        kind, harm = "duplicate", "which count twice, or are left out if their splits differ"
        if len(differing := sorted({labels[place] for place in group} - {""})) > 1:
            kind, harm = "conflict", f"with conflicting labels ({first_few(differing)})"
        names = first_few(f"{place.site}/{place.file}" for place in group)
        for name in dict.fromkeys(place.site for place in group):
            by_name[name].warn(kind, f"Copies of one picture, {harm}: {names}. Keep one.")


def check_patients(sites: list[SiteFindings]) -> None:
    ids = [{c.patient: c.patient_id for c in site.cases if c.patient_id} for site in sites]
    for (one, ours), (other, theirs) in combinations(zip(sites, ids, strict=True), 2):
        shared = sorted(ours[key] for key in ours.keys() & theirs.keys())
        if shared and not (one.spec.hospital and one.spec.hospital == other.spec.hospital):
            text = (
                f"The same patient ids occur at two sites, {one.spec.name} and {other.spec.name}: "
                f"{first_few(shared)}. If they are the same people, give both sites one hospital "
                "in federation.toml."
            )
            one.warn("patients", text)
            other.warn("patients", text)


def check_class_names(sites: list[SiteFindings]) -> None:
    homes = defaultdict(list)
    for site in sites:
        for label in site.classes:
            homes[label].append(site)
    labels = sorted(homes)[:MOST_CLASSES]
    for index, one in enumerate(labels):
        for other in labels[index + 1 :]:
            apart = not any(site is home for site in homes[one] for home in homes[other])
            if nearly_identical(one, other) or (
                apart and abbreviates(*sorted((one, other), key=len))
            ):
                text = (
                    f"The class names '{one}' and '{other}' are nearly identical. If they are one "
                    f'class, put "{one}" = "{other}" under [aliases] in federation.toml.'
                )
                for site in {s.spec.name: s for s in homes[one] + homes[other]}.values():
                    site.warn("classes", text)
