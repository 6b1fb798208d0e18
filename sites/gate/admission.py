"""Split the sites that were examined, and hold them against the rules and against each other."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

from fedsim.admission import MOST_CLASSES, Refusal
from fedsim.errors import first_few
from fedsim.metrics.subgroups import FEWEST_IN_GROUP
from fedsim.protocol import Holdings
from fedsim.settings.sections import Settings
from fedsim.tasks import TASKS
from sites.cases.manifest import Manifest
from sites.cases.splits.memory import SplitMemory
from sites.cases.splits.sides import Cohort, Place, choose_sides, find_copies
from sites.cases.state import RunState
from sites.catalogue.aliases import idle_aliases
from sites.catalogue.case import Split
from sites.catalogue.spec import SiteSpec
from sites.catalogue.studies.joining import each_once
from sites.catalogue.values.patient_ids import is_counter
from sites.errors import DataError
from sites.gate.calendar import on_calendar, undated
from sites.gate.examination import Examination, Problem, examine, refusal
from sites.gate.keeping import Kept
from sites.gate.looks import LookCache, Onlooker

_SPOILING = ("listing", "task", "masks", "dimensions")
"""After these problems a site's counts would be wrong, and so would all that follows from them."""


@dataclass(frozen=True)
class Admission:
    """By site. One that has no readable case has no manifest and no holdings."""

    sites: dict[str, Examination]
    problems: dict[str, list[Problem]]
    manifests: dict[str, Manifest]
    holdings: dict[str, Holdings]
    copies: list[list[Place]]

    def errors(self) -> dict[str, DataError]:
        found = {name: refusal(site, self.problems[name]) for name, site in self.sites.items()}
        return {name: error for name, error in found.items() if error}

    def exactly_dated(self) -> dict[str, Holdings]:
        """The holdings with the days that a site does not send, for whoever holds the data."""
        dated = dict(self.holdings)
        for name, own in self.manifests.items():
            if not self.sites[name].spec.joined:
                days = {"joined": own.earliest(), "joined_at_most": own.earliest_at_most}
                dated[name] = dated[name].model_copy(update=days)
        return dated

    def keep(self, cache: Path, run: str) -> list[Kept]:
        """Write each site's list of cases, as that of `run`."""
        kept = [
            Kept(self.sites[n].spec, own, self.sites[n].pictures)
            for n, own in self.manifests.items()
        ]
        for spec, manifest, pictures in kept:
            RunState(cache, run, spec.name).save_manifest(manifest, pictures)
        return kept

    def log_warnings(self) -> None:
        _log(each for problems in self.problems.values() for each in problems)


def admit(
    sites: Sequence[Examination],
    settings: Settings,
    cache: Path | None,
    kept: Sequence[Kept] = (),
    *,
    whole: bool = True,
    pinned: Mapping[str, Split] = {},
) -> Admission:
    """Nothing is written. `kept` are the sites that the run has already, whose splits stay.

    `whole` if `sites` are the whole federation. `pinned` are sides to add to those that the cache
    remembers, by `patient_key`.
    """
    problems = {site.spec.name: list(site.problems) for site in sites}
    if not TASKS[settings.task].has_masks:
        misspelt, idle = idle_aliases((site.spec, site.listing) for site in sites)
        # Unless we see all the sites, an alias may well be for another.
        problems[sites[0].spec.name] += [Problem("aliases", text, whole) for text in misspelt]
        problems[sites[0].spec.name] += [Problem("aliases", text) for text in idle if whole]
    cohorts = [site.cohort() for site in kept]
    for site in sites:
        spec, remembered = site.spec, {}
        try:
            remembered = SplitMemory(cache, spec.home, settings).read() if cache else {}
        except DataError as error:
            problems[spec.name].append(Problem("splits", str(error), stops=True))
        remembered |= pinned
        problems[spec.name] += undated(site, settings)
        digests = {file: look.digest for file, look in site.looks.items()}
        cohorts.append(
            Cohort(spec.name, spec.hospital, site.strata(), digests, site.pictures, remembered)
        )
    copies = find_copies(cohorts)
    splits: dict[str, dict[str, Split]] = defaultdict(dict)
    for place, split in choose_sides(cohorts, copies, settings.split, settings.split_seed).items():
        splits[place.site][place.file] = split
    for refused in (*_hospitals_disagree(cohorts, settings), *_torn(cohorts, splits, settings)):
        for name in problems.keys() & {*refused.sites}:
            problems[name].append(Problem("splits", refused.text, stops=True))

    learnt = sorted({case.label for site in kept for case in site.manifest.cases})
    learnt += settings.privacy.classes
    manifests, holdings = {}, {}
    for site in sites:
        name, own = site.spec.name, problems[site.spec.name]
        if not site.looks or any(p.stops and p.kind in _SPOILING for p in own):
            continue
        made = site.manifest(splits[name], settings.split.version).spelt_like(learnt)
        dated = on_calendar(made.history, made.cases, site.spec.joined, settings)
        manifests[name] = made.with_history(dated)
        holdings[name] = manifests[name].holdings(site.spec, settings)
        own += _copies_left_out(site, splits[name])
        own += too_many_subgroups(name, manifests[name])
    return Admission(
        {site.spec.name: site for site in sites}, problems, manifests, holdings, copies
    )


def admit_site(
    spec: SiteSpec, settings: Settings, cache: Path | None = None, onlooker: Onlooker | None = None
) -> Kept:
    """A site by itself. Raises `DataError` for all that stops it."""
    site = examine(spec, settings, LookCache(cache, settings.image) if cache else None, onlooker)
    admission = admit([site], settings, cache, whole=False)
    for error in admission.errors().values():
        raise error
    admission.log_warnings()
    return Kept(spec, admission.manifests[spec.name], site.pictures)


def admit_for_testing(spec: SiteSpec, settings: Settings, *, every_frame: bool = False) -> Kept:
    """With every case a test case. Raises like `admit_site`, and keeps nothing on disk."""
    site = examine(spec, settings, every_frame=every_frame)
    problems = [problem for problem in site.problems if problem.kind != "splits"]
    if error := refusal(site, problems):
        raise error
    _log(problems)
    manifest = site.manifest(dict.fromkeys(site.looks, "test"), settings.split.version)
    return Kept(spec, manifest, site.pictures)


def _log(warnings: Iterable[Problem]) -> None:
    for warning in warnings:
        prefix = "Skipped: " if warning.kind == "unreadable" else ""
        logging.getLogger("sites").warning("%s%s", prefix, warning.text)


def _hospitals_disagree(cohorts: Sequence[Cohort], settings: Settings) -> Iterator[Refusal]:
    if settings.split.by == "image" or settings.split.folds:
        return
    tested = [
        (cohort, {c.patient: c for c in cohort.cases if c.patient_id and c.split})
        for cohort in cohorts
        if cohort.hospital
    ]
    for (one, ours), (other, theirs) in combinations(tested, 2):
        pairs = ((ours[key], theirs[key]) for key in sorted(ours.keys() & theirs.keys()))
        both = [a.patient_id for a, b in pairs if (a.split == "test") != (b.split == "test")]
        if both and one.hospital == other.hospital:
            text = (
                f"Patients of {one.hospital} are given different splits at {one.site} and "
                f"{other.site}: {first_few(both)}. Give each one split, or remove the split "
                "columns."
            )
            yield Refusal("splits", text, (one.site, other.site))


def _torn(
    cohorts: Sequence[Cohort], splits: Mapping[str, Mapping[str, Split]], settings: Settings
) -> Iterator[Refusal]:
    """Ids that one site would test and another learn from, where nothing says whose they are."""
    if settings.split.by == "image" or settings.split.version == 1:
        return
    tested = [
        {
            case.patient: (case.patient_id, side == "test")
            for case in cohort.cases
            if case.patient_id and not is_counter(case.patient_id)
            if (side := splits[cohort.site].get(case.file))
        }
        for cohort in cohorts
    ]
    for (one, ours), (other, theirs) in combinations(zip(cohorts, tested, strict=True), 2):
        both = sorted(ours[k][0] for k in ours.keys() & theirs.keys() if ours[k][1] != theirs[k][1])
        if both and not (one.hospital and other.hospital):
            text = (
                f"{one.site} and {other.site} have the same patient ids, and one would test "
                f"patients that the other learns from: {first_few(both)}. In federation.toml, "
                "give both sites the same hospital if these are the same people, and each its own "
                "if they are not."
            )
            yield Refusal("splits", text, (one.site, other.site))


def _copies_left_out(site: Examination, splits: Mapping[str, Split]) -> list[Problem]:
    files = [file for file in site.looks if file not in splits]
    text = (
        f"Left out at {site.spec.name}, as a picture of the same patient is on another side: "
        f"{first_few(files)}."
    )
    return [Problem("left out", text)] if files else []


def too_many_subgroups(name: str, manifest: Manifest) -> list[Problem]:
    """Each brings counts for every class, and a reply has only so much room."""
    sizes = Counter(
        value for case in each_once(manifest.select("test")) for value in case.subgroups
    )
    groups = sum(size >= FEWEST_IN_GROUP for size in sizes.values())
    classes = len({label for case in manifest.cases for label in manifest.classes_of(case)})
    text = (
        f"{name} has {groups} subgroups and {classes} classes, and the two multiplied may be "
        f"{MOST_CLASSES} at most. Name fewer columns in subgroups, or join some of their values."
    )
    return [Problem("size", text, stops=True)] if groups * classes > MOST_CLASSES else []
