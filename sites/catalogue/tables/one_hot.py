"""Tables with one column for each class."""

from fedsim.errors import first_few
from fedsim.tasks import task_for
from sites.catalogue.spec import SiteSpec
from sites.catalogue.tables.columns import Table, no_column, places_of
from sites.catalogue.tables.sheets import Line
from sites.catalogue.values.labels import is_blank, plain_number

ON = {"1", "x", "true", "yes", "y"}
OFF = {"0", "false", "no", "n"}


def class_columns(table: Table, spec: SiteSpec) -> list[int]:
    """The columns that federation.toml lists; or, without a label column, those of 0 and 1."""
    if isinstance(spec.columns.label, list):
        return named_columns(table, spec.columns.label, spec)
    if "label" in table.columns or spec.columns.label == "":
        return []
    places = [
        index
        for index, name in enumerate(table.header)
        if name and index not in table.columns.values() and _holds_flags(table, index)
    ]
    # Beside masks no label is needed, and flags that do not pick one class are something else.
    if "mask" in table.columns and any(
        sum(_flag(line, index) in ON for index in places) != 1 for line in table.lines
    ):
        return []
    return places if len(places) > 1 else []


def named_columns(table: Table, names: list[str], spec: SiteSpec) -> list[int]:
    for name in names:
        if not places_of(name, table.header):
            raise no_column(table.path, name, table.header, spec.name)
    return [places_of(name, table.header)[0] for name in names]


def marked_class(table: Table, line: Line, places: list[int]) -> str:
    """The name of the one marked column, or nothing. Raises ValueError."""
    flags = {index: flag for index in places if (flag := _flag(line, index))}
    for index, flag in flags.items():
        if flag not in ON | OFF:
            raise ValueError(f"'{flag}' under {table.header[index]} is no mark. Write 1 or 0.")
    marked = [table.header[index] for index, flag in flags.items() if flag in ON]
    if len(marked) > 1:
        raise ValueError(
            f"{' and '.join(marked)} are marked together, but a case has one class. Keep one "
            "mark, or list the class columns as columns.label = [...] in federation.toml. If they "
            f"are findings that can occur together, give --task {task_for('findings').name}."
        )
    return marked[0] if marked else ""


def _flag(line: Line, index: int) -> str:
    cell = line.cells[index] if index < len(line.cells) else ""
    return "" if is_blank(cell) else plain_number(cell.lower())


def _holds_flags(table: Table, index: int) -> bool:
    """Mostly, so that a slip in a class's column is reported and does not hide the class."""
    flags = [flag for line in table.lines if (flag := _flag(line, index))]
    return bool(flags) and sum(flag in ON or flag in OFF for flag in flags) >= 0.75 * len(flags)


def doubt_marks(table: Table, places: list[int], spec: SiteSpec) -> list[str]:
    """A problem if guessed class columns, such as male and female, may hide the real label."""
    rivals = [
        name
        for index, name in enumerate(table.header)
        if name and index not in (*places, *table.columns.values()) and _holds_names(table, index)
    ]
    if spec.columns.label or not (places and rivals):
        return []
    return [
        f"{table.path} has no label column, and the classes could be "
        f"{first_few(table.header[index] for index in places)}, or else the values of "
        f'{first_few(rivals)}. Settle it with label = "{rivals[0]}", or a list of the class '
        f"columns, under [sites.{spec.name}.columns] in federation.toml."
    ]


def _holds_names(table: Table, index: int) -> bool:
    """A few words, each used several times."""
    names = {_flag(line, index) for line in table.lines} - {""}
    return 1 < len(names) <= len(table.lines) / 2 and all(name[0].isalpha() for name in names)
