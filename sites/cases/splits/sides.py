"""Put every patient, and every picture, on one side of the split, at all the sites that we see."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from scipy.cluster.hierarchy import DisjointSet

from fedsim.settings.sections import SplitSettings
from sites.cases.likeness import Picture, copies
from sites.cases.splits.dealing import deal
from sites.cases.splits.drawing import Unit, draw
from sites.cases.splits.memory import file_key, is_grouped, patient_key
from sites.catalogue.case import SPLITS, Case, Split

_REGROUPED, _REMEMBERED, _GIVEN, _SETTLED = range(4)
_MOST_NAMES = 10
"""A picture that links more patient ids is a logo or a test card, and no sign of one person."""


@dataclass(frozen=True)
class Cohort:
    """A site's cases, with the splits that it gives. Labels only stratify."""

    site: str
    hospital: str | None
    cases: Sequence[Case]
    digests: Mapping[str, str]
    pictures: Mapping[str, Picture]
    """By digest. A file without one is known by its bytes alone."""
    remembered: Mapping[str, Split] = field(default_factory=dict)
    """By `patient_key`."""
    settled: bool = False
    """Whether a run has used these splits already, so that none may change."""


class Place(NamedTuple):
    site: str
    file: str


class _Patient(NamedTuple):
    home: tuple[str, ...]
    """Where the key means one patient: a hospital, a site, or just one case's place."""
    key: str
    named: bool
    shared: bool
    """Whether other sites of the hospital may have them too."""


@dataclass
class _Facts:
    strata: set[tuple[str, str]] = field(default_factory=set)
    pin: tuple[int, Split] | None = None
    """A side that the patient has already, and how firmly."""
    may_test: bool = True

    def pin_to(self, firmly: int, side: Split) -> None:
        self.pin = max(self.pin or (firmly, side), (firmly, side), key=_firmness)


def _firmness(pin: tuple[int, Split]) -> tuple[int, int]:
    """Of two that are equally firm, test loses: what was learnt from is never held out."""
    return pin[0], -SPLITS.index(pin[1])


def find_copies(cohorts: Sequence[Cohort]) -> list[list[Place]]:
    """The cases that show one picture, for each picture that has several."""
    places = [Place(cohort.site, case.file) for cohort in cohorts for case in cohort.cases]
    digests = [cohort.digests[case.file] for cohort in cohorts for case in cohort.cases]
    known = {digest: each for cohort in cohorts for digest, each in cohort.pictures.items()}
    groups = DisjointSet(places)
    for one, other in copies([known.get(digest, Picture(digest)) for digest in digests]):
        groups.merge(places[one], places[other])
    return sorted(sorted(group) for group in groups.subsets() if len(group) > 1)


def choose_sides(
    cohorts: Sequence[Cohort], alike: Sequence[list[Place]], settings: SplitSettings, seed: int
) -> dict[Place, Split]:
    """Without the patients who cannot join the side that one of their pictures is on."""
    settled = {cohort.site for cohort in cohorts if cohort.settled}
    if settings.version == 1:
        sides = _dealt(cohorts, settings, seed)
        alike = [group for group in alike if any(place.site in settled for place in group)]
    else:
        sides = _drawn(cohorts, alike, settings, seed)
    owners = {
        Place(each.site, c.file): (each.site, c.patient if is_grouped(c, settings) else c.file)
        for each in cohorts
        for c in each.cases
    }
    lost_places, lost_patients = set(), set()
    for group in alike:
        fixed = {sides[place] for place in group if place.site in settled}
        kept = fixed or {max((sides[place] for place in group), key=SPLITS.index)}
        losers = {place for place in group if place.site not in settled and {sides[place]} != kept}
        lost_places |= losers
        if len({owners[place] for place in group}) <= _MOST_NAMES:
            lost_patients |= {owners[place] for place in losers}
    return {
        place: side
        for place, side in sides.items()
        if place not in lost_places and owners[place] not in lost_patients
    }


def _dealt(cohorts: Sequence[Cohort], settings: SplitSettings, seed: int) -> dict[Place, Split]:
    return {
        Place(each.site, case.file): case.split
        for each in cohorts
        for case in (
            each.cases
            if each.settled
            else deal(each.cases, settings, seed, each.site, each.hospital, each.digests)
        )
        if case.split
    }


def _drawn(
    cohorts: Sequence[Cohort], alike: Sequence[list[Place]], settings: SplitSettings, seed: int
) -> dict[Place, Split]:
    owners, facts = _patients(cohorts, settings)
    units = []
    for group in _linked(owners, alike):
        strata = frozenset().union(*(facts[patient].strata for patient in group))
        alone = len({site for site, _ in strata}) == 1 and not any(p.shared for p in group)
        alone = alone and settings.version == 2
        may_test = all(facts[patient].may_test for patient in group)
        units.append((Unit(min(patient.key for patient in group), strata, alone, may_test), group))
    drawn = draw([unit for unit, _ in units], settings, seed)
    splits: dict[_Patient, Split] = {}
    for unit, group in units:
        pins = [pin for patient in group if (pin := facts[patient].pin)]
        for patient in group:
            _, side = facts[patient].pin or max(pins, key=_firmness, default=(0, drawn[unit]))
            splits[patient] = side if facts[patient].may_test or side != "test" else drawn[unit]
    return {place: splits[patient] for place, patient in owners.items()}


def _patients(
    cohorts: Sequence[Cohort], settings: SplitSettings
) -> tuple[dict[Place, _Patient], dict[_Patient, _Facts]]:
    owners: dict[Place, _Patient] = {}
    facts: dict[_Patient, _Facts] = defaultdict(_Facts)
    for cohort in cohorts:
        validates = cohort.settled or any(case.split == "validation" for case in cohort.cases)
        for case in cohort.cases:
            place = Place(cohort.site, case.file)
            key = patient_key(case, cohort.digests[case.file], settings)
            named = settings.by == "patient" and bool(case.patient_id)
            hospital = cohort.hospital if named else None
            home = (hospital or cohort.site,) if is_grouped(case, settings) else place
            owners[place] = _Patient(home, key, named, shared=bool(hospital))
            own = facts[owners[place]]
            own.strata.add((cohort.site, case.label))
            if side := cohort.remembered.get(key):
                own.pin_to(_REMEMBERED, side)
            elif side := cohort.remembered.get(file_key(cohort.digests[case.file])):
                own.pin_to(_REGROUPED, side)
            if not case.split or (settings.folds and not cohort.settled):
                continue
            # Tables often give train and test alone. Choices need cases that are not test cases.
            if case.split == "train" and not validates:
                own.may_test = False
            else:
                own.pin_to(_SETTLED if cohort.settled else _GIVEN, case.split)
    return owners, facts


def _linked(owners: Mapping[Place, _Patient], alike: Sequence[list[Place]]) -> list[set[_Patient]]:
    """Patients who have a picture in common are probably one person."""
    groups = DisjointSet(owners.values())
    for first, *others in alike:
        for other in others:
            groups.merge(owners[first], owners[other])
    linked = []
    for group in groups.subsets():
        few = sum(patient.named for patient in group) <= _MOST_NAMES
        linked += [group] if few else [{patient} for patient in group]
    return linked
