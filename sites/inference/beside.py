"""The table beside an image, which gives its mask or box and its case. It needs no labels."""

import os
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from sites.catalogue.case import Case, Listing
from sites.catalogue.federation import site_in
from sites.catalogue.files import TABLE_NAMES
from sites.catalogue.spec import SiteSpec
from sites.catalogue.studies.unlabelled import every_row, named_files
from sites.catalogue.tables.columns import read_table
from sites.catalogue.tables.finder import FileFinder
from sites.catalogue.values.patient_ids import patient_key
from sites.errors import DataError


class Listed(NamedTuple):
    case: Case
    """With the full path of its mask."""
    joins: tuple[str, ...]
    listed: int


class Tables:
    """Each image goes by the nearest table above it."""

    def __init__(self, region: str | None, *, by_case: bool) -> None:
        self._region, self.by_case = region, by_case
        self._rows: dict[Path, dict[Path, Listed] | None] = {}
        self._masks: set[Path] = set()

    def row_of(self, case: Case) -> Listed | None:
        """Raises InputError for a table that cannot be read."""
        path = _full((case.parts or [case.file])[0])
        for folder in path.parents:
            if folder not in self._rows:
                self._rows[folder] = self._read(folder)
            if (rows := self._rows[folder]) is not None:
                # A row may name the folder of a series.
                return next(filter(None, map(rows.get, (path, *path.parents))), None)
        return None

    def is_mask(self, case: Case) -> bool:
        """By a table that has been read."""
        path = _full((case.parts or [case.file])[0])
        return not self._masks.isdisjoint((path, *path.parents))

    def _read(self, folder: Path) -> dict[Path, Listed] | None:
        """None if the folder has no table."""
        name = next((name for name in TABLE_NAMES if os.path.lexists(folder / name)), None)
        if not name:
            return None
        spec = next(iter(site_in(folder)), SiteSpec(name=folder.name or "site", path=folder))
        table = read_table(folder / name, spec)
        rows = every_row(table, spec, Listing(region=self._region, by_case=self.by_case))
        members = defaultdict(list)
        for row in (row for row in rows if row.case.case_id):
            members[patient_key(row.case.case_id)].append(row.case)
        for own in members.values():
            if len({case.patient for case in own if case.patient_id}) > 1:
                raise DataError(
                    f"{table.path}: the case '{own[0].case_id}' has several patients. Give each "
                    "case an id of its own."
                )
        found: dict[Path, Listed] = {}
        for file, case in named_files(table, rows, spec, FileFinder(folder)):
            key, mask = patient_key(case.case_id), case.mask and str(_full(folder / case.mask))
            self._masks |= {Path(mask)} if mask else set()
            joins = (str(folder), key) if case.case_id else ()
            listed = Listed(replace(case, mask=mask), joins, len(members[key]))
            if found.setdefault(_full(folder / file), listed) != listed:
                raise DataError(f"{table.path} lists {file} twice. Keep one row for each image.")
        return found


def _full(path: str | Path) -> Path:
    """With links left as they are named, since the table lies beside the link."""
    return Path(os.path.normpath(Path(path).absolute()))
