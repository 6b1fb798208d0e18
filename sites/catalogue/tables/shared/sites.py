"""Find the table at the top of a federation's folder, and the sites that it names."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from fedsim.errors import InputError, first_few, suggest
from sites.catalogue.files import TABLE_NAMES, is_clutter, looks_like_mask
from sites.catalogue.spec import FILE_NAME, SharedTable, SiteSpec
from sites.catalogue.tables.cells import readable_lines
from sites.catalogue.tables.columns import PACS_KEYS, Table, places_of, read_table, sheets_of
from sites.catalogue.tables.shared import names
from sites.catalogue.tables.shared.rows import own_folder
from sites.catalogue.tables.sheets import Line
from sites.catalogue.values.labels import is_blank, plain_number
from sites.catalogue.values.patient_ids import patient_id, patient_key
from sites.errors import DataError

_ALL = "*"
_HEADER_WITHIN = 100
_MOST_SITES = 200
_UNDER = f"under [table] in {FILE_NAME}"


class Found(NamedTuple):
    table: Table
    """Its lines are as wide as its header, and free of ditto marks."""
    place: int
    """Of the column of sites."""

    @property
    def column(self) -> str:
        return self.table.header[self.place]

    @property
    def cells(self) -> list[str]:
        return [line.cells[self.place] for line in self.table.lines]


def find_table(folder: Path, stated: SharedTable) -> Found | None:
    """None if no table at the top has a column of sites."""
    if stated.site == "":
        return None
    keys = stated.model_dump(include={"encoding", "columns"})
    spec = SiteSpec(name=_ALL, path=folder, **keys)
    try:
        found = [each for path in _tables(folder, stated) if (each := _read(path, stated, spec))]
    except InputError as error:  # What is said of one site's table is here said of all.
        text = str(error).replace(f"[sites.{_ALL}", "[table")
        raise DataError(text.replace(", or under [site] in site.toml", "")) from None
    if found[1:] and any(_says(each) != _says(found[0]) for each in found[1:]):
        tables = first_few(each.table.path.name for each in found)
        raise DataError(f'{folder} has several tables: {tables}. Put file = "NAME" {_UNDER}.')
    if stated.model_fields_set and not found:
        raise DataError(
            f"{folder} has no table with a column of sites, and {FILE_NAME} describes one. Put "
            'file = "NAME" and site = "COLUMN" under [table], or remove that section.'
        )
    return found[0] if found else None


def names_several(found: Found) -> bool:
    return len({names.site_key(cell) for cell in found.cells if not names.names_no_site(cell)}) > 1


def sites_of(found: Found, stated: SharedTable, declared: Collection[str]) -> dict[str, list[str]]:
    """Each site with the cells that mean it. Those that are `declared` are not misspelt."""
    path, meant = found.table.path, {*map(names.site_key, [*stated.aliases, *declared])}
    if blank := [
        str(line.number)
        for line, cell in zip(found.table.lines, found.cells, strict=True)
        if not cell or (names.names_no_site(cell) and names.site_key(cell) not in meant)
    ]:
        raise DataError(
            f"{path}, line {first_few(blank)}: the cell under '{found.column}' names no site. "
            "Fill it in, or remove the row."
        )
    sites = names.spellings(found.cells, stated.aliases, declared)
    if len(sites) > _MOST_SITES:
        raise DataError(
            f"{path} has {len(sites):,} sites under '{found.column}' ({first_few(sites, 3)}), over "
            f'the limit of {_MOST_SITES}. Name the right column with site = "COLUMN" {_UNDER}.'
        )
    for name in (name for name in sites if len(name) > 200 or not name.isprintable()):
        raise DataError(f"{path}: the site {name[:40]!r} is too long or holds control characters.")
    for one, other in names.look_alikes(sites):
        if not {one, other} <= {*declared}:
            raise DataError(
                f"{path}: '{one}' and '{other}' under '{found.column}' may be one site. If so, "
                f'spell them alike, or put aliases = {{ "{other}" = "{one}" }} {_UNDER}. If not, '
                "list all the sites in its order."
            )
    for file, homes in _at_several(_images(found, sites)).items():
        raise DataError(
            f"{path} lists '{file}' for {' and '.join(homes)}, but an image has one site. Give "
            "each file its folder, or remove a row."
        )
    return sites


def refuse_shared_ids(found: Found, sites: Mapping[str, list[str]], known: Collection[str]) -> None:
    """One person must stay in one split, and two must not be erased together, so we cannot guess.

    The hospital of the `known` sites is stated.
    """
    if (place := found.table.columns.get("patient_id")) is None:
        return
    typed = [(line[place], site) for line, site in _by_site(found, sites)]
    spelt = {patient_key(cell): cell for cell, _ in typed}
    shared = _at_several((patient_key(cell), site) for cell, site in typed if patient_id(cell))
    if doubtful := {key: homes for key, homes in shared.items() if not {*homes} <= {*known}}:
        examples = (f"{spelt[key]} ({' and '.join(homes)})" for key, homes in doubtful.items())
        raise DataError(
            f"{found.table.path} has the same patient ids at several sites: "
            f"{first_few(examples, 3)}. Put same_patients = true {_UNDER} if an id is one person "
            "at every site, or same_patients = false if each site numbers its own."
        )


def _tables(folder: Path, stated: SharedTable) -> list[Path]:
    if stated.file:
        if not (folder / stated.file).is_file():
            raise DataError(f"The table {folder / stated.file} does not exist. Name it {_UNDER}.")
        return [folder / stated.file]
    files = [path for path in _children(folder) if path.is_file()]
    if usual := [path for path in files if path.name.lower() in TABLE_NAMES]:
        return usual
    # Beside sites of class folders, a table of another name is somebody's overview.
    folders = _image_folders(folder)
    if folders[1:] and any(_image_folders(f)[1:] for f in folders) and not stated.model_fields_set:
        return []
    return [path for path in files if path.suffix.lower() in (".csv", ".tsv", ".xlsx")]


def _children(folder: Path) -> list[Path]:
    return [child for child in sorted(folder.iterdir()) if not is_clutter(child)]


def _image_folders(folder: Path) -> list[Path]:
    inside = _children(folder) if os.access(folder, os.R_OK) else []
    return [each for each in inside if each.is_dir() and not looks_like_mask(f"{each.name}/image")]


def _read(path: Path, stated: SharedTable, spec: SiteSpec) -> Found | None:
    def places(header: list[str]) -> list[int]:
        if stated.site:
            return places_of(stated.site, header)
        return [
            at for at, name in enumerate(header) if len(name) < 40 and names.is_site_column(name)
        ]

    tops = (islice(sheet.lines, _HEADER_WITHIN) for sheet in sheets_of(path, spec))
    if not (stated.file or any(places(cells) for top in tops for cells in _until_broken(top))):
        return None
    table = read_table(path, spec)
    if stated.site and not places(table.header):
        hint = suggest(stated.site, filter(None, table.header))
        raise DataError(f"{path} has no column '{stated.site}'. {hint}")
    table = replace(
        table, lines=readable_lines(table, [table.header[at] for at in places(table.header)], spec)
    )
    if not table.lines:
        raise DataError(f"{path} lists no image. Add one row for each.")
    offered = [Found(table, at) for at in places(table.header) if at not in table.columns.values()]
    real = [f for f in offered if stated.site or not names.holds_body_sites(f.column, f.cells)]
    if offered and not real:
        raise DataError(
            f"{path}: the column '{offered[0].column}' holds parts of the body, such as "
            f"{first_few(sorted({*offered[0].cells} - {''}), 3)}, so this folder is one site. "
            "Give the folder above it, or add a column 'hospital'. If those are hospitals after "
            f'all, put site = "{offered[0].column}" {_UNDER}.'
        )
    real = [each for each in real if any(each.cells)] or real
    if len({_grouping(each) for each in real}) > 1:
        raise DataError(
            f"{path} has several columns that could name the site: "
            f'{", ".join(each.column for each in real)}. Put site = "{real[0].column}", or '
            f"another, {_UNDER}."
        )
    # Of a name and its code, the name.
    return min(real, key=lambda each: any(map(str.isdigit, "".join(each.cells))), default=None)


def _until_broken(lines: Iterator[Line]) -> Iterator[list[str]]:
    with suppress(DataError):  # Under the wrong delimiter, quotation marks need not pair up.
        yield from (line.cells for line in lines)


def _grouping(found: Found) -> tuple[int, ...]:
    numbers: dict[str, int] = {}
    return tuple(numbers.setdefault(names.site_key(cell), len(numbers)) for cell in found.cells)


def _says(found: Found) -> list[list[str]]:
    return [found.table.header, *(line.cells for line in found.table.lines)]


def _by_site(found: Found, sites: Mapping[str, list[str]]) -> Iterator[tuple[list[str], str]]:
    homes = {cell: site for site, cells in sites.items() for cell in cells}
    return ((line.cells, homes[line.cells[found.place]]) for line in found.table.lines)


def _images(found: Found, sites: Mapping[str, list[str]]) -> Iterator[tuple[str, str]]:
    """What names each row's image, and its site."""
    top, columns = found.table.path.parent, found.table.columns
    folders = {site: own_folder(top, [site, *cells]) for site, cells in sites.items()}
    for cells, site in _by_site(found, sites):
        typed = {role: cells[at] for role, at in columns.items() if not is_blank(cells[at])}
        if role := next((role for role in ("file", *PACS_KEYS) if role in typed), None):
            name = plain_number(typed[role]).replace("\\", "/")
            is_own = role == "file" and folders[site] and not os.path.lexists(top / name)
            yield f"{folders[site]}/{name}" if is_own else name, site


def _at_several(pairs: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    homes = defaultdict(set)
    for key, site in pairs:
        homes[key].add(site)
    return {key: sorted(sites) for key, sites in homes.items() if len(sites) > 1}
