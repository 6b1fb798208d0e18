"""All of this happens at the site. The server later hears only which of its turns to do again."""

import csv
import shutil
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fedsim.errors import InputError
from fedsim.fingerprints import fingerprint
from fedsim.io.files import write_atomically
from fedsim.io.spreadsheets import to_csv
from fedsim.tasks import TASKS
from sites.cache.folder import unused
from sites.cache.shards import forget_rows
from sites.cases.history import hashed
from sites.cases.manifest import Manifest
from sites.cases.reading import KEY_PREFIX, case_fingerprint
from sites.cases.splits.memory import Barred, forget_splits
from sites.cases.state import RunState, scores_folder
from sites.catalogue.case import Case
from sites.catalogue.spec import SiteSpec
from sites.catalogue.survey import survey_of_patients
from sites.gate import forget_looks

_SAMPLED = 500


@dataclass(frozen=True)
class Erased:
    images: int
    """Those of the patient that the cache or the site's folder knew of. 0 for a repeat."""
    runs: list[str]
    """Those whose lists of cases held the patient."""
    files: list[str]
    """What the site's folder still lists of the patient. fedsim never writes there."""
    has_runs: bool
    """Whether the cache knows any run of the site. If not, it may be the wrong one."""


def erase_patient(spec: SiteSpec, patient_id: str, cache: Path, run: str | None) -> Erased | None:
    """None if the site never had such a patient. `run` is one that the site is known to be in.

    The lists of cases go last, so an erasure that was cut short is finished by repeating it.
    """
    patient, barred = hashed(Case("", "", patient_id.strip())), Barred(cache, spec.home)
    readings = {task.target: task.name for task in TASKS.values()}.values()
    listed = {c.file: c for task in readings for c in survey_of_patients(spec, task).cases}
    own = [case for case in listed.values() if case.patient_id and hashed(case) == patient]
    with unused(cache):
        lists = _lists_of(spec, cache, run, listed.values())
        holding = {name: each for name, each in lists.items() if _digests(each, patient)}
        digests = {digest for each in holding.values() for digest in _digests(each, patient)}
        digests |= {*_contents(spec.path, own)}
        known = barred.read().union(*(each.history.barred for each in lists.values()))
        if not (digests or own or patient in known):
            return None
        barred.add(patient)
        _forget_features(cache, digests, holding.values())
        forget_looks(cache, digests)
        forget_splits(cache, patient, digests)
        for name, manifest in holding.items():
            _forget_scores(scores_folder(cache, name, spec.name), manifest, patient)
            state = RunState(cache, name, spec.name)
            state.forget_rounds()
            state.save_manifest(_without(manifest, patient), state.pictures())
        for name in lists.keys() - holding.keys():  # An update of these must not take them in.
            state, manifest = RunState(cache, name, spec.name), lists[name]
            bars = sorted({*manifest.history.barred, patient})
            state.save_manifest(
                manifest.with_history(manifest.history, barred=bars), state.pictures()
            )
    return Erased(
        len(digests) * bool(holding or patient not in known),
        sorted(holding),
        [case.file for case in own],
        bool(lists),
    )


def _lists_of(
    spec: SiteSpec, cache: Path, run: str | None, listed: Collection[Case]
) -> dict[str, Manifest]:
    """By run. Another federation may have a site of this name, with a patient of this id, so a
    list counts only if it has an image in common with the site's folder or with one that counts.
    """
    runs = (folder.name for folder in (cache / "runs").glob("*"))
    every = {name: own for name in runs if (own := RunState(cache, name, spec.name).manifest())}
    files = {file for each in every.values() for file in each.digests}
    sample = [case for case in listed if case.file in files] or [*listed]
    known = {*_contents(spec.path, sample[:: len(sample) // _SAMPLED + 1])}
    known |= {*every[run].digests.values()} if run in every else set()
    ours: dict[str, Manifest] = {}
    while more := {
        name: each
        for name, each in every.items()
        if name not in ours and not known.isdisjoint(each.digests.values())
    }:
        ours |= more
        known.update(*(each.digests.values() for each in more.values()))
    return ours


def _contents(folder: Path, cases: Collection[Case]) -> Iterator[str]:
    for case in cases:
        with suppress(InputError):  # The hospital may have deleted the image first.
            yield case_fingerprint(folder, case)


def _digests(manifest: Manifest, patient: str) -> set[str]:
    now = (manifest.digests[case.file] for case in manifest.cases if hashed(case) == patient)
    return {*now, *(each.digest for each in manifest.history.former if each.patient == patient)}


def _without(manifest: Manifest, patient: str) -> Manifest:
    """An image whose id was corrected from this patient's to another's is not theirs, and stays."""
    history = manifest.history
    own = [case for case in manifest.cases if hashed(case) == patient]
    contents = {manifest.digests[case.file] for case in own}
    former = [each for each in history.former if each.patient == patient or each.digest in contents]
    batches = [history.batch_of(case) for case in own if case.split != "test"]
    batches += [each.batch for each in former if each.split != "test"]
    left = manifest.at({case.file: case for case in manifest.cases if hashed(case) != patient})
    return left.with_history(
        left.history,
        former=[each for each in history.former if each not in former],
        erased=[*history.erased, min(batches, default=0)],
        barred=sorted({*history.barred, patient}),
        fingerprints=manifest.fingerprints(),
    )


class _WithCrops(set[str]):
    """Also holds the `feature_key` of every crop of its images, to masks that are long gone too."""

    def __init__(self, keys: set[str]) -> None:
        super().__init__(key[:KEY_PREFIX] for key in keys)

    def __contains__(self, key: object) -> bool:
        return super().__contains__(str(key)[:KEY_PREFIX])


def _forget_features(cache: Path, digests: set[str], lists: Collection[Manifest]) -> None:
    masks = {
        fingerprint(digest, each.masks.digests[file])
        for each in lists
        for file, digest in each.digests.items()
        if each.masks and digest in digests
    }
    forget_rows(folder := cache / "features", _WithCrops(digests | masks))
    # fedsim 0.2 kept a file for each image, and named those for masks so that none can be found.
    for digest in digests:
        for file in folder.glob(f"*/{digest[:2]}/{digest}.*"):
            file.unlink()
    if (folder / "derived").exists():
        shutil.rmtree(folder / "derived")


def _forget_scores(folder: Path, manifest: Manifest, patient: str) -> None:
    """A row begins with the case's file and its patient's id, perhaps guarded by an apostrophe."""
    ids = {case.patient_id for case in manifest.cases if hashed(case) == patient}
    for file in folder.glob("*.csv"):
        with file.open(encoding="utf-8", newline="") as text:
            header, *rows = csv.reader(text, quoting=csv.QUOTE_NONNUMERIC)
        kept = (row for row in rows if ids.isdisjoint([row[1], row[1].removeprefix("'")]))
        write_atomically(file, to_csv(header, kept).encode())
