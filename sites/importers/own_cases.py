"""A site's own cases, as the rows that an import writes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from fedsim.errors import InputError, first_few
from fedsim.tasks import DEFAULT_TASK, TASKS, Task
from sites.catalogue.case import Case
from sites.catalogue.spec import Columns, SiteSpec
from sites.catalogue.survey import survey_of_patients
from sites.catalogue.tables.columns import BOX, CASE_ID, Table, asked_places, places_of
from sites.catalogue.tables.findings import finding_columns
from sites.catalogue.tables.rows import Row
from sites.catalogue.values.findings import states_in
from sites.errors import DataError
from sites.imaging.dicom.headers import read_header
from sites.importers.plan import Entry, Plan

_LEFT_OUT = {"unlabelled": "without a label", "unmatched": "matching no DICOM image"}


def reading(plan: Plan) -> Task:
    """Labels and masks are read together, but findings only if the task asks for them."""
    task = TASKS.get(str(plan.settings.get("task")), DEFAULT_TASK)
    return task if task.has_findings else DEFAULT_TASK


def present_cases(spec: SiteSpec, plan: Plan) -> list[Case]:
    listing = survey_of_patients(spec, reading(plan).name)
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


def _asked_columns(table: Table | None, spec: SiteSpec) -> dict[str, int]:
    """They go along under their usual names, as any later run may ask for them."""
    if not table:
        return {}
    places = {role: asked_places(role, table.header, spec) for role in (BOX, CASE_ID)}
    for role in (role for role, own in places.items() if own[1:]):
        raise DataError(f"{table.path} has several columns '{role}'. Keep one.")
    return {role: own[0] for role, own in places.items() if own}


def entries_of(
    spec: SiteSpec, cases: Sequence[Case], table: Table | None, rows: Mapping[str, Row], task: Task
) -> Callable[[Case], Entry]:
    further, asked = _further_columns(table), _asked_columns(table, spec)

    def plain(case: Case) -> Entry:
        entry = _entry(case, spec, row := rows.get(case.file), further)
        cells = {role: row.cells[place] for role, place in asked.items()} if row else {}
        return replace(entry, case_id=cells.get(CASE_ID, ""), box=cells.get(BOX, ""))

    if not (table and task.has_findings):
        return plain
    names = sorted({name for case in cases for name in states_in(case.label)})
    marks = finding_columns(table, spec, [])
    further = {n: at for n, at in further.items() if at not in marks and n not in names}

    def entry(case: Case) -> Entry:
        states = states_in(case.label)
        findings = {name: str(int(states.get(name, -1))) for name in names}
        return replace(plain(case), label="", findings=findings)

    return entry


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
