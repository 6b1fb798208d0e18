"""Which of a hospital's cases a run learnt from, known by their content."""

from collections.abc import Sequence
from dataclasses import replace

from sites.cases.splits.sides import Place, find_copies
from sites.gate.keeping import Kept

_NEW = ""  # No site has this name.


def seen_among(known: Sequence[Kept], new: Kept) -> set[str]:
    """The files that were trained or tuned on, also as a copy, and the others of their patients."""
    members = {kept.spec.name: kept for kept in known}
    cohorts = [replace(new.cohort(), site=_NEW), *(kept.cohort() for kept in known)]
    cases = {Place(each.site, case.file): case for each in cohorts for case in each.cases}
    patients, same_ids = set(), set()
    for group in find_copies(cohorts):
        ours = [cases[place] for place in group if place.site == _NEW]
        for place in (place for place in group if place.site != _NEW):
            if cases[place].split != "test":
                patients |= {case.patient for case in ours}
            # One picture under one id shows that both lists number their patients alike.
            if any(case.patient_id and case.patient == cases[place].patient for case in ours):
                same_ids.add(place.site)
    for name in same_ids:
        used = (case for case in members[name].manifest.cases if case.split != "test")
        patients |= {case.patient for case in used if case.patient_id}
    return {case.file for case in new.manifest.cases if case.patient in patients}
