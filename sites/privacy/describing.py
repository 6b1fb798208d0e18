"""A site's description of itself, where its exact counts and dates may not leave.

Its classes are those of the run's public list. Cases of any other are only counted, all together.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from datetime import UTC, date, datetime
from typing import Any

import numpy as np

from fedsim.errors import first_few
from fedsim.privacy.curator import Curator, Floats
from fedsim.privacy.rounding import rounded
from fedsim.protocol import UNLISTED, Batch, Holdings
from sites.cases.manifest import Manifest
from sites.catalogue.case import SPLITS, Case
from sites.catalogue.spec import SiteSpec
from sites.catalogue.studies.joining import each_once
from sites.catalogue.values.labels import subgroup_names

SHARE = 0.06
"""Of a run's allowance. Every patient pays it, whatever their split."""
_FOR_THE_DATE, _HALVINGS = 1 / 3, 6
_SURELY = 2.0
"""Deviations of its noise, for a count to be believed."""
_MANY = 0.1
_KINDS = ("without_patient_id", "windowed", "unscaled", "stretched", "loops")


def outline(
    manifest: Manifest, exact: Holdings, spec: SiteSpec, listed: Collection[str], token: str
) -> Holdings:
    """Without any count: the site's own settings, and what kind of files many of its cases are.

    A count of 1 stands for such a kind, or for a listed class. `token` takes the place of the
    data's fingerprints.
    """
    cases = sum(exact.splits.values())
    filled = Counter(column for case in manifest.cases for column, _ in case.subgroups)

    def many(count: int) -> int:
        # By the run's own floor, a server could find the count, free of charge.
        return int(count >= max(_MANY * cases, spec.min_class_size))

    return Holdings(
        **exact.model_dump(include={"site", "group", "synthetic", "is_volume", "min_class_size"}),
        subgroups=[column for column in exact.subgroups if many(filled[column])],
        unmet_window=exact.unmet_window if many(exact.windowed) else None,
        **{kind: many(getattr(exact, kind)) for kind in _KINDS},
        modalities={code: 1 for code, count in exact.modalities.items() if many(count)},
        joined=spec.joined,
        series=spec.series or None,
        teaches=sorted(listed),
        left_out={},
        patients=0,
        training_cases=0,
        splits=dict.fromkeys(SPLITS, 0),
        train=dict.fromkeys(listed, 1),
        validation={},
        test={},
        content=token,
        data=token,
    )


def unlisted(manifest: Manifest, listed: Collection[str]) -> str | None:
    """A sentence for the hospital alone, if it has classes that the run's list lacks."""
    names = {name for case in manifest.cases for name in manifest.classes_of(case)} - {*listed}
    if not names:
        return None
    return (
        f"privacy.classes does not name {first_few(sorted(names), 12)}, which the run therefore "
        "does not learn. If that is only another name for a listed class, give it as an alias."
    )


def listed_values(cases: Iterable[Case], column: str, listed: Collection[str]) -> list[str]:
    """Each case's value as the run's list spells it, or a blank."""
    spelt = {name: text for text, name in subgroup_names(column, listed).items() if name}
    spelt |= {text.casefold(): text for text in listed}
    return [spelt.get(dict(case.subgroups).get(column, "").casefold(), "") for case in cases]


def is_dated(manifest: Manifest) -> bool:
    return sum(bool(case.acquired) for case in manifest.cases) >= _MANY * len(manifest.cases)


def patient_table(
    manifest: Manifest, cases: list[Case], listed: list[str], curator: Curator, share: float
) -> tuple[Floats, float]:
    """The patients of `cases` with noise, [splits, listed + 1], and that noise's deviation.

    The last column is an unlisted class's, or every patient's where a case has several classes.
    """
    several = not manifest.has_one_class
    bound = math.sqrt(1 + len(listed)) if several else 1.0

    def row(own_cases: list[Case]) -> Floats:
        own = np.zeros((len(SPLITS), len(listed) + 1))
        for case in own_cases:
            held = np.isin(listed, manifest.classes_of(case))
            own[SPLITS.index(case.split or "train")] += [*held, several or not held.any()]
        return own / len(own_cases)

    table = curator.total(map(row, _patients(cases)), (len(SPLITS), len(listed) + 1), bound, share)
    return table, curator.deviation(bound, share)


def noisy_counts(manifest: Manifest, plain: Holdings, curator: Curator) -> dict[str, Any]:
    """The fields that fill in an outline. They count patients, each once."""
    listed, floor, dated = plain.taught, plain.min_class_size, _needs_date(manifest, plain)
    share = 1 - _FOR_THE_DATE * dated
    table, deviation = patient_table(manifest, manifest.cases, listed, curator, share)
    least = max(_SURELY * deviation, floor)
    taught = table[0, :-1] >= least
    if taught.sum() < 1 + manifest.has_one_class:  # Noise hides which classes a small site has.
        taught[:] = True
    counts = rounded(table.clip(min=0), floor)
    counts[0, :-1] = counts[0, :-1].clip(min=floor)
    by_split = {
        split: {name: n for name, n, kept in zip(listed, own, taught, strict=False) if kept and n}
        for split, own in zip(SPLITS, counts.tolist(), strict=True)
    }
    sizes = counts[:, :-1] @ taught if manifest.has_one_class else counts[:, -1]
    splits = dict(zip(SPLITS, sizes.clip(min=floor).tolist(), strict=True))
    unlisted = manifest.has_one_class and table[:, -1].sum() >= 2 * math.sqrt(len(SPLITS)) * least
    return _with_kinds(plain, sum(splits.values())) | {
        **{str(split): own for split, own in by_split.items()},
        "splits": splits,
        "training_cases": splits["train"],
        "teaches": list(by_split["train"]),
        "left_out": {UNLISTED: int(counts[:, -1].sum())} if unlisted else {},
        "joined": _middle_year(manifest, curator) if dated else plain.joined,
    }


def large_counts(manifest: Manifest, plain: Holdings, exact: Holdings) -> dict[str, Any]:
    """Without noise: the exact cases of each class and split that has the floor in patients."""
    floor, listed = plain.min_class_size, plain.taught

    def counted(cases: list[Case], names: Callable[[Case], Iterable[str]]) -> dict[str, int]:
        patients = Counter(name for name, _ in {(n, c.patient) for c in cases for n in names(c)})
        counts = Counter(name for case in cases for name in names(case))
        return {name: n for name, n in sorted(counts.items()) if patients[name] >= floor}

    def listed_of(case: Case) -> set[str]:
        return {*manifest.classes_of(case)} & {*listed}

    cases = each_once(manifest.cases)
    by_split = {split: counted(each_once(manifest.select(split)), listed_of) for split in SPLITS}
    splits = {split: sum(counts.values()) for split, counts in by_split.items()}
    unlisted = counted(cases, lambda case: [UNLISTED] * (case.label not in listed))
    if not manifest.has_one_class:
        whole = counted(cases, lambda case: [str(case.split)])
        splits, unlisted = {split: whole.get(split, 0) for split in SPLITS}, {}
    dated = _needs_date(manifest, plain)
    batches = exact.batches and [*_large_batches(manifest, exact, listed)]
    taught = exact.taught if batches is None else [n for last in batches[-1:] for n in last.known]
    images: dict[str, Any] = {}
    if exact.train_images is not None:
        own = counted(training := manifest.select("train"), listed_of)
        whole_size = sum(own.values()) if manifest.has_one_class else len(training)
        images = {"train_images": own, "training_images": whole_size * bool(splits["train"])}
    return _with_kinds(plain, sum(splits.values())) | {
        **images,
        "batches": batches,
        "erased": exact.erased,
        **{str(split): own for split, own in by_split.items()},
        "patients": exact.patients // floor * floor,
        "without_patient_id": plain.without_patient_id * exact.without_patient_id // floor * floor,
        "splits": splits,
        "training_cases": splits["train"],
        "teaches": [name for name in by_split["train"] if name in taught],
        "left_out": unlisted,
        "joined": _middle_year(manifest, Curator(None)) if dated else plain.joined,
    }


def _large_batches(manifest: Manifest, exact: Holdings, listed: list[str]) -> Iterator[Batch]:
    """Of the listed classes. Only a structure can have under the floor in one, and then says 0."""
    floor = exact.min_class_size
    for batch, lesson in zip(exact.lessons, manifest.lessons(floor), strict=True):
        large = manifest.model_copy(update={"cases": lesson.cases}).taught(floor)
        train = {name: n * (name in large) for name, n in batch.train.items() if name in listed}
        if train:
            yield Batch(
                **batch.model_dump(include={"number", "period", "replaces"}),
                train=train,
                cases=sum(train.values()) if manifest.has_one_class else batch.cases,
                known=[name for name in batch.known if name in listed],
            )


def _with_kinds(plain: Holdings, size: int) -> dict[str, Any]:
    """How many cases are of a kind stays untold. Those that the outline has are taken for all."""
    return {kind: size * getattr(plain, kind) for kind in _KINDS} | {
        "patients": size,
        "modalities": dict.fromkeys(plain.modalities, size),
    }


def _needs_date(manifest: Manifest, plain: Holdings) -> bool:
    return plain.joined is None and is_dated(manifest)


def _patients(cases: list[Case]) -> list[list[Case]]:
    patients = defaultdict(list)
    for case in cases:
        patients[case.patient].append(case)
    return list(patients.values())


def _middle_year(manifest: Manifest, curator: Curator) -> date:
    """That by which half the patients had their first image, found by halving the last 64."""
    dates = ([case.acquired for case in own if case.acquired] for own in _patients(manifest.cases))
    years = np.array([min(own).year for own in dates if own])
    year = datetime.now(UTC).year
    for step in 2 ** np.arange(_HALVINGS)[::-1]:
        sides = np.where(years <= year - step, 1, -1)
        if curator.total(sides, (), 1.0, _FOR_THE_DATE / _HALVINGS) >= 0:
            year -= int(step)
    return date(year, 1, 1)
