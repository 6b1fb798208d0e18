"""Any one site, cut into several by a column, a DICOM tag, dates or chance."""

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from fedsim.errors import InputError, first_few, suggest
from fedsim.fingerprints import derive_seed
from fedsim.tasks import TASKS
from sites.catalogue.case import Case, Listing
from sites.catalogue.federation import Federation, federation_file, read_federation
from sites.catalogue.files import TABLE_NAMES, is_clutter
from sites.catalogue.spec import FILE_NAME, SiteSpec
from sites.catalogue.tables.cases import list_table
from sites.catalogue.tables.columns import Table, places_of
from sites.catalogue.tables.rows import Row
from sites.catalogue.tables.shared.names import is_site_column, site_key
from sites.catalogue.values.dates import DATE_ADVICE, parse_date
from sites.catalogue.values.labels import is_blank, plain_number, tidy_label
from sites.imaging.dicom.headers import read_header, read_tag
from sites.imaging.formats import scan_files
from sites.importers.own_cases import entries_of, present_cases, reading
from sites.importers.plan import Plan, convention

_MOST_SITES = 200

Cut = Callable[[Case], str]
"""Gives the name of a case's new site, or '' for none."""


def read(
    source: Path,
    column: str | None,
    tag: str | None,
    cut_dates: list[str],
    deal: int | None,
    encoding: str | None,
    task: str | None,
) -> Plan:
    if sum(map(bool, (column, tag, cut_dates, deal))) != 1:
        raise InputError(
            "Say how to cut the site, with one of --by-column NAME, --by-tag KEYWORD, "
            "--cut-date DATE and --deal N."
        )
    if task is not None and task not in TASKS:
        raise InputError(f"Unknown task '{task}'. {suggest(task, TASKS)}")
    given = {"task": task} if task else {}
    if column and (whole := _with_one_table(source, column, encoding)):
        return _by_site(replace(whole, settings=whole.settings | given))
    spec, settings = _spec(source)
    spec = spec.model_copy(update={"encoding": encoding or spec.encoding})
    plan = Plan(
        spec.name,
        "The order is a chronology: it follows the cut dates.",
        hospital=spec.hospital or spec.name,
        synthetic=spec.synthetic,
        structures=spec.structures,
        settings=settings | given,
        site_keys=spec.model_dump(
            include={"group", "min_class_size", "ids_in_names"}, exclude_defaults=True
        ),
        no_columns=[role for role, name in spec.columns if name == ""],
    )
    cases = present_cases(spec, plan)
    table, rows = list_table(spec, Listing(reading(plan)))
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
    key = site_key if is_site_column(column or "") else tidy_label
    entry = entries_of(spec, cases, table, rows, reading(plan))
    for case in cases:
        if name := cut(case):
            site = spellings.setdefault(key(name), name)
            plan.add(site, entry(case))
        else:
            plan.left_out[f"without {value}"] += 1
    _check_count(list(spellings.values()), spec, value)
    if column or tag:
        _order(plan, certain=all(len(row.days) < 2 for row in rows.values()))
    if any(each.series_uid for each in plan.entries):
        plan.export = spec.path
    if loose := sum(not each.patient_id for each in plan.entries):
        plan.notes.append(f"Cases without a patient id: {loose:,}. They are split by image.")
    return plan


def _with_one_table(source: Path, column: str, encoding: str | None) -> Federation | None:
    """The federation in `source`, if that column of its one table names its sites."""
    folder = _site_folder(source)
    is_described = federation_file(folder)
    if not is_described and (encoding or federation_file(folder.parent)):
        return None
    try:
        federation = read_federation(folder)
    except InputError:  # Then it is one site, which any column can cut.
        if is_described:
            raise
        return None
    shares = (spec.share for spec in federation.sites)
    return federation if any(s and places_of(column, [s.column]) for s in shares) else None


def _by_site(federation: Federation) -> Plan:
    """The same federation, with a folder and a table for each site."""
    order = "The order is that of the source's federation.toml."
    plan = Plan(
        federation.name, order, synthetic=federation.synthetic, settings=federation.settings
    )
    if not federation.ordered and any(spec.joined for spec in federation.sites):
        plan.order_note, plan.ordered = "No order is given, so it follows the sites' dates.", False
    is_certain = True
    kept = {"joined", "hospital", "group", "min_class_size", "ids_in_names", "structures"}
    for spec in federation.sites:
        cases, (table, rows) = present_cases(spec, plan), list_table(spec, Listing(reading(plan)))
        entry = entries_of(spec, cases, table, rows, reading(plan))
        for case in cases:
            plan.add(spec.name, entry(case))
        plan.own_keys[spec.name] = spec.model_dump(include=kept, exclude_defaults=True)
        is_certain &= all(len(row.days) < 2 for row in rows.values())
        plan.no_columns += [role for role, name in spec.columns if name == ""]
        if any(each.series_uid for each in plan.sites.get(spec.name, ())):
            plan.export = spec.path
    plan.notes = [*dict.fromkeys(plan.notes)]
    if not any(spec.hospital for spec in federation.sites):
        plan.hospital = federation.name  # As after any cut: DICOM tags may name one patient twice.
    if not (federation.ordered or any(spec.joined for spec in federation.sites)):
        _order(plan, certain=is_certain)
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
