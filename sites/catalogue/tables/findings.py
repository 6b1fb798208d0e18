"""Tables with several findings for an image: a column for each, or one column that lists them."""

import json
import re
from collections import Counter

from fedsim.errors import first_few
from sites.catalogue.case import Listing
from sites.catalogue.spec import SiteSpec
from sites.catalogue.tables.columns import Table, no_column, places_of
from sites.catalogue.tables.one_hot import OFF, ON, named_columns
from sites.catalogue.values.findings import SEPARATOR, as_label
from sites.catalogue.values.labels import class_name, is_blank, names_no_class, tidy_label
from sites.errors import DataError

_STATES: dict[str, bool | None] = {
    **dict.fromkeys((*ON, "present", "positive", "pos", "+"), True),
    **dict.fromkeys((*OFF, "absent", "negative", "neg"), False),
    **dict.fromkeys(("-1", "u", "uncertain", "unknown", "unsure", "equivocal"), None),
}
_NOTHING = re.compile(
    r"no[ _]?(?:acute |significant )?(?:findings?|abnormalit(?:y|ies))(?: detected| seen)?"
    r"|none|nothing|nil|normal|healthy|negative|unremarkable|nad"
)
_NO_FINDING = re.compile(
    r"(?:(?:is|patient)[ _-]?)?"
    r"(?:sex|gender|(?:fe)?male|fold|train(?:ing)?|val(?:id(?:ation)?)?|test)"
)
_BARS = re.compile(r"[|;\n]")
_JOINED = re.compile(r" ?[,+&] ?| and ")
_DOUBTED = re.compile(r"\?+ ?(.+)|(.+?) ?(?:\?+|\(\?\)|\(uncertain\))")

States = dict[str, bool]


def finding_columns(table: Table, spec: SiteSpec, subgroups: list[str]) -> list[int]:
    """The columns that federation.toml lists; or, without a label column, those of 0 and 1.

    They never depend on `subgroups`, which each later command may choose anew.
    """
    if isinstance(spec.columns.label, list):
        return named_columns(table, spec.columns.label, spec)
    if "label" in table.columns:
        return []
    places = [
        index
        for index, name in enumerate(table.header)
        if name and index not in table.columns.values()
        if not (_NOTHING.fullmatch(tidy := tidy_label(name)) or _NO_FINDING.fullmatch(tidy))
        if _holds_states(table, index)
    ]
    if not places:
        raise no_column(table.path, "label", table.header, spec.name)
    if both := sorted({at for s in subgroups for at in places_of(s, table.header)} & {*places}):
        rest = [table.header[index] for index in places if index not in both]
        raise DataError(
            f"{table.path}: {first_few(table.header[index] for index in both)} is asked for as a "
            "subgroup, but its marks could also be those of a finding. List the findings, as in "
            f"label = {json.dumps(rest, ensure_ascii=False)}, under [sites.{spec.name}.columns] in "
            "federation.toml."
        )
    return places


def finding_labels(
    table: Table, places: list[int], spec: SiteSpec, listing: Listing
) -> dict[int, str]:
    """By line number. A line that says nothing of any finding has a blank."""
    states = _marked(table, places, spec, listing) if places else _listed(table, spec, listing)
    return {line.number: as_label(own) for line, own in zip(table.lines, states, strict=True)}


def _marked(table: Table, places: list[int], spec: SiteSpec, listing: Listing) -> list[States]:
    names = {index: class_name(table.header[index], spec.aliases) for index in places}
    listing.labels |= {tidy_label(table.header[index]) for index in places}
    for name, columns in Counter(names.values()).items():
        if columns > 1 or SEPARATOR in name:
            why = f"is the name of {columns} columns" if columns > 1 else f"has a '{SEPARATOR}'"
            raise DataError(
                f"{table.path}: the finding '{name}' {why}. Give each a name of its own."
            )
    rows = []
    for line in table.lines:
        marks = {index: mark for index in places if (mark := _mark(line.cells[index]))}
        listing.problems += [
            f"{table.path}, line {line.number}: '{mark}' under {table.header[index]} is no mark. "
            "Write 1 for present, 0 for absent, and -1 or nothing for unknown."
            for index, mark in marks.items()
            if mark not in _STATES
        ]
        rows.append(
            {names[i]: s for i, mark in marks.items() if (s := _STATES.get(mark)) is not None}
        )
    lacked = {name for row in rows for name, is_there in row.items() if not is_there}
    blanks = [
        table.header[index]
        for index, name in names.items()
        if name not in lacked and any(name in row for row in rows)
        if not all(_mark(line.cells[index]) for line in table.lines)
    ]
    if blanks:
        listing.problems.append(
            f"{table.path}: no row has a 0 under {first_few(blanks)}, so a blank there may mean "
            "absent or unknown. Write 0 where the finding is absent, and -1 where it is unknown."
        )
    return rows


def _listed(table: Table, spec: SiteSpec, listing: Listing) -> list[States]:
    """A finding that a cell leaves out is absent, if the site records it at all."""
    cells = [line.cells[table.columns["label"]] for line in table.lines]
    # A comma parts findings too, unless it may be part of a name.
    names = " ".join([*spec.findings, *spec.aliases])
    has_commas = "," in names if spec.findings else any(map(_BARS.search, cells))
    separator = _BARS.pattern if has_commas else f"{_BARS.pattern}|,"
    cells = ["none" if cell == "[]" else cell for cell in cells]
    said = [_named(re.split(separator, cell), spec, listing) for cell in cells]
    met = {name for own in said if own for name, is_sure in own.items() if is_sure}
    recorded = {class_name(name, spec.aliases) for name in spec.findings}
    # As in 'mass + effusion', which would else be a finding of its own, and deny them both.
    for name in met - recorded - {*spec.aliases.values()}:
        parts = [class_name(part, spec.aliases) for part in _JOINED.split(name)]
        if parts[1:] and {*parts} <= (recorded or met):
            met.remove(name)
            for own in said:
                if own and name in own:
                    own |= dict.fromkeys(parts, own.pop(name))
    if not recorded:
        recorded, listing.guessed_findings = met, sorted(met)
    if others := sorted(met - recorded):
        listing.problems.append(
            f"{table.path} lists {first_few(others, 12)}, which {spec.name} does not name among "
            "its findings. Add that there, or give an alias."
        )
    return [
        {} if own is None else {name: name in own for name in recorded if own.get(name, True)}
        for own in said
    ]


def _named(parts: list[str], spec: SiteSpec, listing: Listing) -> States | None:
    """Whether each finding in a cell is certain. None if the image has not been read."""
    named, is_read = {}, False
    for text in (tidy_label(part.strip(" []'\"")) for part in parts):
        doubted = _DOUBTED.fullmatch(text) if not is_blank(text) else None
        listing.labels.add(typed := doubted[1] or doubted[2] if doubted else text)
        if names_no_class(name := class_name(typed, spec.aliases)):
            continue
        is_read = is_read or not (doubted and _NOTHING.fullmatch(name))
        if not _NOTHING.fullmatch(name):
            named[name] = not doubted
    return named if is_read else None


def _mark(cell: str) -> str:
    return "" if is_blank(mark := tidy_label(cell)) else mark


def _holds_states(table: Table, index: int) -> bool:
    """Mostly, so that a slip in a finding's column is reported and does not hide the finding."""
    marks = [mark for line in table.lines if (mark := _mark(line.cells[index]))]
    known = sum(mark in _STATES for mark in marks)
    return any(_STATES.get(mark) is not None for mark in marks) and known >= 0.75 * len(marks)
