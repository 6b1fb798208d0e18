"""A folder's images for monitoring: which have labels, whose the others are, and from when."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path, PurePosixPath

from fedsim.errors import InputError, first_few
from sites.catalogue.case import Case, Listing
from sites.catalogue.files import TABLE_NAMES, is_clutter, is_outside
from sites.catalogue.pacs import tagged
from sites.catalogue.patients import find_patients
from sites.catalogue.spec import SiteSpec
from sites.catalogue.studies.unlabelled import every_row, named_files
from sites.catalogue.survey import survey
from sites.catalogue.tables.columns import Table, read_table
from sites.catalogue.tables.finder import FileFinder
from sites.catalogue.tables.rows import Row
from sites.catalogue.values.dates import is_plausible
from sites.catalogue.values.labels import classes_of
from sites.errors import DataError
from sites.inference.evaluate.own_data import sites_in, under_rule
from sites.inference.inputs import Input, find_inputs
from sites.inference.intake import SeriesRule
from sites.inference.trained import TrainedModel

Span = tuple[str, str]
"""The first and the last month, as 2024-03."""

_YEARS = re.compile(r"([12]\d{3})(?:\.0+)?(?:\s*(?:[-/\u2013\u2014]|to)\s*([12]\d{3}))?")
_DATED_NAME = re.compile(r"([12]\d{3})[-_.](0[1-9]|1[0-2])(?:[-_.][0-3]\d)?")
_MONTH_IN_YEAR = re.compile(r"(?<![^/])([12]\d{3})/(0[1-9]|1[0-2])(?![^/])")


@dataclass(frozen=True)
class Folder:
    spec: SiteSpec
    has_labels: bool
    unlabelled: list[Input]
    """With paths from the site's folder."""
    years: dict[date, Span]
    """What a date stands for that was typed without a month."""

    def span(self, case: Case) -> Span | None:
        """By its table or its header, or else by the name of a folder such as 2024-03."""
        if day := case.acquired:
            return self.years.get(day, (f"{day:%Y-%m}",) * 2)
        folders = PurePosixPath(self.spec.path.name, case.file).parent
        named = map(_DATED_NAME.fullmatch, _MONTH_IN_YEAR.sub(r"\1-\2", str(folders)).split("/"))
        days = [date(int(each[1]), int(each[2]), 1) for each in named if each]
        return (f"{days[-1]:%Y-%m}",) * 2 if days and is_plausible(days[-1]) else None


def list_folders(model: TrainedModel, folder: Path, series: str | None) -> list[Folder]:
    """The one hospital in `folder`. Each of its months may be laid out as a site."""
    specs = sites_in(folder, model.manifest.classes)
    for spec in specs:  # Images without a row are watched too, and could be any site's.
        spec.check_own_folder()
    if specs[1:] and not all(_DATED_NAME.fullmatch(spec.path.name) for spec in specs):
        raise InputError(
            f"{folder} holds several sites: {first_few(spec.name for spec in specs)}. Give the "
            "folder of one. If they are one hospital's months, name each like 2024-03."
        )
    return [_listed(model, spec, spec.series if series is None else series) for spec in specs]


def _listed(model: TrainedModel, spec: SiteSpec, series: str | None) -> Folder:
    table, task = _table(spec), model.task
    rows = _rows(table, spec) if table else []
    given = [] if series is None else [series]
    rule = SeriesRule.of(model.manifest, given)
    surveyed = survey(under_rule(spec, rule, model.settings), task.name)
    labelled = [case for case in surveyed.cases if getattr(case, task.column)]
    has_labels = bool(labelled)
    if not table:  # Its folders may be named for patients or months.
        has_labels = not {case.label for case in labelled}.isdisjoint(model.manifest.classes)
    elif not (labelled or task.has_masks):  # Labels that no case has got are a fault to report.
        has_labels = any(classes_of(surveyed.labels, spec.aliases).values())
    finder = FileFinder(spec.path)
    named = named_files(table, rows, spec, finder) if table else []
    by_file, taken = dict(named), {case.mask for _, case in named if case.mask}
    taken |= {file for case in labelled if has_labels for file in (case.file, *case.parts)}
    elsewhere = [file for file in by_file if is_outside(file) or not finder.has(file)]
    paths = [spec.path, *(spec.path / file for file in elsewhere if file not in taken)]
    found = find_inputs(paths, model.manifest, given).found
    inputs = []
    for each in found:
        case = _from_the_site(each.case, spec.path)
        names = [*case.parts[:1], *_with_folders(case.file)]
        if taken.isdisjoint(names) and not (case.file == "." and by_file and not case.parts):
            typed = next(filter(None, map(by_file.get, names)), Case("", ""))
            case = replace(typed, file=case.file, parts=case.parts, label="", split=None)
            case = replace(case, mask=each.case.mask, crop=each.case.crop)
            header = tagged(spec.path, replace(case, file=(case.parts or [case.file])[0]))
            inputs.append(each._replace(case=replace(header, file=case.file)))
    listing = Listing(cases=[each.case for each in inputs])
    find_patients(spec, listing)
    inputs = [each._replace(case=case) for each, case in zip(inputs, listing.cases, strict=True)]
    return Folder(spec, has_labels, inputs, dict(_years(rows)))


def _table(spec: SiteSpec) -> Table | None:
    """The one that a run would read, though it may lack labels."""
    if spec.table:
        if not (path := spec.path / spec.table).is_file():
            raise DataError(f"The table {path} does not exist. Correct it in federation.toml.")
        return read_table(path, spec)
    files = [path for path in sorted(spec.path.iterdir()) if not is_clutter(path)]
    if usual := [path for path in files if path.name.lower() in TABLE_NAMES]:
        return read_table(usual[0], spec)
    tables = []
    for path in (path for path in files if path.suffix.lower() in (".csv", ".tsv", ".xlsx")):
        try:
            tables.append(read_table(path, spec))
        except InputError:  # It lists no images.
            continue
    if tables[1:]:
        names = first_few(table.path.name for table in tables)
        raise DataError(f"{spec.path} has several tables: {names}. Call one labels.csv.")
    return tables[0] if tables else None


def _rows(table: Table, spec: SiteSpec) -> list[Row]:
    rows = every_row(table, spec, Listing())
    for row in (row for row in rows if len({day.replace(day=1) for day in row.days}) > 1):
        raise DataError(
            f"{table.path}, line {row.line}: the month of '{row.typed_date}' cannot be told from "
            f'its day. Write dates as 2019-05-31, or put date_order = "dmy" or "mdy" under '
            f"[sites.{spec.name}] in a federation.toml beside the folder."
        )
    return rows


def _years(rows: list[Row]) -> Iterator[tuple[date, Span]]:
    for row in rows:
        if row.case.acquired and (years := _YEARS.fullmatch(row.typed_date.strip())):
            yield row.case.acquired, (f"{years[1]}-01", f"{years[2] or years[1]}-12")


def _from_the_site(case: Case, site: Path) -> Case:
    def named(file: str) -> str:
        path = Path(file)
        return (path.relative_to(site) if path.is_relative_to(site) else path).as_posix()

    return replace(case, file=named(case.file), parts=tuple(map(named, case.parts)))


def _with_folders(file: str) -> list[str]:
    """A row may name the folder of a series."""
    return [file, *map(str, PurePosixPath(file).parents[:-1])]
