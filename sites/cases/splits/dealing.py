"""Version 1 of the split, with which older runs find theirs again. It must never change.

It deals a site's patients out class by class, so that one more or fewer moves many others.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from scipy.cluster.hierarchy import DisjointSet

from fedsim.fingerprints import derive_seed
from fedsim.settings.sections import SplitSettings
from sites.cases.splits.drawing import Part, part_at
from sites.catalogue.case import Case, Split
from sites.catalogue.pacs import STUDY_AS_PATIENT

Shares = dict[Split, float]
Patients = dict[str, list[Case]]


def deal(
    cases: Sequence[Case],
    settings: SplitSettings,
    seed: int,
    site: str,
    hospital: str | None,
    digests: Mapping[str, str] | None = None,
) -> list[Case]:
    """The cases in their order, each with a split. Those they came with are kept, but not in folds.

    Patients who have files with equal `digests` stay together, so no copy of a test image trains.

    Sites of one `hospital` cannot see each other's patients, yet must agree on them. There a
    patient's split is drawn from the id alone, and so is stratified only on average.
    """
    if settings.by == "image":
        apart = [replace(case, patient_id="", together="") for case in cases]
        dealt = deal(apart, settings.model_copy(update={"by": "patient"}), seed, site, None)
        return [replace(case, split=new.split) for case, new in zip(cases, dealt, strict=True)]
    if settings.folds:
        cases = [replace(case, split=None) for case in cases]
    patients = _patients(cases, digests or {})

    def draw(patient: str, *stream: int) -> float:
        return derive_seed(seed, "split", hospital or site, patient, *stream) / 2**60

    def divide(names: list[str], shares: Mapping[Part, float], *stream: int) -> dict[str, Part]:
        known = [name for name in names if hospital and _key(patients[name][0]).startswith("id:")]
        drawn = {name: part_at(draw(name, *stream), shares) for name in known}
        rest = sorted((n for n in names if n not in drawn), key=lambda n: draw(n, *stream))
        return drawn | _stratify({name: patients[name] for name in rest}, shares)

    given = {name: case.split for name, own in patients.items() for case in own if case.split}
    stream = (settings.fold,) if settings.folds else ()
    if settings.folds:
        folds = divide([*patients], dict.fromkeys(range(settings.folds), settings.test_share))
        given = {name: "test" if k + 1 == settings.fold else "train" for name, k in folds.items()}
    shares: Shares = {
        "train": 1 - settings.validation - settings.test,
        "validation": settings.validation,
        "test": settings.test,
    }
    chosen = given | divide([name for name in patients if name not in given], shares)
    if "validation" not in given.values():
        # Tables often give train and test alone. Choices still need cases that are not test cases.
        share = settings.validation / (1 - settings.test_share)
        shares = {"train": 1 - share, "validation": share}
        chosen |= divide([n for n, split in given.items() if split == "train"], shares, *stream)
    splits = {_key(case): chosen[name] for name, own in patients.items() for case in own}
    return [replace(case, split=splits[_key(case)]) for case in cases]


def _key(case: Case) -> str:
    name = case.patient_id or (case.together if case.together.startswith(STUDY_AS_PATIENT) else "")
    return f"id:{name}" if name else f"file:{case.file}"


def _patients(cases: Sequence[Case], digests: Mapping[str, str]) -> Patients:
    groups = DisjointSet(_key(case) for case in cases)
    given = {_key(case) for case in cases if case.split}
    owners: dict[str, str] = {}
    for case in cases:
        if case.file in digests and _key(case) not in given:
            groups.merge(_key(case), owners.setdefault(digests[case.file], _key(case)))
    names = {patient: min(group) for group in groups.subsets() for patient in group}
    patients: Patients = defaultdict(list)
    for case in cases:
        patients[names[_key(case)]].append(case)
    return patients


def _stratify(patients: Patients, shares: Mapping[Part, float]) -> dict[str, Part]:
    """Deal patients, in their order, each to the split that is shortest of their classes."""
    totals = Counter(case.label for cases in patients.values() for case in cases)
    dealt: Counter[str] = Counter()
    held: dict[Part, Counter[str]] = {split: Counter() for split in shares}
    open_splits = [split for split, share in shares.items() if share > 0]
    chosen = {}
    for name, cases in patients.items():
        counts = Counter(case.label for case in cases)
        dealt += counts
        # The greatest shortfall is where the squared distance from the shares grows least.
        shortfall = {
            split: math.fsum(
                n * round(shares[split] * dealt[label] - held[split][label], 9) / totals[label]
                for label, n in counts.items()
            )
            for split in open_splits
        }
        chosen[name] = max(open_splits, key=shortfall.__getitem__)
        held[chosen[name]] += counts
    return chosen
