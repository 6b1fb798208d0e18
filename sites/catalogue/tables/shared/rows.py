"""A site's own rows of a table that it shares."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from sites.catalogue.spec import SiteSpec
from sites.catalogue.tables.cells import readable_lines
from sites.catalogue.tables.columns import Table, no_column
from sites.catalogue.tables.finder import FileFinder
from sites.catalogue.tables.shared.names import site_key
from sites.catalogue.values.labels import is_blank


def own_rows(table: Table, spec: SiteSpec) -> Table:
    """As if the site had written the table, and without the column that names it."""
    if not (share := spec.share):
        return table
    if share.column not in table.header:
        raise no_column(table.path, share.column, table.header, spec.name)
    at = table.header.index(share.column)
    # A ditto mark may repeat a cell of another site's row.
    every = readable_lines(table, [share.column], spec)
    lines = [line for line in every if line.cells[at] in share.values]
    if folder := own_folder(spec.path, [spec.name, *share.values]):
        finders = FileFinder(spec.path), FileFinder(spec.path / folder)
        for role in table.columns.keys() & {"file", "mask"}:
            for cells in (line.cells for line in lines):
                place = table.columns[role]
                cells[place] = _within(folder, cells[place], *finders, mask=role == "mask")
    header = [name * (place != at) for place, name in enumerate(table.header)]
    return replace(table, header=header, lines=lines)


def own_folder(top: Path, names: list[str]) -> str:
    """The sub-folder that is named for a site, or ''."""
    keys = {*map(site_key, names)}
    named = (child for child in sorted(top.iterdir()) if site_key(child.name) in keys)
    return next((child.name for child in named if child.is_dir()), "")


def _within(folder: str, typed: str, top: FileFinder, own: FileFinder, *, mask: bool) -> str:
    """Hospitals number their files alike, so a missing one must not be found at another."""
    name = typed.replace("\\", "/")
    if is_blank(name) or top.has(name):
        return typed
    with suppress(ValueError):  # Several fit, and the search from the top says so.
        name = own.find(name, mask=mask)
    return f"{folder}/{name.removeprefix(f'{folder}/')}"
