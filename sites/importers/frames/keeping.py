"""Lay out pandas tables as a federation in the cache.

They name patients, so they lie with the other patient data, and a run records only the folder.
That is named for its content, so a run keeps its tables whatever the program does next.

    tables/FEDERATION/federation.toml
    tables/sites/SITE/TABLE.csv

The cache remembers splits and erased patients by a site's folder. So a site keeps its folder for
as long as a new table shares an image with an earlier one.
"""

import csv
import io
import logging
import os
from collections.abc import Collection, Mapping
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tomli_w
from pydantic import ValidationError

from fedsim.errors import InputError, first_few
from fedsim.fingerprints import fingerprint
from fedsim.io.files import write_atomically
from fedsim.settings.files import explain
from sites.cache.folder import cache_folder
from sites.cases.history import hashed
from sites.cases.splits.memory import Barred
from sites.catalogue.case import Case
from sites.catalogue.spec import FILE_NAME, FederationFile, SharedTable, SiteSpec
from sites.catalogue.tables.columns import roles_in
from sites.catalogue.tables.shared.names import site_key
from sites.catalogue.values.labels import is_blank
from sites.importers.frames.reading import Rows, by_site, rows_of

if TYPE_CHECKING:
    from pandas import DataFrame

_PATHS = ("file", "mask")
_SITES = Path("tables", "sites")


def write_frames(
    tables: "DataFrame | Mapping[Any, DataFrame]",
    root: Path,
    description: Mapping[str, Any],
    cache: Path | None,
) -> Path:
    """Relative paths start at `root`. `description` has further keys for federation.toml."""
    try:
        file = FederationFile.model_validate(description)
    except ValidationError as error:
        raise InputError(f"As the keys of {FILE_NAME}: {explain(error)}.") from error
    parts = _given(tables) if isinstance(tables, Mapping) else by_site(rows_of(tables), file, root)
    own = dict(description.get("sites", {}))
    for name in own.keys() - parts.keys():
        raise InputError(f"No table has the site '{name}', only: {first_few(parts, 12)}.")
    own = {name: _with_shared(name, own.get(name, {}), file.table) for name in parts}
    description = {key: value for key, value in description.items() if key != "table"}
    specs = {name: _spec(name, root, own[name]) for name in parts}
    placed = {name: _with_full_paths(rows, specs[name]) for name, rows in parts.items()}
    _refuse_shared_files(placed, specs)
    cache, sites = cache_folder(cache), {}
    for name, rows in placed.items():
        home = _home(cache, specs[name], rows)
        table = home / f"{fingerprint(rows)[:16]}.csv"
        kept = _without(rows, specs[name], Barred(cache, home).read())
        if erased := len(rows) - len(kept):
            logging.getLogger("sites").warning(
                "%s: the rows of erased patients are left out, %d in all. Delete them.",
                name,
                erased,
            )
        if not table.exists():
            _write(table, kept)
        sites[name] = {**own[name], "path": f"../sites/{home.name}", "table": table.name}
    try:
        text = tomli_w.dumps({"name": first_few(sites, 3)[:200], **description, "sites": sites})
    except TypeError as error:
        raise InputError(f"federation.toml could not hold that: {error}.") from error
    folder = cache / _SITES.parent / fingerprint(text)[:16]
    write_atomically(folder / FILE_NAME, text.encode(), secret=True)
    return folder


def forget_rows(spec: SiteSpec, files: Collection[str]) -> bool:
    """Take erased patients, and these files, out of all tables that the cache has of the site.

    False if its table is not one of those.
    """
    cache = spec.path.parents[2] if spec.path.parts[-3:-1] == _SITES.parts else None
    if not (cache and (cache / "splits").is_dir()):
        return False
    for table in spec.path.glob("*.csv"):
        _write(table, _without(_read(table), spec, Barred(cache, spec.path).read(), files))
    return True


def _given(tables: "Mapping[Any, DataFrame]") -> dict[str, Rows]:
    if not tables:
        raise InputError("The dictionary holds no table. Give one for each site, by its name.")
    return {str(name): rows_of(table, f"The table of {name}") for name, table in tables.items()}


def _with_shared(name: str, keys: Mapping[str, Any], stated: SharedTable) -> dict[str, Any]:
    """A site's keys, with what [table] says of all."""
    hospital = {True: "all sites", False: name, None: None}[stated.same_patients]
    columns = stated.columns.model_dump(exclude_none=True) | keys.get("columns", {})
    shared = {"hospital": hospital, "date_order": stated.date_order}
    return {key: value for key, value in shared.items() if value} | {**keys, "columns": columns}


def _spec(name: str, root: Path, keys: Mapping[str, Any]) -> SiteSpec:
    """As far as reading its columns goes. A site's own `path` is where its relative ones start."""
    try:
        spec = SiteSpec.model_validate({"name": name, "path": root, **keys})
    except ValidationError as error:
        raise InputError(f"The site {name[:40]!r}: {explain(error)}.") from error
    return spec.model_copy(update={"path": root / spec.path.expanduser()})


def _with_full_paths(table: Rows, spec: SiteSpec) -> Rows:
    header, *rows = table
    roles = roles_in(header, spec)
    if "file" not in roles:
        raise InputError(
            f"The table of {spec.name} has no column 'file', only: {first_few(header, 25)}. "
            "Give that name to the column with the images' paths."
        )
    for place in (place for role in _PATHS for place in roles.get(role, ())):
        if place in roles.get("patient_id", ()):  # It names the patient too, and must stay so.
            raise InputError(f"Give the table of {spec.name} a column 'patient_id' of its own.")
        for row in (row for row in rows if not is_blank(row[place])):
            full = spec.path / Path(row[place].replace("\\", "/")).expanduser()
            row[place] = Path(os.path.normpath(full)).as_posix()
    return table


def _refuse_shared_files(tables: Mapping[str, Rows], specs: Mapping[str, SiteSpec]) -> None:
    homes: dict[str, str] = {}
    for name, table in tables.items():
        for file in _column(table, specs[name], "file"):
            if not is_blank(file) and homes.setdefault(file, name) != name:
                raise InputError(
                    f"{file} is listed for {homes[file]} and {name}, but an image has one site. "
                    "Give each file its whole path, or drop a row."
                )


def _home(cache: Path, spec: SiteSpec, table: Rows) -> Path:
    name, files = fingerprint(site_key(spec.name))[:12], {*_column(table, spec, "file")} - {""}
    for earlier in sorted((cache / _SITES).glob(f"{name}-*/*.csv")):
        if any(not files.isdisjoint(row) for row in _read(earlier)):
            return earlier.parent
    homes = (cache / _SITES / f"{name}-{number}" for number in count(1))
    return next(home for home in homes if not home.exists())


def _without(
    table: Rows, spec: SiteSpec, patients: Collection[str], files: Collection[str] = ()
) -> Rows:
    """`patients` are hashes of ids."""
    rows = zip(table[1:], *(_column(table, spec, r) for r in ("file", "patient_id")), strict=True)
    return [table[0]] + [
        row
        for row, file, patient in rows
        if file not in files and not (patient and hashed(Case("", "", patient)) in patients)
    ]


def _column(table: Rows, spec: SiteSpec, role: str) -> list[str]:
    places = roles_in(table[0], spec).get(role)
    return [row[places[0]] if places else "" for row in table[1:]]


def _read(file: Path) -> Rows:
    with file.open(encoding="utf-8", newline="") as text:
        return [[cell.strip() for cell in row] for row in csv.reader(text)]


def _write(file: Path, table: Rows) -> None:
    # A space keeps a spreadsheet from running a cell as a formula, and fedsim strips it on reading.
    guarded = ([" " * cell.startswith((*"=@+-",)) + cell for cell in row] for row in table)
    csv.writer(text := io.StringIO()).writerows(guarded)
    try:
        write_atomically(file, text.getvalue().encode(), secret=True)
    except OSError as error:
        raise InputError(f"Cannot write {file}: {error.strerror}. Name another cache.") from error
