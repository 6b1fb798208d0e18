"""Bring a run's list of cases up to date with what the site holds today."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from fedsim.errors import first_few
from fedsim.methods.registry import running_type
from fedsim.methods.resolving import changed
from fedsim.protocol import News
from fedsim.settings.sections import Settings
from sites.cases.history import Cut, History, next_cut, standing
from sites.cases.manifest import Manifest, Masks
from sites.cases.reading import feature_key
from sites.cases.splits.memory import file_key, is_grouped, patient_key
from sites.catalogue.case import SPLITS, Case, Split
from sites.catalogue.studies.joining import each_once
from sites.catalogue.values.patient_ids import patient_key as id_key
from sites.errors import DataError
from sites.gate.admission import admit
from sites.gate.calendar import on_calendar
from sites.gate.examination import Examination, examine
from sites.gate.keeping import Kept, with_classes
from sites.gate.looks import LookCache

_log = logging.getLogger("sites")

Cohorts = Callable[[Manifest, Sequence[Case]], History]
"""With noise: puts the new cases of a list into batches, by what their patients have spent."""


class _Entry(NamedTuple):
    case: Case
    digest: str
    mask: tuple[str, list[str]] | None
    """Its fingerprint, and the structures in it."""
    region: str
    old: Case | None = None
    is_gone: bool = False


def renewed(
    kept: Kept,
    settings: Settings,
    cache: Path,
    has_features: Callable[[str], bool],
    others: Sequence[Kept] = (),
    cohorts: Cohorts | None = None,
) -> Kept:
    """Raises `DataError` for all that would stop a new run, but for old images that are gone.

    A held-out case whose row is still listed stays while the cache `has_features` under its key.
    `others` are the run's other sites, in a simulation.
    """
    spec, old, _ = kept
    site = examine(
        with_classes(spec, {case.label for case in old.cases}),
        settings,
        LookCache(cache, settings.image),
        spared=old.digests,
        barred=old.history.barred,
    )
    entries = _matched(old, site, has_features)
    known = {entry.case.file for entry in entries if not entry.is_gone}
    fresh = _admitted(kept, site, known, entries, settings, cache, others)
    entries += [_entry_of(fresh, case) for case in sorted(fresh.cases, key=_by_split)]
    entries = _on_one_side(old, entries, settings, spec.name)
    floor = max(settings.min_class_size, spec.min_class_size)
    manifest = _Renewal(old, site, _named_apart(entries), settings, floor).manifest(fresh, cohorts)
    return Kept(spec, manifest, {**kept.pictures, **site.pictures})


def _by_split(case: Case) -> int:
    """Features are made in batches of neighbours, and each split's are wanted at another time."""
    return SPLITS.index(case.split or "train")


def _entry_of(manifest: Manifest, case: Case) -> _Entry:
    mask, region = _mask_of(manifest.masks, case), manifest.regions.get(case.file, "")
    return _Entry(case, manifest.digests[case.file], mask, region)


def _mask_of(masks: Masks | None, case: Case) -> tuple[str, list[str]] | None:
    return (masks.digests[case.file], masks.structures[case.file]) if masks else None


def _matched(old: Manifest, site: Examination, has_features: Callable[[str], bool]) -> list[_Entry]:
    """The old cases as they are today, found by their content. Held-out ones may have left."""
    today, strays = {case.file: case for case in site.cases}, defaultdict(list)
    rows = {case.file: case for case in site.listing.cases if case.file in site.listing.missing}
    for file, case in today.items():
        if old.digests.get(file) != site.looks[file].digest:
            strays[site.looks[file].digest].append(case)
    entries = []
    for case in old.cases:
        was = _entry_of(old, case)._replace(old=case)
        stayed = case.file in today and site.looks[case.file].digest == was.digest
        if now := today[case.file] if stayed else strays[was.digest] and strays[was.digest].pop():
            was = was._replace(
                mask=_mask_of(site.masks, now), region=site.regions.get(now.file, "")
            )
            entries.append(was._replace(case=replace(now, split=case.split)))
        elif case.split == "train":
            entries.append(was._replace(is_gone=True))
        elif (row := rows.get(case.file)) and not old.masks:
            now = replace(case, label=row.label, case_id=row.case_id)
            entries += [was._replace(case=now)] * has_features(feature_key(was.digest, was.region))
    return entries


def _admitted(
    kept: Kept,
    site: Examination,
    known: Collection[str],
    entries: Sequence[_Entry],
    settings: Settings,
    cache: Path,
    others: Sequence[Kept],
) -> Manifest:
    """Of the new files, split so that every patient who was ever in the run keeps their side."""
    spec, old, _ = kept
    sides: dict[str, Split] = {}
    for each in old.history.former:
        sides[each.patient] = sides[file_key(each.digest)] = each.split
    for entry in entries:
        for case in filter(None, (entry.old, entry.case)):
            sides[patient_key(case, entry.digest, settings.split)] = case.split or "train"
    looks = {file: look for file, look in site.looks.items() if file not in known}

    def unless_known(case: Case) -> Case:
        key = patient_key(case, site.looks[case.file].digest, settings.split)
        return replace(case, split=None) if key in sides else case

    listing = replace(site.listing, cases=[unless_known(c) for c in site.cases if c.file in looks])
    before = kept._replace(spec=spec.model_copy(update={"name": f"{spec.name}, before"}))
    # Version 1 deals out all patients at once, and cannot leave some where they are.
    drawing = changed(settings, {"split.version": max(settings.split.version, 2)})
    new = replace(site, listing=listing, looks=looks)
    admission = admit([new], drawing, cache, [*others, before], whole=False, pinned=sides)
    for error in admission.errors().values():
        raise error
    admission.log_warnings()
    manifest = admission.manifests.get(spec.name) or new.manifest({}, old.version)
    if manifest.cases and manifest.is_volume != old.is_volume:
        kinds = ("2D images", "3D volumes")
        raise DataError(
            f"The new files of {spec.path} are {kinds[manifest.is_volume]}, and the model reads "
            f"{kinds[old.is_volume]}. Leave them out, or start a new run."
        )
    return manifest


def _on_one_side(
    old: Manifest, entries: list[_Entry], settings: Settings, site: str
) -> list[_Entry]:
    """A corrected id can join two patients. No case changes sides, so the held-out ones leave."""
    sides = defaultdict(set)
    for each in old.history.former:
        sides[each.patient].add(each.split)
    for entry in entries:
        sides[patient_key(entry.case, entry.digest, settings.split)].add(
            entry.case.split or "train"
        )
    were = {each.digest: each.split for each in old.history.former}

    def stays(entry: _Entry) -> bool:
        case = entry.case
        if not entry.old and were.get(entry.digest, case.split) != case.split:
            return False
        own = sides[patient_key(case, entry.digest, settings.split)]
        return not is_grouped(case, settings.split) or case.split == min(own, key=SPLITS.index)

    if lost := [entry.case.file for entry in entries if not stays(entry)]:
        _log.warning(
            "Left out at %s, as their patient has cases on another side of the split: %s.",
            *(site, first_few(lost)),
        )
    return [*filter(stays, entries)]


def _named_apart(entries: list[_Entry]) -> list[_Entry]:
    """A new image may have the name of one that is gone."""
    taken = {entry.case.file for entry in entries if not entry.is_gone}
    return [
        entry._replace(case=replace(entry.case, file=f"{entry.case.file} ({entry.digest[:8]})"))
        if entry.is_gone and entry.case.file in taken
        else entry
        for entry in entries
    ]


@dataclass(frozen=True)
class _Renewal:
    old: Manifest
    site: Examination
    entries: list[_Entry]
    settings: Settings
    floor: int

    def manifest(self, fresh: Manifest, cohorts: Cohorts | None) -> Manifest:
        old, entries, masks = self.old, self.entries, self.site.masks or self.old.masks
        listed = old.model_copy(
            update={
                "cases": [entry.case for entry in entries],
                "digests": {entry.case.file: entry.digest for entry in entries},
                "masks": masks
                and Masks(
                    legend=masks.legend,
                    digests={e.case.file: e.mask[0] for e in entries if e.mask},
                    structures={e.case.file: e.mask[1] for e in entries if e.mask},
                ),
                "regions": {e.case.file: e.region for e in entries if e.region},
                "left_out": fresh.left_out,
                "modalities": dict(Counter(old.modalities) + Counter(fresh.modalities)),
                "scalings": dict(Counter(old.scalings) + Counter(fresh.scalings)),
                "loops": old.loops + fresh.loops,
                "history": self._carried(),
            }
        )
        new = [entry.case for entry in entries if not entry.old]
        history = cohorts(listed, new) if cohorts else self._with_batches(listed.history, new)
        gone = {e.case.file for e in entries if e.is_gone}
        first = 1 + max(cut.number for cut in listed.history.cuts)
        since = {file: history.gone.get(file, first) for file in gone}
        listed = listed.with_history(history, gone=since)
        stayed = {entry.old.file for entry in entries if entry.old}
        left = [case for case in old.cases if case.file not in stayed]
        left += [c for c in listed.cases if c.file in gone and c.file not in history.gone]
        news = News(
            new=len(each_once(new)),
            changed=len(each_once(entry.case for entry in self._corrected())),
            gone=len(each_once(left)),
            waiting=0 if cohorts else len(each_once(listed.waiting(self.floor))),
        )
        if cohorts and news.changed:
            _log.warning(
                "At %s, %d cases are corrected. Their patients have spent their budget, so the "
                "model is not taught them again.",
                *(self.site.spec.name, news.changed),
            )
        if cohorts or news.new or news.changed or news.gone or history.gone.keys() - gone:
            return listed.with_history(listed.history, news=news)
        same = old.at({entry.old.file: entry.case for entry in entries if entry.old})
        return same.with_history(same.history, news=None)

    def _corrected(self) -> list[_Entry]:
        def differs(old: Case, entry: _Entry) -> bool:
            new = entry.case
            other = old.patient != new.patient and bool(old.patient_id or new.patient_id)
            if self.old.masks:
                return other or _mask_of(self.old.masks, old) != entry.mask
            was = old.label, id_key(old.case_id), self.old.regions.get(old.file, "")
            return other or was != (new.label, id_key(new.case_id), entry.region)

        return [entry for entry in self.entries if entry.old and differs(entry.old, entry)]

    def _carried(self) -> History:
        """The old history under today's names, with the cases that have left or changed."""
        old = self.old
        names = {entry.old.file: entry.case.file for entry in self.entries if entry.old}
        left = [case for case in old.cases if case.file not in names]
        left += [entry.old for entry in self._corrected() if entry.old]
        former = [*old.history.former, *old.as_former(left)]
        return old.history.following(names).model_copy(
            update={
                "cuts": old.history.cuts or [Cut(number=1)],
                "former": former,
                "fingerprints": old.fingerprints(),
            }
        )

    def _with_batches(self, history: History, new: list[Case]) -> History:
        """A batch with a corrected case is taught again, unless most of its images are gone."""
        cuts, adds_up = history.cuts, running_type(self.settings).adds_up
        here = {e.old.file: e.case for e in self.entries if e.old and not e.is_gone}
        wrong = {e.old.file for e in self._corrected() if e.old and e.case.split == "train"}
        again, stuck = [], list[str]()
        for lesson in standing(self.old.lessons(self.floor)):
            files = {case.file for case in lesson.cases}
            if files & wrong and (2 * len(files & here.keys()) >= len(files) or not adds_up):
                again.append(lesson.cut.number)
                wrong -= files
            stuck += sorted(files & wrong)
        if stuck:
            _log.warning(
                "At %s, %s will be taught as corrected. What was taught of them before stays in "
                "the model too, as most images of that turn are gone.",
                *(self.site.spec.name, first_few(stuck)),
            )
        late = [*new, *(here[file] for file in sorted(wrong))]
        # With nothing to teach, nothing is replaced.
        adds_up = adds_up or not (again or any(case.split == "train" for case in late))
        history = on_calendar(history, new, self.site.spec.joined, self.settings)
        cuts = history.cuts[:-1] if history.cuts != cuts else cuts
        last = history.cuts[-1] if history.cuts != cuts else next_cut(cuts, adds_up=adds_up)
        last = last.model_copy(update={"replaces": sorted({*last.replaces, *again})})
        undated = late[len(new) :] if self.settings.period else late
        arrived = history.arrived | {case.file: last.number for case in undated}
        return history.model_copy(update={"cuts": [*cuts, last], "arrived": arrived})
