"""The ways to cut a site. Each gives the name of a case's new site, or '' for none."""

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from datetime import date
from itertools import pairwise

from fedsim.errors import InputError, suggest
from fedsim.fingerprints import derive_seed
from sites.catalogue.case import Case
from sites.catalogue.federation import FILE_NAME, SiteSpec
from sites.catalogue.tables.columns import Table, places_of
from sites.catalogue.tables.rows import Row
from sites.catalogue.values.dates import DATE_ADVICE, parse_date
from sites.catalogue.values.labels import is_blank, plain_number
from sites.imaging.dicom.headers import read_header, read_tag
from sites.imaging.formats import scan_files

Cut = Callable[[Case], str]


def by_column(name: str, spec: SiteSpec, table: Table | None, rows: Mapping[str, Row]) -> Cut:
    if not table:
        raise InputError(f"{spec.path} has no table, so it has no column '{name}'. Add one.")
    places = places_of(name, table.header)
    if not places:
        hint = suggest(name, filter(None, table.header))
        raise InputError(f"{table.path} has no column '{name}'. {hint}")
    if len(places) > 1:
        raise InputError(f"{table.path} has several columns '{name}'. Rename all but one.")

    def cut(case: Case) -> str:
        cell = rows[case.file].cells[places[0]]
        return "" if is_blank(cell) else plain_number(cell)

    return cut


def by_tag(keyword: str, spec: SiteSpec) -> Cut:
    def cut(case: Case) -> str:
        files = [spec.path / part for part in case.parts] or scan_files(spec.path / case.file)
        image = next(filter(read_header, files), None)
        return read_tag(image, keyword) if image else ""

    return cut


def by_date(texts: list[str], spec: SiteSpec, rows: Mapping[str, Row]) -> tuple[list[str], Cut]:
    """With the periods' names, earliest first. A cut date is the first day of the later one."""
    starts = sorted(set(map(_cut_date, texts)))
    periods = [f"{start} to before {end}" for start, end in pairwise(starts)]
    periods = [f"before {starts[0]}", *periods, f"from {starts[-1]}"]

    def cut(case: Case) -> str:
        row = rows.get(case.file)
        if row and len({bisect_right(starts, day) for day in row.days}) > 1:
            raise InputError(
                f"The date '{row.typed_date}' of {case.file} could be on either side of a cut, "
                'since day and month cannot be told apart. Put date_order = "dmy" or "mdy" under '
                f"[sites.{spec.name}] in {spec.path.parent / FILE_NAME}."
            )
        return periods[bisect_right(starts, case.acquired)] if case.acquired else ""

    return periods, cut


def by_chance(sites: int, spec: SiteSpec, cases: Sequence[Case]) -> tuple[list[str], Cut]:
    """With the sites' names. They get patients in turn, in an order that is random but fixed."""
    patients = sorted({case.patient for case in cases}, key=lambda name: derive_seed(0, name))
    if len(patients) < sites:
        raise InputError(
            f"{spec.path} has only {len(patients)} patients for {sites} sites. Lower --deal."
        )
    parts = [f"part-{number}" for number in range(1, sites + 1)]
    homes = {patient: parts[index % sites] for index, patient in enumerate(patients)}
    return parts, lambda case: homes[case.patient]


def _cut_date(text: str) -> date:
    try:
        return parse_date(text)
    except ValueError as error:
        raise InputError(f"--cut-date: {error}. {DATE_ADVICE}") from None
