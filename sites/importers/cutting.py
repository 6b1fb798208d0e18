"""Any one site, cut into several by a column, a DICOM tag, dates or chance."""

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from fedsim.errors import InputError, first_few, suggest
from fedsim.fingerprints import derive_seed
from sites.catalogue.case import Case, Listing
from sites.catalogue.federation import (
    FILE_NAME,
    Columns,
    Federation,
    SiteSpec,
    federation_file,
    has_one_table,
    read_federation,
)
from sites.catalogue.files import TABLE_NAMES, is_clutter
from sites.catalogue.survey import survey
from sites.catalogue.tables.cases import list_table
from sites.catalogue.tables.columns import Table, places_of
from sites.catalogue.tables.rows import Row
from sites.catalogue.values.dates import DATE_ADVICE, parse_date
from sites.catalogue.values.labels import is_blank, plain_number, tidy_label
from sites.errors import DataError
from sites.imaging.dicom.headers import read_header, read_tag
from sites.imaging.formats import scan_files
from sites.importers.plan import Entry, Plan, convention

_MOST_SITES = 200
_LEFT_OUT = {"unlabelled": "without a label", "unmatched": "matching no DICOM image"}

Cut = Callable[[Case], str]
"""Gives the name of a case's new site, or '' for none."""


def read(
    source: Path,
    column: str | None,
    tag: str | None,
    cut_dates: list[str],
    deal: int | None,
    encoding: str | None,
) -> Plan:
    if sum(map(bool, (column, tag, cut_dates, deal))) != 1:
        raise InputError(
            "Say how to cut the site, with one of --by-column NAME, --by-tag KEYWORD, "
            "--cut-date DATE and --deal N."
        )
    if column and (whole := _with_one_table(source, column, encoding)):
        return _by_site(whole)
    spec, settings = _spec(source)
    spec = spec.model_copy(update={"encoding": encoding or spec.encoding})
    plan = Plan(
        spec.name,
        "The order is a chronology: it follows the cut dates.",
        hospital=spec.hospital or spec.name,
        synthetic=spec.synthetic,
        structures=spec.structures,
        settings=settings,
        site_keys=spec.model_dump(
            include={"group", "min_class_size", "ids_in_names"}, exclude_defaults=True
        ),
        no_columns=[role for role, name in spec.columns if name == ""],
    )
    cases = _present_cases(spec, plan)
    table, rows = list_table(spec, Listing())
    rows = {case.file: rows[case.file] for case in cases} if table else {}
    if column:
        value, cut = f"a value in the column {column}", _by_column(column, spec, table, rows)
    elif tag:
        value, cut = f"the DICOM tag {tag}", _by_tag(tag, spec)
    elif deal:
        value, cut = "a patient", _by_chance(deal, spec, cases, plan)
    else:
        value, cut = "a date", _by_date(cut_dates, spec, rows, plan)
    spellings: dict[str, str] = {}
    further = _further_columns(table)
    for case in cases:
        if name := cut(case):
            site = spellings.setdefault(tidy_label(name), name)
            plan.add(site, _entry(case, spec, rows.get(case.file), further))
        else:
            plan.left_out[f"without {value}"] += 1
    _check_count(list(spellings.values()), spec, value)
    if column or tag:
        _order(plan, certain=all(len(row.days) < 2 for row in rows.values()))
    if any(entry.series_uid for entry in plan.entries):
        plan.export = spec.path
    if loose := sum(not entry.patient_id for entry in plan.entries):
        plan.notes.append(f"Cases without a patient id: {loose:,}. They are split by image.")
    return plan


def _with_one_table(source: Path, column: str, encoding: str | None) -> Federation | None:
    """The federation in `source`, if that column of its one table names its sites."""
    folder = _site_folder(source)
    if not federation_file(folder) and (
        encoding or federation_file(folder.parent) or not has_one_table(folder, column)
    ):
        return None
    federation = read_federation(folder)
    shares = (spec.share for spec in federation.sites)
    return federation if any(s and places_of(column, [s.column]) for s in shares) else None


def _by_site(federation: Federation) -> Plan:
    """The same federation, with a folder and a table for each site."""
    order = "The order is that of the source's federation.toml."
    plan = Plan(
        federation.name, order, synthetic=federation.synthetic, settings=federation.settings
    )
    if not federation.ordered:
        plan.order_note, plan.ordered = "No order is given, so it follows the sites' dates.", False
    kept = {"joined", "hospital", "group", "min_class_size", "ids_in_names", "structures"}
    for spec in federation.sites:
        cases, (table, rows) = _present_cases(spec, plan), list_table(spec, Listing())
        further = _further_columns(table)
        for case in cases:
            plan.add(spec.name, _entry(case, spec, rows.get(case.file), further))
        plan.own_keys[spec.name] = spec.model_dump(include=kept, exclude_defaults=True)
        plan.no_columns += [role for role, name in spec.columns if name == ""]
        if any(entry.series_uid for entry in plan.sites.get(spec.name, ())):
            plan.export = spec.path
    plan.notes = [*dict.fromkeys(plan.notes)]
    return plan


def _spec(source: Path) -> tuple[SiteSpec, dict[str, Any]]:
    """As its federation describes it, if it is in one; and that federation's settings."""
    folder = _site_folder(source)
    for holder in (folder, folder.parent):
        if federation_file(holder):
            federation = read_federation(holder)
            sites = federation.sites
            is_sole = holder == folder and not sites[1:]
            for spec in sites:
                if is_sole or (not spec.share and folder in (spec.path, holder / spec.name)):
                    return spec, federation.settings
            if holder == folder:
                for spec in sites:
                    spec.check_own_folder()
                names = first_few(spec.name for spec in sites)
                raise InputError(f"{folder} is a federation. Give the folder of one site: {names}.")
    return SiteSpec(name=folder.name or "site", path=folder), {}


def _site_folder(source: Path) -> Path:
    """Past the lone folders that unpacking wraps around a table."""
    folder = source
    for _ in range(2):
        children = [child for child in folder.iterdir() if not is_clutter(child)]
        if len(children) != 1 or not children[0].is_dir():
            break
        folder = children[0]
        if federation_file(folder) or any((folder / name).is_file() for name in TABLE_NAMES):
            return folder
    return source


def _present_cases(spec: SiteSpec, plan: Plan) -> list[Case]:
    listing = survey(spec)
    if listing.problems:
        advice = "Here, --encoding NAME states it too."
        raise DataError(listing.problems, advice * any("encoding =" in p for p in listing.problems))
    for reason, count in listing.left_out.items():
        plan.left_out[_LEFT_OUT.get(reason, reason)] += count
    plan.notes += listing.notes
    if listing.unreadable:
        plan.notes.append(f"Damaged files: {len(listing.unreadable):,}. {listing.unreadable[0]}")
    plan.not_found += sorted(listing.missing)
    cases = [case for case in listing.cases if case.file not in listing.missing]
    if not cases:
        raise InputError(
            f"Looked in {spec.path} for its images ({first_few(plan.not_found, 3)}), and found "
            "none. Give the folder that holds both the table and the images."
        )
    return cases


def _further_columns(table: Table | None) -> dict[str, int]:
    """Those that fedsim does not read, unless they are named like one that it writes."""
    if not table:
        return {}
    taken = {place for role in Columns.model_fields for place in places_of(role, table.header)}
    taken |= set(table.columns.values())
    return {name: place for place, name in enumerate(table.header) if name and place not in taken}


def _entry(case: Case, spec: SiteSpec, row: Row | None, further: dict[str, int]) -> Entry:
    file, series_uid = spec.path / case.file, ""
    if case.parts:
        first, last = spec.path / case.parts[0], spec.path / case.parts[-1]
        uids = {header.series_uid for header in map(read_header, (first, last)) if header}
        series_uid = uids.pop() if len(uids) == 1 else ""
        # Slices without a common UID were grouped by their folder.
        file = file if series_uid else first.parent
    day = case.acquired.isoformat() if case.acquired else ""
    return Entry(
        file,
        case.label,
        case.patient_id,
        mask=spec.path / case.mask if case.mask else None,
        # An ambiguous date stays as it was typed, so that no guess passes for a fact.
        acquired=row.typed_date if row and len(row.days) > 1 else day,
        split=case.split or "",
        series_uid=series_uid,
        together=case.together,
        extras={name: row.cells[place] for name, place in further.items()} if row else {},
    )


def _check_count(sites: list[str], spec: SiteSpec, value: str) -> None:
    if not sites:
        raise InputError(f"No case in {spec.path} has {value}. Cut the site by something else.")
    if len(sites) == 1:
        raise InputError(
            f"The cut leaves {spec.path} as one site, '{sites[0]}'. Cut it where its cases differ."
        )
    if len(sites) > _MOST_SITES:
        raise InputError(
            f"The cut makes {len(sites):,} sites ({first_few(sites, 3)}), over the limit of "
            f"{_MOST_SITES}. Cut by something that many cases share, such as the scanner."
        )


def _order(plan: Plan, *, certain: bool) -> None:
    first = {
        site: min((entry.acquired for entry in entries if entry.acquired), default="")
        for site, entries in plan.sites.items()
    }
    plan.put_largest_first()
    if certain and all(first.values()) and len(set(first.values())) == len(first):
        plan.sites = dict(sorted(plan.sites.items(), key=lambda site: first[site[0]]))
        plan.order_note = "The order is a chronology: it follows each site's earliest date."
    else:
        plan.order_note = convention("dates do not settle it, so the largest site comes first")


def _by_column(name: str, spec: SiteSpec, table: Table | None, rows: Mapping[str, Row]) -> Cut:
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


def _by_tag(keyword: str, spec: SiteSpec) -> Cut:
    def cut(case: Case) -> str:
        files = [spec.path / part for part in case.parts] or scan_files(spec.path / case.file)
        image = next(filter(read_header, files), None)
        return read_tag(image, keyword) if image else ""

    return cut


def _by_date(texts: list[str], spec: SiteSpec, rows: Mapping[str, Row], plan: Plan) -> Cut:
    """`plan` gets the periods, earliest first. A cut date is the first day of the later one."""
    try:
        starts = sorted(set(map(parse_date, texts)))
    except ValueError as error:
        raise InputError(f"--cut-date: {error}. {DATE_ADVICE}") from None
    periods = [f"{start} to before {end}" for start, end in pairwise(starts)]
    periods = [f"before {starts[0]}", *periods, f"from {starts[-1]}"]
    plan.sites = {period: [] for period in periods}

    def cut(case: Case) -> str:
        row = rows.get(case.file)
        if row and len({bisect_right(starts, day) for day in row.days}) > 1:
            raise InputError(
                f"The date '{row.typed_date}' of {case.file} could be on either side of a cut, "
                'since day and month cannot be told apart. Put date_order = "dmy" or "mdy" under '
                f"[sites.{spec.name}] in {spec.path.parent / FILE_NAME}."
            )
        return periods[bisect_right(starts, case.acquired)] if case.acquired else ""

    return cut


def _by_chance(sites: int, spec: SiteSpec, cases: Sequence[Case], plan: Plan) -> Cut:
    """`plan` gets the sites. They take patients in turn, in an order that is random but fixed."""
    patients = sorted({case.patient for case in cases}, key=lambda name: derive_seed(0, name))
    if len(patients) < sites:
        raise InputError(
            f"{spec.path} has only {len(patients)} patients for {sites} sites. Lower --deal."
        )
    parts = [f"part-{number}" for number in range(1, sites + 1)]
    homes = {patient: parts[index % sites] for index, patient in enumerate(patients)}
    plan.sites = {part: [] for part in parts}
    plan.order_note = convention("the sites are artificial, dealt at random by patient")
    plan.hospital = None  # No patient is at two, and each site can stratify its own split.
    return lambda case: homes[case.patient]
