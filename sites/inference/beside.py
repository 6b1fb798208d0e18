"""The table beside an image, which gives its mask or box and its case. It needs no labels."""

import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from fedsim.errors import InputError
from sites.catalogue.case import Case, Listing
from sites.catalogue.federation import federation_file, read_federation
from sites.catalogue.files import TABLE_NAMES
from sites.catalogue.spec import SiteSpec
from sites.catalogue.studies.unlabelled import every_row, named_files
from sites.catalogue.tables.columns import read_table
from sites.catalogue.tables.finder import FileFinder
from sites.catalogue.tables.shared.rows import own_rows
from sites.catalogue.tables.shared.specs import has_one_table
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
        found: dict[Path, Listed] = {}
        for spec in (specs := _sites_in(folder)):
            for file, listed in self._of_site(folder, spec):
                if found.setdefault(_full(folder / file), listed) != listed:
                    raise DataError(
                        f"{spec.table} lists {file} twice. Keep one row for each image."
                    )
        return found if specs else None

    def _of_site(self, folder: Path, spec: SiteSpec) -> Iterator[tuple[str, Listed]]:
        table = own_rows(read_table(folder / (spec.table or ""), spec), spec)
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
        for file, case in named_files(table, rows, spec, FileFinder(folder)):
            key, mask = patient_key(case.case_id), case.mask and str(_full(folder / case.mask))
            self._masks |= {Path(mask)} if mask else set()
            joins = (str(folder), spec.name, key) if case.case_id else ()
            yield file, Listed(replace(case, mask=mask), joins, len(members[key]))


def _sites_in(folder: Path) -> list[SiteSpec]:
    """Those that have a `table` for this folder, with what a federation.toml says of them."""
    usual = next((folder / name for name in TABLE_NAMES if os.path.lexists(folder / name)), None)
    specs: list[SiteSpec] = []
    try:
        if federation_file(folder) or (usual and has_one_table(folder)):
            specs = read_federation(folder, whole=False).sites
        elif federation_file(folder.parent):
            specs = read_federation(folder.parent, whole=False).sites
    except InputError:  # A folder far above the image may have nothing to do with it.
        if usual:
            raise
    own = [spec for spec in specs if spec.path.resolve() == folder.resolve()]
    return [
        spec.model_copy(update={"table": folder / table})
        for spec in own or [SiteSpec(name=folder.name or "site", path=folder)]
        if (table := spec.table or usual)
    ]


def _full(path: str | Path) -> Path:
    """With links left as they are named, since the table lies beside the link."""
    return Path(os.path.normpath(Path(path).absolute()))
