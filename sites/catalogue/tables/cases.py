"""Find a site's table, and join its rows to the images that they name."""

from collections import defaultdict
from dataclasses import replace
from itertools import islice
from pathlib import Path

from fedsim.errors import InputError, first_few
from sites.catalogue.case import Case, Listing
from sites.catalogue.files import (
    TABLE_NAMES,
    is_clutter,
    is_outside,
    looks_like_mask,
    may_be_dicom,
    site_files,
)
from sites.catalogue.pacs import Export, find_series, pick_series, tagged
from sites.catalogue.spec import Share, SiteSpec
from sites.catalogue.tables.columns import Table, names_cases, read_table, sheets_of
from sites.catalogue.tables.finder import FileFinder
from sites.catalogue.tables.rows import Row, read_rows
from sites.catalogue.tables.shared.rows import own_rows
from sites.errors import DataError

_SUFFIXES = (".csv", ".tsv", ".tab", ".xlsx")
_AS_TEXT = ("labels.txt", "labels.csv.txt", "labels.tsv.txt")
_UNREAD_SUFFIXES = (".xls", ".ods", ".numbers")
_SAMPLED_LINES = 30


def list_table(spec: SiteSpec, listing: Listing) -> tuple[Table | None, dict[str, Row]]:
    """The site's table, unless it is class folders, and the row of each case by its `file`.

    The cases go into `listing`.
    """
    finder = FileFinder(spec.path)
    if not (table := _choose(spec, finder, listing)):
        return None, {}
    path, rows = table.path, read_rows(table, spec, listing)
    export = Export(spec.path, listing) if any(row.keys for row in rows) else None
    has_dates = any(row.typed_date for row in rows)
    claims: dict[str, list[tuple[Row, Case]]] = defaultdict(list)
    unmatched = []
    for row in rows:
        try:
            cases = _cases(row, spec, finder, export, listing)
        except ValueError as error:
            listing.problems.append(f"{path}, line {row.line}: {error}")
            continue
        if not cases:
            unmatched.append(f"'{next(iter(row.keys.values()), row.case.file)}' in line {row.line}")
        for case in cases:
            dated = replace(case, acquired=row.case.acquired) if has_dates else case
            claims[case.file].append((row, dated))
    listing.cases = [claimed[0][1] for claimed in claims.values()]
    by_file = {file: claimed[0][0] for file, claimed in claims.items()}
    untyped = {file for file, row in by_file.items() if not row.case.patient_id}
    listing.cases = _with_the_tables_ids(listing.cases, untyped, spec)
    listing.problems += [_repeated(path, claimed) for claimed in claims.values() if claimed[1:]]
    if unmatched:
        listing.left_out["unmatched"] += len(unmatched)
        series = f" of the series '{spec.series}'" if spec.series else ""
        (listing.warnings if claims else listing.problems).append(
            f"{path}: unmatched rows are left out, {len(unmatched)} in all, as no DICOM image"
            f"{series} belongs to them ({first_few(unmatched)}). Export those studies, or "
            "correct the rows."
        )
    present = (file for file in claims if file not in listing.missing)
    if masks := [file for file in present if looks_like_mask(file) and not is_outside(file)]:
        listing.warnings.append(
            f"{path} lists as images what look like masks: {first_few(masks)}. "
            "If they are, remove their rows."
        )
    return table, by_file


def _choose(spec: SiteSpec, finder: FileFinder, listing: Listing) -> Table | None:
    advice = f'with table = "NAME" under [sites.{spec.name}] in federation.toml'
    if spec.table:
        if not (path := spec.path / spec.table).is_file():
            raise DataError(f"The table {path} does not exist. Name the right one {advice}.")
        if spec.share:
            listing.notes.append(_whose(path, spec.share))
        return own_rows(read_table(path, spec), spec)
    files = [p for p in sorted(spec.path.iterdir()) if not is_clutter(p) and p.is_file()]
    if usual := [path for name in TABLE_NAMES for path in files if path.name.lower() == name]:
        if usual[1:] and len({_says(path, spec, listing) for path in usual}) > 1:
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


def _whose(path: Path, share: Share) -> str:
    values = " or ".join(f"'{value}'" for value in share.values)
    return f"Its rows of {path.name} are those with {values} under '{share.column}'."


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


def _says(path: Path, spec: SiteSpec, asked: Listing) -> frozenset[Case]:
    listing = Listing(asked.task, region=asked.region, by_case=asked.by_case)
    return frozenset(row.case for row in read_rows(read_table(path, spec), spec, listing))


def _cases(
    row: Row, spec: SiteSpec, finder: FileFinder, export: Export | None, listing: Listing
) -> list[Case]:
    case = row.case
    if case.mask:
        case = replace(case, mask=finder.find(case.mask, mask=True))
    if export and row.keys:
        return pick_series(export.series_of(row.keys), case, spec, listing)
    case = replace(case, file=finder.find(case.file))
    if not finder.has(case.file):
        listing.missing.add(case.file)
        return [case]
    if not may_be_dicom(case.file):
        return [case]
    path = spec.path / case.file
    if spec.series and path.is_dir():
        files = [f"{case.file}/{file}" for file in site_files(path)]
        return pick_series(find_series(spec.path, files, listing), case, spec, listing)
    return [case if case.patient_id and case.acquired else tagged(spec.path, case)]


def _with_the_tables_ids(cases: list[Case], untyped: set[str], spec: SiteSpec) -> list[Case]:
    """A row without an id gets that of the other rows whose DICOM tags name the same patient."""
    wanted = any(c.patient_id or c.together for c in cases if c.file in untyped)
    ids = defaultdict(set)
    for case in cases if wanted else ():
        if case.file not in untyped and may_be_dicom(file := (case.parts or [case.file])[0]):
            ids[tagged(spec.path, Case(file, "")).patient].add(case.patient_id)
    return [
        replace(case, patient_id=min(ids[case.patient]))
        if case.file in untyped and len(ids[case.patient]) == 1
        else case
        for case in cases
    ]


def _repeated(path: Path, claimed: list[tuple[Row, Case]]) -> str:
    lines = first_few(str(row.line) for row, _ in claimed)
    labels = sorted({case.label for _, case in claimed})
    conflict = f", with conflicting labels: {' and '.join(labels)}" if labels[1:] else ""
    return (
        f"{path}, lines {lines}: {claimed[0][1].file} is "
        f"listed {len(claimed)} times{conflict}. Keep one row for each image."
    )
