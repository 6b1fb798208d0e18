"""A pandas table as text, and its rows by site, under the rules for one table in a folder."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedsim.errors import InputError, first_few
from sites.catalogue.spec import FILE_NAME, FederationFile, SiteSpec
from sites.catalogue.tables.columns import Table, places_of, roles_in
from sites.catalogue.tables.shared.names import holds_body_sites, is_site_column
from sites.catalogue.tables.shared.sites import Found, refuse_shared_ids, sites_of
from sites.catalogue.tables.sheets import Line

if TYPE_CHECKING:
    from pandas import DataFrame

Rows = list[list[str]]
"""The header first."""


def rows_of(table: "DataFrame", whose: str = "The table") -> Rows:
    import pandas as pd

    if not isinstance(table, pd.DataFrame):
        raise InputError(
            f"{whose} is a {type(table).__name__}. Give a folder, a pandas DataFrame with a column "
            "'site', or a dictionary of DataFrames by site."
        )
    if table.empty or table.columns.nlevels > 1:
        raise InputError(f"{whose} needs one row of column names, and a row for each image.")
    # The patient's id is often the index, and without it a patient could be in every split.
    if named := [name for name in table.index.names if name and name not in table.columns]:
        table = table.reset_index(named)

    def text(name: str, cell: Any) -> str:
        if pd.api.types.is_scalar(cell) or isinstance(cell, os.PathLike):
            return "" if pd.isna(cell) else str(cell).strip()
        is_list = pd.api.types.is_list_like(cell) and not isinstance(cell, Mapping)
        if is_list and all(isinstance(each, str) for each in cell):  # A case's findings.
            return "|".join(sorted(cell)) or "none"
        raise InputError(
            f"{whose} has a {type(cell).__name__} in the column '{name}'. Give each cell a text, "
            "a number, a date, a file's path or a list of findings' names, or drop the column."
        )

    header = [str(name).strip() for name in table.columns]
    return [header, *([*map(text, header, row)] for row in table.itertuples(False, None))]


def site_place(table: Rows, named: str | None = None) -> int | None:
    """Of the one column that names the hospital."""
    header, *rows = table
    if named:
        places = places_of(named, header)
    else:
        places = [
            at
            for at, name in enumerate(header)
            if is_site_column(name) and not holds_body_sites(name, (row[at] for row in rows))
        ]
        places = [at for at in places if at in places_of("site", header)] or places
    return places[0] if len(places) == 1 else None


def by_site(table: Rows, file: FederationFile, root: Path) -> dict[str, Rows]:
    """In the order of their first rows. The column that names them loses its name."""
    (header, *rows), stated = table, file.table
    if (place := site_place(table, stated.site)) is None:
        raise InputError(
            "The table needs one column 'site' that names hospitals, and no parts of the body. It "
            f"has: {first_few(header, 25)}. Rename the hospital's column, or give a dictionary of "
            "tables by site."
        )
    roles = roles_in(header, SiteSpec(name="all", path=root, columns=stated.columns))
    columns = {role: places[0] for role, places in roles.items() if role == "patient_id"}
    lines = [*map(Line, range(len(rows)), rows)]
    found = Found(Table(root / "table", header, columns, lines), place)
    with _in_python(found.table.path):
        sites = sites_of(found, stated, [*(file.order or ()), *file.sites])
        if stated.same_patients is None:
            refuse_shared_ids(found, sites, [n for n, own in file.sites.items() if own.hospital])
    homes = {cell: site for site, cells in sites.items() for cell in cells}
    # Sites that are numbered 0 and 1 would else be taken for a finding.
    header = [name * (at != place) for at, name in enumerate(header)]
    parts: dict[str, Rows] = {}
    for row in rows:
        parts.setdefault(homes[row[place]], [header]).append(row)
    return parts


@contextmanager
def _in_python(path: Path) -> Iterator[None]:
    """The rules speak of a file's lines, and of federation.toml."""
    try:
        yield
    except InputError as error:
        text = str(error).replace(f"{path}, line", "The table, counted from 0, row")
        text = text.replace(f"under [table] in {FILE_NAME}", "in federate(data, table=dict(...))")
        text = re.sub(r"(?<== )(true|false)\b", lambda word: word[0].title(), text)
        raise InputError(text.replace(str(path), "The table").replace('" = "', '": "')) from None
