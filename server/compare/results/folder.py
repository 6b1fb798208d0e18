"""Write a comparison's files, in place of nothing but those of the same comparison."""

import hashlib
import json
import tempfile
from collections.abc import Iterable
from pathlib import Path

from pydantic import BaseModel, ValidationError

from fedsim.errors import InputError, first_few
from fedsim.fingerprints import file_fingerprint
from fedsim.io.files import write_atomically
from server.compare.results import spreadsheets, tables
from server.reporting.reports import Report

_TEXTS = {
    "comparison.json": lambda comparison: json.dumps(comparison, indent=2) + "\n",
    "comparison.txt": tables.as_text,
    "comparison.csv": spreadsheets.as_csv,
    "comparison.md": tables.as_markdown,
    "comparison.tex": tables.as_latex,
    "comparison-runs.csv": spreadsheets.runs_csv,
    "comparison-hospitals.csv": spreadsheets.hospitals_csv,
    "comparison-classes.csv": spreadsheets.classes_csv,
    "comparison-tests.csv": spreadsheets.tests_csv,
}
_FIGURES = [
    f"comparison-{name}.{kind}"
    for name in ("scores", "stages", "privacy")
    for kind in ("svg", "pdf")
]


class _Receipt(BaseModel):
    subject: list[str]
    digests: list[str]


class Folder:
    """A comparison with more seeds or more rows is still the same one."""

    kind = "comparison"
    names: tuple[str, ...] = (*_TEXTS, *_FIGURES)

    def __init__(self, path: Path, runs: Iterable[str], split: str) -> None:
        """`runs` are fingerprints, each of a planned run's settings and data."""
        self.path = path.expanduser()
        self._subject, self._receipt = [split, *runs], self.path / f".{self.kind}-receipt.json"
        self._check()

    def _check(self) -> list[str]:
        """Refuse a folder where something would be lost. Gives the digests of the files there."""
        paths = filter(Path.exists, (self.path / name for name in self.names))
        there = {path.name: file_fingerprint(path) if path.is_file() else "" for path in paths}
        try:
            receipt = _Receipt.model_validate_json(self._receipt.read_bytes())
        except (OSError, ValidationError):
            receipt = _Receipt(subject=[], digests=[])
        if foreign := [name for name, digest in there.items() if digest not in receipt.digests]:
            raise InputError(
                f"{self.path} holds {first_few(foreign)}, which fedsim does not know to be its own "
                "and unchanged. Move that away, or give --to another folder."
            )
        if there and not set(receipt.subject) <= set(self._subject):
            raise InputError(
                f"{self.path} holds another {self.kind}: of other settings or data, or with seeds "
                "or rows that this one lacks. Delete its files, or give --to another folder."
            )
        return list(there.values())

    def prepare(self) -> None:
        """Before the runs, so that hours of them do not end in a wrong path."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.path).close()
        except OSError as error:
            raise InputError(
                f"Cannot write to {self.path}: {error.strerror}. Give --to another folder."
            ) from error

    def files(self, comparison: Report, /) -> dict[str, bytes]:
        from server.compare.results.figures import figures

        files = {name: text(comparison).encode() for name, text in _TEXTS.items()}
        return files | {f"comparison-{name}": each for name, each in figures(comparison).items()}

    def write(self, result: Report) -> None:
        files = self.files(result)
        # First, and with the old files too, so that a kill leaves none that is not on it.
        digests = [*self._check(), *(hashlib.sha256(each).hexdigest() for each in files.values())]
        receipt = _Receipt(subject=self._subject, digests=digests)
        write_atomically(self._receipt, receipt.model_dump_json().encode())
        for name, content in files.items():
            write_atomically(self.path / name, content)
        for stale in {*self.names} - files.keys():
            (self.path / stale).unlink(missing_ok=True)
