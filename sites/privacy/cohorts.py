"""Updates under noise. Only new patients have a budget left, so a batch is a cohort of them."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from fedsim.privacy.curator import Curator
from fedsim.privacy.rounding import rounded
from fedsim.protocol import Batch, Holdings
from sites.cases.history import Cut, History, hashed
from sites.cases.manifest import Manifest
from sites.cases.splits.memory import file_key
from sites.catalogue.case import SPLITS, Case
from sites.privacy.account import Account
from sites.privacy.describing import patient_table

_SURELY = 3.0
"""Deviations of the noise. A turn without patients would teach the model nothing but noise."""

Counted = dict[str, dict[str, int]]
"""A cohort's patients with noise, by split and class; and under "splits" those of each split."""


def enrolled(
    account: Account, origin: str, run: str, manifest: Manifest, new: Sequence[Case]
) -> History:
    """A new image of a known patient stays in that patient's cohort."""
    history, fresh = manifest.history, {case.file for case in new}

    def keys(case: Case) -> list[str]:
        named = bool(case.patient_id or case.together)
        return [file_key(manifest.digests[case.file]), *[hashed(case)] * named]

    known = {
        key: each.batch for each in history.former for key in (each.patient, file_key(each.digest))
    }
    for case in (case for case in manifest.cases if case.file not in fresh):
        batch = history.batch_of(case)
        known |= {key: min(known.get(key, batch), batch) for key in keys(case)}
    patients = defaultdict(list)
    for case in manifest.cases:
        patients[case.patient].append(case)
    owned = {who: [key for case in cases for key in keys(case)] for who, cases in patients.items()}
    met = {
        who: min(known[k] for k in own if k in known)
        for who, own in owned.items()
        if known.keys() & own
    }
    strangers = [who for who in owned if who not in met]
    number, cohorts = account.enrol(origin, [owned[who] for who in strangers])
    met |= dict(zip(strangers, cohorts, strict=True))
    cuts = [cut for cut in history.cuts if cut.number != number]
    return history.model_copy(
        update={
            "cuts": [*cuts, Cut(number=number, counted_in=run)],
            "arrived": {case.file: met[case.patient] for case in manifest.cases},
        }
    )


def count(
    manifest: Manifest, number: int, told: Holdings, listed: list[str], curator: Curator
) -> Counted:
    """Empty unless the cohort surely has patients to teach."""
    cases = [case for case in manifest.cases if manifest.history.batch_of(case) == number]
    cases = [case for case in cases if case.file not in manifest.history.gone]
    table, deviation = patient_table(manifest, cases, listed, curator, 1.0)
    floor, several = told.min_class_size, not manifest.has_one_class
    taught = np.isin(listed, told.taught) | (table[0, :-1] >= max(_SURELY * deviation, floor))
    sizes = table[:, -1] if several else table[:, :-1] @ taught
    if sizes[0] < max(_SURELY * deviation * (1 if several else math.sqrt(taught.sum())), floor):
        return {}
    counts = rounded(table.clip(min=0), floor)
    counts[0, :-1] = counts[0, :-1].clip(min=1)
    by_split: Counted = {
        split: {name: n for name, n, kept in zip(listed, own, taught, strict=False) if kept and n}
        for split, own in zip(SPLITS, counts.tolist(), strict=True)
    }
    told_sizes = rounded(sizes.clip(min=0), floor).tolist()
    return by_split | {"splits": dict(zip(SPLITS, told_sizes, strict=True))}


def with_cohorts(first: Holdings, later: Mapping[int, Counted]) -> Holdings:
    """The site's first description, with a batch for each later cohort that has one."""
    batches = [
        each.model_copy(update={"validation": {}, "validation_cases": 0}) for each in first.lessons
    ]
    totals = {key: Counter(getattr(first, key)) for key in (*SPLITS, "splits")}
    for number, counted in later.items():
        if counted:
            for key, total in totals.items():
                total.update(counted[key])
            cases, known = counted["splits"]["train"], sorted(totals["train"])
            batches.append(Batch(number=number, train=counted["train"], cases=cases, known=known))
    if not batches[1:]:
        return first
    return first.model_copy(
        update={key: dict(total) for key, total in totals.items()}
        | {
            "batches": batches,
            "teaches": batches[-1].known,
            "training_cases": totals["splits"]["train"],
            "patients": totals["splits"].total(),
        }
    )
