"""Split a site's cases into train, validation and test: by patient, stratified by class."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from scipy.cluster.hierarchy import DisjointSet

from fedsim.config import SplitSettings
from fedsim.errors import first_few
from fedsim.fingerprints import derive_seed
from sites.case import SPLITS, Case, Split
from sites.errors import DataError

Shares = dict[Split, float]
Patients = dict[str, list[Case]]


def split_cases(
    cases: Sequence[Case],
    settings: SplitSettings,
    seed: int,
    site: str,
    hospital: str | None,
    digests: Mapping[str, str] | None = None,
) -> list[Case]:
    """The cases in their order, each with a split. Splits that they came with are kept.

    Patients who have files with equal `digests` stay together, so no copy of a test image trains.

    Sites of one `hospital` cannot see each other's patients, yet must agree on them. There a
    patient's split is drawn from the id alone, and so is stratified only on average.
    """
    shares: Shares = {
        "train": 1 - settings.validation - settings.test,
        "validation": settings.validation,
        "test": settings.test,
    }
    patients = _patients(cases, digests or {})

    def draw(patient: str) -> float:
        return derive_seed(seed, "split", hospital or site, patient) / 2**60

    def divide(names: list[str], shares: Shares) -> dict[str, Split]:
        known = [name for name in names if hospital and patients[name][0].patient_id]
        drawn = {name: _at(draw(name), shares) for name in known}
        rest = sorted((name for name in names if name not in drawn), key=draw)
        return drawn | _stratify({name: patients[name] for name in rest}, shares)

    given = _given_splits(patients)
    chosen = given | divide([name for name in patients if name not in given], shares)
    if "validation" not in given.values():
        # Tables often give train and test alone. Choices still need cases that are not test cases.
        share = settings.validation / (1 - settings.test)
        training = [name for name, split in given.items() if split == "train"]
        chosen |= divide(training, {"train": 1 - share, "validation": share})
    splits = {case.patient: chosen[name] for name, own in patients.items() for case in own}
    return [replace(case, split=splits[case.patient]) for case in cases]


def _patients(cases: Sequence[Case], digests: Mapping[str, str]) -> Patients:
    groups = DisjointSet(case.patient for case in cases)
    given = {case.patient for case in cases if case.split}
    owners: dict[str, str] = {}
    for case in cases:
        if case.file in digests and case.patient not in given:
            groups.merge(case.patient, owners.setdefault(digests[case.file], case.patient))
    names = {patient: min(group) for group in groups.subsets() for patient in group}
    patients: Patients = defaultdict(list)
    for case in cases:
        patients[names[case.patient]].append(case)
    return patients


def _given_splits(patients: Patients) -> dict[str, Split]:
    given, problems = {}, []
    for name, cases in patients.items():
        splits = sorted({case.split for case in cases if case.split})
        if len(splits) > 1:
            problems.append(
                f"Patient '{cases[0].patient_id}' is in {' and '.join(splits)} "
                f"({first_few(case.file for case in cases)}), which would inflate the scores. "
                "Give all of a patient's rows one split, or remove the split column."
            )
        elif splits:
            given[name] = splits[0]
    if problems:
        raise DataError(problems)
    return given


def _at(position: float, shares: Shares) -> Split:
    """The split whose stretch of the interval from 0 to 1 holds `position`."""
    for split in reversed(shares):
        if (position := position - shares[split]) < 0:
            return split
    return "train"


def _stratify(patients: Patients, shares: Shares) -> dict[str, Split]:
    """Deal patients, in their order, each to the split that is shortest of their classes."""
    totals = Counter(case.label for cases in patients.values() for case in cases)
    dealt: Counter[str] = Counter()
    held: dict[Split, Counter[str]] = {split: Counter() for split in SPLITS}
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
