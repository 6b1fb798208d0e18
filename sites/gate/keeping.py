"""A run keeps the cases that it began with. Hold those against what the site lists today."""

import functools
import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from fedsim.errors import InputError, first_few
from fedsim.settings.sections import Settings
from sites.cases.likeness import Picture
from sites.cases.manifest import Manifest
from sites.cases.reading import case_fingerprint, mask_fingerprint, region_fingerprint
from sites.cases.splits.sides import Cohort, Place, find_copies
from sites.cases.state import RunState
from sites.catalogue.case import Case, Listing
from sites.catalogue.pacs import STUDY_AS_PATIENT
from sites.catalogue.spec import SiteSpec
from sites.catalogue.survey import survey_for
from sites.catalogue.values.labels import tidy_label
from sites.catalogue.values.patient_ids import patient_id, patient_key
from sites.errors import DataChangedError, DataError
from sites.gate.examination import examine
from sites.gate.looks import LookCache


class Kept(NamedTuple):
    spec: SiteSpec
    manifest: Manifest
    pictures: Mapping[str, Picture]

    def cohort(self) -> Cohort:
        own, spec = self.manifest, self.spec
        return Cohort(spec.name, spec.hospital, own.cases, own.digests, self.pictures, settled=True)


def kept_by(run: str | None, spec: SiteSpec, cache: Path) -> Kept | None:
    """None if the cache has lost the run's list of this site's cases, or never had it."""
    state = RunState(cache, run or "", spec.name)
    manifest = state.manifest() if run else None
    return Kept(spec, manifest, state.pictures()) if manifest else None


def revised(
    kept: Kept, settings: Settings, *, trained: int, may_trim: bool, strict: bool = True
) -> Manifest:
    """With renamed files followed. If `strict`, a corrected label, mask or patient raises.

    A case that is needed and no longer listed is taken out if `may_trim`, and else refused. The
    training cases of the batches up to `trained` may go, as the method promises.
    """
    spec, manifest, _ = kept
    listing = survey_for(with_classes(spec, {case.label for case in manifest.cases}), settings)
    history = manifest.history
    needed = [
        case
        for case in manifest.cases
        if case.split != "train"
        or (history.batch_of(case) > trained and (may_trim or case.file not in history.gone))
    ]
    now = _counterparts(kept, listing, needed)
    changed = [c.file for c in manifest.cases if c.file in now and _differs(kept, c, now[c.file])]
    kinds = f"label, {settings.region.by or 'mask'}{', case' * settings.by_case} or patient"
    what = f"{spec.path}: the {kinds} of {first_few(changed)} has changed."
    if changed and strict:
        raise DataChangedError(f"{what} 'fedsim update' teaches a finished run the corrections.")
    if changed:
        logging.getLogger("sites").warning("%s This run keeps them as they were.", what)
    gone = {case.file for case in needed if case.file not in now}
    if gone and (problems := listing.problems + listing.unreadable):
        raise DataError(problems)
    if gone and not may_trim:
        raise DataChangedError(
            f"{spec.path} no longer lists {first_few(sorted(gone))}, or the image has changed."
        )
    taken = {case.file for case in now.values()}
    left = manifest.at(
        {
            c.file: now.get(c.file) or replace(c, file=c.file + " (gone)" * (c.file in taken))
            for c in manifest.cases
            if c.file not in gone
        }
    )
    if not gone:
        return left
    former = [*history.former, *manifest.as_former(c for c in manifest.cases if c.file in gone)]
    left = left.with_history(left.history, former=former, fingerprints=manifest.fingerprints())
    left_out = dict(Counter(manifest.left_out) + Counter(removed=len(gone)))
    return left.model_copy(update={"left_out": left_out})


def regrouped(kept: Kept, settings: Settings) -> Manifest:
    """With the run's subgroups, as the site's table or files give them today."""
    spec, manifest, _ = kept
    spec = with_classes(spec, {case.label for case in manifest.cases})
    listing = survey_for(spec, settings, settings.subgroups)
    if listing.problems:
        raise DataError(listing.problems)
    groups = {case.file: case.subgroups for case in listing.cases}
    cases = [replace(case, subgroups=groups.get(case.file, ())) for case in manifest.cases]
    return manifest.model_copy(update={"cases": cases})


def with_classes(spec: SiteSpec, classes: Iterable[str]) -> SiteSpec:
    """A run keeps its classes, also those that an older fedsim spelt or read otherwise."""
    own = {tidy_label(label): label for label in classes if label}
    return spec.model_copy(update={"aliases": own | spec.aliases})


def with_pictures(kept: Kept, settings: Settings, cache: Path) -> Kept:
    """An older fedsim kept no sketches. Make them of the images that are still there."""
    if kept.pictures:
        return kept
    site = examine(kept.spec, settings, LookCache(cache, settings.image))
    return kept._replace(pictures=site.pictures)


def _counterparts(kept: Kept, listing: Listing, needed: list[Case]) -> dict[str, Case]:
    """By the file that each had: the same content, under that name or under a new one.

    Other cases than the `needed` ones are not read unless something has moved. A row whose file
    is gone still stands for its case.
    """
    digests, now = kept.manifest.digests, {case.file: case for case in listing.cases}

    @functools.cache
    def content(file: str) -> str | None:
        try:
            return case_fingerprint(kept.spec.path, now[file])
        except InputError:
            return None

    def stayed(file: str) -> bool:
        return file in now and content(file) in (None, digests[file])

    if all(stayed(case.file) for case in needed) and not (
        digests.keys() - now.keys() and now.keys() - digests.keys()
    ):
        return {file: now[file] for file in digests if file in now}
    found = {file: now[file] for file in digests if stayed(file)}
    strays = defaultdict(list)
    for file in sorted(now.keys() - found.keys()):
        strays[content(file)].append(now[file])
    for file in digests:
        if file not in found and strays[digests[file]]:
            found[file] = strays[digests[file]].pop()
    return found


def _differs(kept: Kept, old: Case, new: Case) -> bool:
    spec, manifest, _ = kept
    masks = manifest.masks if (spec.path / new.mask).exists() else None
    if masks and mask_fingerprint(spec.path, new) != masks.digests[old.file]:
        return True
    with suppress(InputError):  # A mask may have been deleted with its image.
        if region_fingerprint(spec.path, new) != manifest.regions.get(old.file, ""):
            return True
    if patient_key(old.case_id) != patient_key(new.case_id):
        return True
    other = old.patient != new.patient and bool(old.patient_id or new.patient_id)
    if manifest.version == 1:  # Those runs took placeholders and studies for patients.
        real = patient_id(old.patient_id) and not old.patient_id.startswith(STUDY_AS_PATIENT)
        other = other and bool(real and new.patient_id)
    return other or tidy_label(old.label) != tidy_label(new.label)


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
