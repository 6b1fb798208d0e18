"""List a site's cases and decode every image, so that none fails in mid-run."""

import json
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from statistics import median
from typing import NamedTuple

from fedsim.admission import MOST_CLASSES, too_many_classes
from fedsim.errors import InputError, first_few
from fedsim.settings.sections import Settings
from fedsim.tasks import task_for
from sites.cases.history import hashed
from sites.cases.likeness import Picture
from sites.cases.manifest import Manifest, Masks
from sites.cases.masks.legend import make_legend
from sites.catalogue.case import SPLITS, Case, Listing, Split
from sites.catalogue.spec import SiteSpec
from sites.catalogue.survey import survey_for
from sites.errors import DataError
from sites.gate.finding import Found, find_each
from sites.gate.looks import Look, LookCache, Onlooker
from sites.imaging.dicom.headers import is_numbered
from sites.imaging.guard import absent

SKIP_ADVICE = "To leave bad files out, run with --set skip_bad_files=true."
_NAMED = 20


class Problem(NamedTuple):
    kind: str
    """A long list is cut short kind by kind, so that no kind hides another."""
    text: str
    stops: bool = False
    """Whether a run stops for it. Otherwise it is a warning."""


@dataclass(frozen=True)
class Examination:
    spec: SiteSpec
    listing: Listing
    looks: dict[str, Look] = field(default_factory=dict)
    """Of each readable case, by file."""
    noted: dict[str, list[str]] = field(default_factory=dict)
    """The reader's notes, with the files that have each. Only of those that were decoded now."""
    masks: Masks | None = None
    problems: list[Problem] = field(default_factory=list)
    skipped: int = 0
    regions: dict[str, str] = field(default_factory=dict)
    """As in `Manifest`."""

    @property
    def cases(self) -> list[Case]:
        """Those that can be read."""
        return [case for case in self.listing.cases if case.file in self.looks]

    @property
    def pictures(self) -> dict[str, Picture]:
        return {look.digest: look.picture for look in self.looks.values()}

    def classes_of(self, case: Case) -> list[str]:
        if self.masks:
            return self.masks.structures.get(case.file, [])
        return case.classes(findings=self.listing.task.has_findings)

    def strata(self) -> list[Case]:
        """Labels stratify where there are any, so that both tasks have the same split."""
        if self.listing.task.has_findings:  # By each case's rarest, as most mixes of them are rare.
            sizes = Counter(name for case in self.cases for name in self.classes_of(case))
            rarest = (
                min(self.classes_of(c), key=sizes.__getitem__, default="") for c in self.cases
            )
            return [replace(c, label=name) for c, name in zip(self.cases, rarest, strict=True)]
        if not (masks := self.masks):
            return self.cases
        return [replace(c, label=c.label or "+".join(masks.structures[c.file])) for c in self.cases]

    def _series(self) -> str | None:
        """A number or a UID means another series elsewhere, so say what it picked here."""
        rule, picked = self.spec.series, [*self.listing.descriptions]
        if rule and is_numbered(rule) and len({name.casefold() for name in picked}) == 1:
            return picked[0][:200] or rule
        return rule or None

    def manifest(self, splits: Mapping[str, Split], version: int) -> Manifest:
        """Of the files in `splits`. The others are copies."""
        cases = [replace(c, split=splits[c.file]) for c in self.cases if c.file in splits]
        looks = [self.looks[case.file] for case in cases]
        windows = Counter(look.unmet_window for look in looks if look.unmet_window)
        mostly = 2 * windows.total() > sum(look.scaling == "window" for look in looks)
        given = {case.split for case in self.cases}
        lost = Counter(unreadable=self.skipped, copies=len(self.looks) - len(cases))
        return Manifest(
            cases=cases,
            digests={case.file: look.digest for case, look in zip(cases, looks, strict=True)},
            masks=self.masks,
            regions={case.file: self.regions[case.file] for case in cases if case.crop},
            has_findings=self.listing.task.has_findings,
            is_volume=any(look.is_volume for look in looks),
            left_out=dict(self.listing.left_out + lost),
            earliest_at_most=self.listing.earliest_at_most,
            modalities=dict(sorted(Counter(filter(None, (k.modality for k in looks))).items())),
            scalings=dict(Counter(look.scaling for look in looks)),
            unmet_window=windows.most_common(1)[0][0] if mostly else None,
            series=self._series(),
            loops=sum(look.is_loop for look in looks),
            given_splits=[] if None in given else [each for each in SPLITS if each in given],
            version=version,
            floor_counts="patients",
        )


def examine(
    spec: SiteSpec,
    settings: Settings,
    known: LookCache | None = None,
    onlooker: Onlooker | None = None,
    *,
    every_frame: bool = False,
    spared: Collection[str] = (),
    barred: Collection[str] = (),
) -> Examination:
    """Nothing in the data makes this raise. Images that are `known` are not decoded again.

    The files in `spared` may be missing. Patients who were erased, by the cache's record or as
    their hashes in `barred`, are left out unread.
    """
    if settings.split.version == 1:  # It knew no ids but those of tables and DICOM.
        spec = spec.model_copy(update={"ids_in_names": False})
    listing = survey_for(spec, settings, settings.subgroups)
    problems = [Problem("listing", text, stops=True) for text in listing.problems]
    problems += [Problem("left out", text) for text in listing.warnings]
    problems += _leave_out_erased(
        spec, listing, {*barred, *(known.barred(spec.home) if known else ())}
    )
    has_masks, labels = listing.task.has_masks, listing.classes()
    if len(labels) > MOST_CLASSES and not has_masks:
        limit = Problem("classes", too_many_classes(spec.name, labels), stops=True)
        return Examination(spec, listing, problems=[*problems, limit])
    if listing.guessed_findings and settings.privacy.epsilon is not None:
        problems.append(Problem("task", _undeclared(spec, listing.guessed_findings), stops=True))
    if {case.label for case in listing.cases} == {""} and not has_masks:
        text = (
            f"{spec.path} has masks but no labels, and {settings.task} needs them. "
            f"Give --task {task_for('mask').name}, or fill in a label column."
        )
        problems.append(Problem("task", text, stops=True))

    found, noted, unreadable = {}, defaultdict(list), list(listing.unreadable)
    present = [case for case in listing.cases if case.file not in listing.missing]
    for case, result in find_each(spec.path, present, settings, known, onlooker, every_frame):
        if isinstance(result, str):
            unreadable.append(result)
            continue
        found[case.file] = result
        for note in result.notes:
            noted[note].append(case.file)
    unreadable = list(dict.fromkeys(unreadable))  # A damaged slice also fails its series.
    skips = settings.skip_bad_files and bool(found)
    missing = listing.missing.difference(spared)
    lost = [*unreadable, *_missing(spec, missing)]
    problems += [Problem("unreadable", text, stops=not skips) for text in lost]
    looks = {file: each.look for file, each in found.items()}
    problems += [Problem("dimensions", text, stops=True) for text in _mixed_dimensions(spec, looks)]
    problems += [Problem("splits", text, stops=True) for text in _two_splits(listing, settings)]
    masks = None
    try:
        masks = _masks(spec, found) if has_masks and found else None
    except InputError as error:
        problems.append(Problem("masks", str(error), stops=True))
    skipped = skips * (len(unreadable) + len(missing))
    regions = {file: each.region for file, each in found.items() if each.region}
    if shares := sorted(share for _, share in regions.values()):
        listing.notes.append(
            f"Each image is cropped to its {listing.region} and a margin. That keeps from "
            f"{shares[0]:.1%} to {shares[-1]:.1%} of it, and {median(shares):.1%} in the median."
        )
    digests = {file: digest for file, (digest, _) in regions.items()}
    return Examination(spec, listing, looks, noted, masks, problems, skipped, digests)


def refusal(site: Examination, problems: list[Problem]) -> DataError | None:
    stops = [problem for problem in problems if problem.stops]
    would_help = site.looks and any(problem.kind == "unreadable" for problem in stops)
    advice = SKIP_ADVICE if would_help else ""
    return DataError([problem.text for problem in stops], advice) if stops else None


def _undeclared(spec: SiteSpec, findings: list[str]) -> str:
    return (
        f"With privacy.epsilon, no patient may decide which findings {spec.name} records. Put "
        f"findings = {json.dumps(findings, ensure_ascii=False)}, with any others that its readers "
        f"look for, under [sites.{spec.name}] in federation.toml, or under [site] in site.toml."
    )


def _leave_out_erased(spec: SiteSpec, listing: Listing, barred: Collection[str]) -> list[Problem]:
    files = {case.file for case in listing.cases if barred and hashed(case) in barred}
    listing.cases = [case for case in listing.cases if case.file not in files]
    listing.missing -= files
    text = (
        f"Left out at {spec.name}, as their patient was erased: {first_few(sorted(files))}. "
        "Remove them from the site's folder."
    )
    return [Problem("left out", text)] if files else []


def _missing(spec: SiteSpec, missing: Collection[str]) -> list[str]:
    files = sorted(missing)
    if len(files) > _NAMED:
        return [
            f"{len(files):,} files that the table names do not exist in {spec.path}: "
            f"{first_few(files)}. Restore them, or correct their names."
        ]
    return [absent(spec.path / file) for file in files]


def _masks(spec: SiteSpec, found: dict[str, Found]) -> Masks:
    masks = {file: each.mask for file, each in found.items() if each.mask}
    legend = make_legend(spec, [values for _, values in masks.values()])
    return Masks(
        legend=legend,
        digests={file: digest for file, (digest, _) in masks.items()},
        structures={file: legend.structures(values) for file, (_, values) in masks.items()},
    )


def _two_splits(listing: Listing, settings: Settings) -> list[str]:
    patients = defaultdict(list)
    for case in listing.cases if settings.split.by == "patient" else ():
        patients[case.patient].append(case)
    problems = []
    for cases in () if settings.split.folds else patients.values():
        if len(splits := sorted({case.split for case in cases if case.split})) > 1:
            who = f"Patient '{cases[0].patient_id}'" if cases[0].patient_id else "One study or scan"
            problems.append(
                f"{who} is in {' and '.join(splits)} ({first_few(case.file for case in cases)}), "
                "which would inflate the scores. Give all of a patient's images one split, or "
                "give none and leave it to fedsim."
            )
    return problems


def _mixed_dimensions(spec: SiteSpec, looks: Mapping[str, Look]) -> list[str]:
    volumes = [file for file, look in looks.items() if look.is_volume]
    images = [file for file, look in looks.items() if not look.is_volume]
    if not (volumes and images):
        return []
    return [
        f"{spec.path} mixes 2D images ({first_few(images, 3)}) with 3D volumes "
        f"({first_few(volumes, 3)}). One model reads one kind: leave the other out."
    ]
