"""The images that share a `case_id` are one case, with one patient, one label and one split."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace

from fedsim.errors import first_few
from sites.catalogue.case import Case, Listing
from sites.catalogue.files import may_be_dicom
from sites.catalogue.pacs import tagged
from sites.catalogue.spec import SiteSpec
from sites.catalogue.values.patient_ids import patient_key


def images_by_case(images: Iterable[Case]) -> list[list[Case]]:
    """In the order of each case's first. No case reaches beyond one patient."""
    cases = defaultdict(list)
    for place, each in enumerate(images):
        own = each.case_id and (each.patient, patient_key(each.case_id), each.label, each.split)
        cases[own or place].append(each)
    return list(cases.values())


def standing_for(images: list[Case]) -> Case:
    """The first, in only those subgroups that all of them are in."""
    if not images[1:]:
        return images[0]
    shared = (pair for pair in images[0].subgroups if all(pair in c.subgroups for c in images))
    return replace(images[0], subgroups=tuple(shared))


def each_once(images: Iterable[Case]) -> list[Case]:
    """One for each case, to count them by."""
    return [standing_for(own) for own in images_by_case(images)]


def join_cases(spec: SiteSpec, listing: Listing) -> None:
    """Give each case's images one patient, and refuse those that disagree."""
    members = defaultdict(list)
    for image in (image for image in listing.cases if image.case_id):
        members[patient_key(image.case_id)].append(image)
    if not members:
        listing.warnings.append(
            f"No image at {spec.name} has a case_id, so each is a case of its own. To join them, "
            "fill in that column of the site's table, or name another under "
            f"[sites.{spec.name}.columns] in federation.toml."
        )
        return
    for images in members.values():
        ids = {c.patient: c.patient_id for c in images if c.patient_id}
        name, files = images[0].case_id, first_few(c.file for c in images)
        if len(ids) > 1:
            listing.problems.append(
                f"{spec.path}: the case '{name}' has several patients, "
                f"{first_few(ids.values())} ({files}). Give each case an id of its own."
            )
        elif len({c.label for c in images}) > 1:
            listing.problems.append(
                f"{spec.path}: the images of the case '{name}' have different labels ({files}). "
                "Give each the case's label, or give them different case ids."
            )
    listing.cases = _with_one_patient(listing.cases, members.values())
    if listing.cases_are_patients:
        _doubt_tags(spec, listing, members.values())
    sizes = Counter(map(len, images_by_case(listing.cases)))
    each = ", ".join(f"{sizes[size]} with {size}" for size in sorted(sizes))
    listing.notes.append(
        f"Its {len(listing.cases)} images make {sizes.total()} cases, joined by case_id: "
        + (f"{each}." if len(sizes) <= 5 else f"each has {min(sizes)} to {max(sizes)}.")
    )


def _with_one_patient(images: list[Case], cases: Iterable[list[Case]]) -> list[Case]:
    """Those without an id take their case's, or else stay together with all that it touches."""
    from scipy.cluster.hierarchy import DisjointSet

    links, names = DisjointSet(image.patient for image in images), defaultdict(list)
    for first, *others in (cases := [*cases]):
        for other in others:
            links.merge(first.patient, other.patient)
    for image in (image for own in cases for image in own):
        names[links[image.patient]].append(image)

    def joined(image: Case) -> Case:
        if image.patient_id or not (own := names[links[image.patient]]):
            return image
        mates = [c for c in own if patient_key(c.case_id) == patient_key(image.case_id)]
        if ids := [c.patient_id for c in (*mates, *own) if c.patient_id]:
            return replace(image, patient_id=ids[0], together="")
        known = [c.together for c in own if c.together]
        named = f"case {min(patient_key(c.case_id) for c in own)}"
        return replace(image, together=min(known, default=named))

    return list(map(joined, images))


def _doubt_tags(spec: SiteSpec, listing: Listing, cases: Iterable[list[Case]]) -> None:
    owners = defaultdict(list)
    for first, *_ in cases:
        if may_be_dicom(file := (first.parts or [first.file])[0]):
            owners[tagged(spec.path, Case(file, "")).patient_id].append(first.case_id)
    where = f"under [sites.{spec.name}.columns] in federation.toml"
    if shared := [" and ".join(own[:2]) for who, own in owners.items() if who and own[1:]]:
        listing.problems.append(
            f"{spec.path}: by their DICOM tags, one patient has the cases {first_few(shared, 3)}. "
            f'Add a column patient_id; or put patient_id = "" {where} to go by the tags, or '
            'patient_id = "case_id" if they are different people.'
        )
    listing.warnings.append(
        f"{spec.path} has no column patient_id, so each case counts as a patient. Add one if a "
        f'patient can have several cases; if not, put patient_id = "case_id" {where}.'
    )
