"""Whose each case is, from all that a site's table, tags and names say."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from fedsim.errors import first_few
from sites.catalogue.case import SPLIT_NAMES, Case, Listing
from sites.catalogue.files import folder_of, without_suffix
from sites.catalogue.pacs import STUDY_AS_PATIENT
from sites.catalogue.spec import SiteSpec
from sites.catalogue.values.patient_ids import patient_key

_NUMBER = r"[ _#-]?\d+(?!\d)"
_PATIENT = re.compile(
    rf"(?<![a-z])(?:patient|pat|person|subject|subj|participant|mrn|pid)(?:[ _-]?id)?{_NUMBER}"
    r"|^sub-[a-z]*\d+",
    re.IGNORECASE,
)
# Not P1010001, as cameras number their pictures, nor the tumour stage pT2.
_SHORT = re.compile(r"(?:[^\W\d_]+[ _-]+)*?((?!(?-i:pT)\d(?!\d))pt?[_-]?(\d{1,6}))(?![^\W_])", re.I)
_VIEW = r"left|right|l|r|lt|rt|od|os|[lr]?cc|[lr]?mlo|ap|pa|lat|lateral|frontal|axial"
_PREFIXES = (
    re.compile(r"(\D*\d+)[ _.()-]+[^\W_].*"),
    re.compile(rf"(.+?)(?:[ _-]+(?:{_VIEW}))+(?:[ _-]?\d+)?"),
)
_PERIOD = re.compile(r"(?:19[5-9]|20[0-4])\d(?:[-_.](?:1[0-2]|\d)|[-_]?q[1-4])?")
_NO_ONE = re.compile(
    r"(?:images?|imgs?|pictures?|photos?|data|dataset|files|export|batch|part|set|fold|new|old|raw"
    rf"|originals?|dicom|dcm|png|jpe?g|tiff?|nifti|{_VIEW}|{'|'.join(SPLIT_NAMES)})[ _-]?\d*"
    r"|scans?|\.\."
)


def find_patients(spec: SiteSpec, listing: Listing) -> None:
    """Give each case the id, or failing that the `together`, that keeps its patient on one side.

    The table and the DICOM tags come first, then names such as patient12_left.png.
    """
    cases = _without_blanket_id(listing.cases)
    groups = {}
    if spec.ids_in_names and not all(case.patient_id for case in cases):
        paths = {case.file: _names(case, spec.path) for case in cases}
        cases = _with_named_ids(cases, paths, spec, listing)
        groups = _named_groups(cases, paths, listing)
    cases = _with_one_spelling(_joined(cases, groups))
    named = Counter(case.together for case in cases if case.file in groups and case.together)
    if shared := [name for name, count in named.items() if count > 1]:
        listing.notes.append(
            f"Images that share a sub-folder or the start of their name stay in one split: "
            f"{first_few(shared, 3)}. If those are no patients or scans, {_switch(spec)}."
        )
    listing.cases = cases


def _switch(spec: SiteSpec) -> str:
    return f"put ids_in_names = false under [sites.{spec.name}] in federation.toml"


def _without_blanket_id(cases: list[Case]) -> list[Case]:
    """An id that most of a site's many studies carry is its anonymiser's."""
    studies = {(c.patient_id, c.together) for c in cases if c.together.startswith(STUDY_AS_PATIENT)}
    counts = Counter(name for name, _ in studies)
    blanket = {name for name, count in counts.items() if count >= 10 and 2 * count > len(studies)}
    return [replace(c, patient_id="") if c.patient_id in blanket else c for c in cases]


def _names(case: Case, site: Path) -> list[str]:
    """Its folders, the outermost first, and its own name, which a series of files lacks."""
    stem = without_suffix(case.file)
    if case.parts:
        return [*folder_of(case.file).split("/"), ""]
    is_series = stem == case.file and os.path.isdir(site / stem)  # noqa: PTH112 (never raises)
    return [*stem.split("/"), ""] if is_series else stem.split("/")


def _id_in(name: str, *, is_folder: bool) -> str:
    if match := _PATIENT.search(name):
        return match[0]
    match = _SHORT.match(name)
    # Alone, p1.png is as likely to be picture 1.
    return match[1] if match and (is_folder or match.end() < len(name) or match[2][2:]) else ""


def _with_named_ids(
    cases: list[Case], paths: Mapping[str, list[str]], spec: SiteSpec, listing: Listing
) -> list[Case]:
    # What all paths share, such as the user's home folder, is no one patient's.
    shared = {name for name in next(iter(paths.values())) if all(name in p for p in paths.values())}
    labels = {patient_key(label) for label in listing.labels}
    named = {}
    owners: dict[str, set[str]] = defaultdict(set)
    for case in cases:
        *folders, own = paths[case.file]
        found = [_id_in(name, is_folder=True) for name in folders if name not in shared]
        found.append(_id_in(own, is_folder=False))
        if ids := [name for name in found if name and patient_key(name) not in labels]:
            named[case.file] = ids[0]
            owners[patient_key(ids[0])] |= {case.patient_id} - {""}
    if len(owners) == 1 and len(named) == len(cases):
        return cases
    # A few names that begin very many files are stains, such as p53, or centres.
    in_files = all(name in paths[file][-1] for file, name in named.items())
    if in_files and len(owners) < 5 and len(named) > 20 * len(owners):
        return cases
    found_ids = {
        case.file: min(owners[patient_key(name)], default=name)
        for case in cases
        if not case.patient_id and (name := named.get(case.file))
    }
    cases = [replace(c, patient_id=found_ids[c.file]) if c.file in found_ids else c for c in cases]
    if found_ids:
        file, name = next(iter(found_ids.items()))
        listing.notes.append(
            f"Patient ids are read from names, as '{name}' from {file}. If they are none, "
            f"{_switch(spec)}."
        )
        _refuse_named_leaks([case for case in cases if case.file in found_ids], spec, listing)
    return cases


def _refuse_named_leaks(cases: list[Case], spec: SiteSpec, listing: Listing) -> None:
    splits: dict[str, dict[str, str]] = defaultdict(dict)
    for case in cases:
        if case.split:
            splits[case.patient].setdefault(case.split, case.file)
    if leaks := [" and ".join(files.values()) for files in splits.values() if len(files) > 1]:
        listing.problems.append(
            f"{spec.path}: by their names, these are one patient's images in different splits: "
            f"{first_few(leaks, 3)}. Give each patient one split. If they are different people, "
            f"{_switch(spec)}."
        )


def _named_groups(
    cases: list[Case], paths: Mapping[str, list[str]], listing: Listing
) -> dict[str, str]:
    """By file: the sub-folder, or the start of its name, that may be a patient or a scan."""
    classes = {_letters(label) for label in (*listing.labels, *(case.label for case in cases))}
    in_study = Counter(case.together for case in cases if case.together)
    hints = {}
    for case in cases:
        *folders, own = (name.casefold() for name in paths[case.file])
        starts = [match[1] for pattern in _PREFIXES if (match := pattern.fullmatch(own))]
        # A scanner numbers its files alike for everyone, and its study says more.
        names = [*folders, *starts[: in_study[case.together] < 2]]
        hints[case.file] = [
            name
            for name in names
            if name.strip(".") and _letters(name) not in classes and not _NO_ONE.fullmatch(name)
        ]
    # Each given split may number its own folders from 1.
    splits = {case.file: f" in {case.split}" if case.split else "" for case in cases}
    groups: dict[str, str] = {}
    kinds = len({case.label for case in cases})
    while hints := {file: names for file, names in hints.items() if names and file not in groups}:
        level = {file: patient_key(names.pop(0)) for file, names in hints.items()}
        sizes = Counter(level.values())
        # A few large folders are years, scanners or kinds of lesion, and could not be split.
        numbered = all(re.search(r"\d", name) for name in sizes)
        fewest = max(5, kinds + 3 if numbered else 3 * kinds)
        dated = all(_PERIOD.fullmatch(name) for name in sizes)
        if not dated and (len(sizes) >= fewest or len(level) <= 5 * len(sizes)):
            groups |= {
                file: name + splits[file]
                for file, name in level.items()
                if sizes[name] < len(cases) and sizes[name] <= max(20, len(cases) / 3)
            }
    return groups


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lstrip("0")


def _joined(cases: list[Case], groups: Mapping[str, str]) -> list[Case]:
    """Cases without an id that share a study or a group get one `together`, or its one patient."""
    from scipy.cluster.hierarchy import DisjointSet

    links = {
        case.file: [name for name in (groups.get(case.file), case.together) if name]
        for case in cases
    }
    sets = DisjointSet(name for names in links.values() for name in names)
    owners = defaultdict(set)
    for case in cases:
        if not case.patient_id and links[case.file][1:]:
            sets.merge(*links[case.file])
    for case in cases:
        for name in links[case.file] if case.patient_id else ():
            owners[sets[name]].add(case.patient_id)
    # A folder outlasts any one of its studies.
    first = {
        sets[next(iter(names))]: min(names, key=lambda n: (n.startswith(STUDY_AS_PATIENT), n))
        for names in sets.subsets()
    }

    def joined(case: Case) -> Case:
        if case.patient_id or not links[case.file]:
            return replace(case, together="") if case.together else case
        if len(ids := owners[root := sets[links[case.file][0]]]) == 1:
            return replace(case, patient_id=min(ids), together="")
        return replace(case, together=first[root])

    return list(map(joined, cases))


def _with_one_spelling(cases: list[Case]) -> list[Case]:
    """'p01' is shown as 'P01' if that is commoner."""
    counts = Counter(case.patient_id for case in cases)
    usual = {name.casefold(): name for name in sorted(counts, key=lambda n: (counts[n], n))}
    if len(usual) == len(counts):
        return cases
    return [replace(case, patient_id=usual[case.patient_id.casefold()]) for case in cases]
