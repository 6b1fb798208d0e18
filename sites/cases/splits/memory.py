"""The splits that a site's runs have used, kept so that no patient ever changes sides."""

from collections.abc import Collection
from pathlib import Path

from pydantic import BaseModel

from fedsim.fingerprints import fingerprint
from fedsim.settings.sections import Settings, SplitSettings
from sites.cache.entry import Entry
from sites.cases.history import hashed
from sites.cases.manifest import Manifest
from sites.catalogue.case import SPLITS, Case, Split
from sites.errors import DataError


class _Record(BaseModel):
    splits: dict[str, Split]


def is_grouped(case: Case, settings: SplitSettings) -> bool:
    return settings.by == "patient" and bool(case.patient_id or case.together)


def patient_key(case: Case, digest: str, settings: SplitSettings) -> str:
    """The same at every site, under every label and, without an id, under every file name."""
    return hashed(case) if is_grouped(case, settings) else file_key(digest)


def file_key(digest: str) -> str:
    return fingerprint(digest)[:24]


class SplitMemory:
    def __init__(self, cache: Path, site: Path, settings: Settings) -> None:
        rule = settings.split.model_dump() | {"seed": settings.split_seed}
        self._settings = settings.split
        self._entry = Entry(cache / "splits", f"{fingerprint(str(site), rule)[:32]}.json")

    def read(self) -> dict[str, Split]:
        if record := self._entry.record(_Record):
            return record.splits
        if self._entry.path.exists():
            raise DataError(
                f"{self._entry.path} is damaged. It says which patients earlier runs tested. "
                "Restore it; or delete it, and a few patients of small classes may move."
            )
        return {}

    def add(self, manifest: Manifest) -> None:
        """Files are remembered too, in case their patient is later found, or called otherwise."""
        splits = dict(known := self.read())
        for split in reversed(SPLITS):
            for case in manifest.select(split):
                digest = manifest.digests[case.file]
                splits[patient_key(case, digest, self._settings)] = splits[file_key(digest)] = split
        if splits != known:
            self._entry.save_record(_Record(splits=splits))


def forget_splits(cache: Path, patient: str, digests: Collection[str]) -> None:
    """Under every rule. Another site's patient with the same id has other images, and stays."""
    files = {*map(file_key, digests)}
    for file in (cache / "splits").glob("*.json"):
        entry = Entry(cache / "splits", file.name)
        if (record := entry.record(_Record)) and files & record.splits.keys():
            left = {k: side for k, side in record.splits.items() if k not in {patient, *files}}
            entry.save_record(_Record(splits=left))


class _Patients(BaseModel):
    hashes: set[str]


class Barred:
    """The hashed ids of a site's erased patients, so that no later run takes them in again."""

    def __init__(self, cache: Path, site: Path) -> None:
        self._entry = Entry(cache / "splits", f"erased/{fingerprint(str(site))[:32]}.json")

    def read(self) -> set[str]:
        record = self._entry.record(_Patients)
        return record.hashes if record else set()

    def add(self, patient: str) -> None:
        self._entry.save_record(_Patients(hashes=self.read() | {patient}))
