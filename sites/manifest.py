"""A site's cases as a run first found them: checked, split and fingerprinted."""

from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import date

from pydantic import BaseModel

from fedsim.config import Settings
from fedsim.errors import InputError
from fedsim.fingerprints import file_fingerprint, fingerprint
from sites.case import Case, Split
from sites.errors import DataError
from sites.federation import SiteSpec
from sites.folders import cases_in_folders
from sites.imaging import read_scan
from sites.splits import split_cases
from sites.tables import cases_in_table

_READERS = 4
_LONGEST_LABEL = 200


class Manifest(BaseModel):
    cases: list[Case]
    digests: dict[str, str]
    """The fingerprint of each file's content."""
    is_volume: bool = False
    left_out: dict[str, int] = {}
    """How many rows or files were "unlabelled", "unmatched" or "unreadable", where any were."""

    def fingerprint(self) -> str:
        """Changes with any image, label or split, and tells nothing of file names or patients."""
        return fingerprint([(self.digests[c.file], c.label, c.split) for c in self.cases])

    def counts(self, split: Split) -> dict[str, int]:
        return dict(sorted(Counter(c.label for c in self.cases if c.split == split).items()))

    def earliest(self) -> date | None:
        return min((case.acquired for case in self.cases if case.acquired), default=None)


def list_cases(spec: SiteSpec) -> list[Case]:
    """The site's cases in order of file name, so that the order of a table's rows never matters."""
    table = spec.path / "labels.csv"
    try:
        if table.exists():
            cases = cases_in_table(table, spec)
        else:
            cases = cases_in_folders(spec.path, spec.aliases)
    except OSError as error:
        problem = f"Cannot read {error.filename}: {error.strerror}. Check the path and permissions."
        raise DataError([problem]) from error
    return sorted(cases, key=lambda case: case.file)


def build_manifest(spec: SiteSpec, settings: Settings, known: Callable[[str], bool]) -> Manifest:
    """Decode every image now, bar those `known` by digest, so that none fails in mid-run."""
    cases = list_cases(spec)
    listed = Counter(case.file for case in cases)
    problems = [
        f"{spec.path / file} is listed {times} times. Keep one row for each image."
        for file, times in listed.items()
        if times > 1
    ]
    problems += [
        f"The label {label[:40]!r} is too long or holds control characters. Rename the class."
        for label in sorted({case.label for case in cases})
        if len(label) > _LONGEST_LABEL or not label.isprintable()
    ]
    digests: dict[str, str] = {}

    def inspect(file: str) -> str | None:
        path = spec.path / file
        try:
            if path.is_file():
                digests[file] = file_fingerprint(path)
            if file not in digests or not known(digests[file]):
                read_scan(path)
        except InputError as error:
            return str(error)
        except OSError as error:
            return f"Cannot read {path}: {error.strerror}. Check its permissions."
        return None

    with ThreadPoolExecutor(_READERS) as readers:
        problems += filter(None, readers.map(inspect, listed))
    if problems:
        raise DataError(problems)
    cases = split_cases(cases, settings.split, settings.split_seed, spec.name, spec.hospital)
    return Manifest(cases=cases, digests=digests)
