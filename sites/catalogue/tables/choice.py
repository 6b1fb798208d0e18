"""Which file in a site's folder is its table."""

from itertools import islice
from pathlib import Path

from fedsim.errors import InputError, first_few
from sites.catalogue.case import Case, Listing
from sites.catalogue.federation import SiteSpec
from sites.catalogue.files import TABLE_NAMES, is_clutter
from sites.catalogue.tables.columns import Table, names_cases, read_table, sheets_of
from sites.catalogue.tables.finder import FileFinder
from sites.catalogue.tables.rows import read_rows
from sites.errors import DataError

_SUFFIXES = (".csv", ".tsv", ".tab", ".xlsx")
_AS_TEXT = ("labels.txt", "labels.csv.txt", "labels.tsv.txt")
_UNREAD_SUFFIXES = (".xls", ".ods", ".numbers")
_SAMPLED_LINES = 30


def choose_table(spec: SiteSpec, finder: FileFinder, listing: Listing) -> Table | None:
    """None for a site of class folders."""
    advice = f'with table = "NAME" under [sites.{spec.name}] in federation.toml'
    if spec.table:
        if not (path := spec.path / spec.table).is_file():
            raise DataError(f"The table {path} does not exist. Name the right one {advice}.")
        return read_table(path, spec)
    files = [p for p in sorted(spec.path.iterdir()) if not is_clutter(p) and p.is_file()]
    if usual := [path for name in TABLE_NAMES for path in files if path.name.lower() == name]:
        if usual[1:] and any(_says(path, spec) != _says(usual[0], spec) for path in usual[1:]):
            names = " and ".join(path.name for path in usual)
            raise DataError(f"{spec.path}: {names} differ. Keep one, or choose it {advice}.")
        return read_table(usual[0], spec)
    tables = [p for p in files if p.suffix.lower() in _SUFFIXES or p.name.lower() in _AS_TEXT]
    listers = [path for path in tables if _lists_images(path, spec, finder)]
    if len(listers) > 1:
        names = first_few(path.name for path in listers)
        raise DataError(f"{spec.path} has several tables: {names}. Choose one {advice}.")
    if listers:
        return read_table(listers[0], spec)
    for path in files:
        if path.suffix.lower() in _UNREAD_SUFFIXES and path.stem.lower() == "labels":
            raise DataError(f"{path} is in a format that is not read. Save it as XLSX or CSV.")
    if unread := [p.name for p in files if p in tables or p.suffix.lower() in _UNREAD_SUFFIXES]:
        listing.warnings.append(
            f"{spec.path}: {first_few(unread)} is not read, as it is no CSV, TSV or XLSX with a "
            f"column of files. If it holds the labels, name it {advice}."
        )
    return None


def _lists_images(path: Path, spec: SiteSpec, finder: FileFinder) -> bool:
    """Cells count too: with odd column names the user needs a message, not folders as classes."""
    try:
        return any(
            names_cases(line, spec)
            or any("." in file for cell in line.cells for file in finder.matches(cell))
            for sheet in sheets_of(path, spec)
            for line in islice(sheet.lines, _SAMPLED_LINES)
        )
    except InputError:
        return True


def _says(path: Path, spec: SiteSpec) -> set[Case]:
    return {row.case for row in read_rows(read_table(path, spec), spec, Listing())}
