"""Whether a folder is a federation of one table, and what each of its sites is then told."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from fedsim.errors import InputError, first_few, suggest
from sites.catalogue.files import TABLE_NAMES, is_clutter
from sites.catalogue.spec import FILE_NAME, Share, SharedTable, SiteSpec
from sites.catalogue.tables.shared.names import site_key
from sites.catalogue.tables.shared.sites import (
    Found,
    find_table,
    names_several,
    refuse_shared_ids,
    sites_of,
)

_ONE_HOSPITAL = "all sites"


def has_one_table(folder: Path) -> bool:
    """Whether a table at its top names several sites, with no help from a federation.toml."""
    try:
        found = find_table(folder, SharedTable())
    except InputError:  # As the table of one site it is either read, or refused with the cause.
        return False
    return bool(found and names_several(found))


def sites_of_one_table(
    folder: Path,
    stated: SharedTable,
    entries: Sequence[str],
    order: Sequence[str],
    spec_of: Callable[[str], SiteSpec],
    *,
    whole: bool,
) -> list[SiteSpec]:
    """With those that have a table of their own beside it. Empty if there is no such table.

    `entries` are the names under [sites], and `spec_of` gives a site as if it had a folder.
    """
    listed = {name: spec_of(name) for name in entries}
    folders = [each for each in sorted(folder.iterdir()) if each.is_dir() and not is_clutter(each)]
    apart = {each.name: spec_of(each.name) for each in folders if _has_table(each)}
    apart |= {n: s for n, s in listed.items() if s.table or s.path != folder / n}
    if not (found := _table(folder, stated, listed, apart, folders)):
        return []
    values = sites_of(found, stated, [*order, *entries])
    for name in (name for name in entries if whole and name not in {*values, *apart}):
        raise InputError(
            f"{folder / FILE_NAME} names the site '{name}', but no row of {found.table.path.name} "
            f"has it under '{found.column}'. {suggest(name, values)}"
        )
    if stated.same_patients is None:
        refuse_shared_ids(found, values, [name for name in entries if listed[name].hospital])
    specs = {
        name: _sharing(spec_of(name), folder, found, own, stated) for name, own in values.items()
    }
    specs |= {name: spec for name, spec in apart.items() if whole or spec.path.is_dir()}
    return [specs[name] for name in dict.fromkeys([*entries, *sorted(specs)]) if name in specs]


def _table(
    folder: Path,
    stated: SharedTable,
    listed: Mapping[str, SiteSpec],
    apart: Mapping[str, SiteSpec],
    folders: Sequence[Path],
) -> Found | None:
    """Where the folders are a federation by themselves, a table at the top may be an overview."""
    is_needed = bool(stated.model_fields_set) or (
        not all(spec.path.is_dir() for spec in listed.values()) if listed else _has_table(folder)
    )
    if not is_needed and apart and {each.name for each in folders} <= apart.keys():
        return None
    try:
        found = find_table(folder, stated)
    except InputError:
        if not is_needed and (listed or apart or folders[1:]):
            return None
        raise
    if not (found and (names_several(found) or stated.model_fields_set or (listed and is_needed))):
        return None
    named = {*map(site_key, found.cells)}
    twice = [name for name in apart if site_key(name) in named]
    if twice and is_needed:
        raise InputError(
            f"{first_few(twice)} has rows in {found.table.path}, and also a table or a path of its "
            "own. Keep one of the two."
        )
    return None if twice else found


def _sharing(
    spec: SiteSpec, folder: Path, found: Found, values: list[str], stated: SharedTable
) -> SiteSpec:
    hospital = {True: _ONE_HOSPITAL, False: spec.name, None: None}[stated.same_patients]
    own = {
        "path": folder,
        "table": found.table.path,
        "share": Share(column=found.column, values=values, key=site_key(spec.name)),
        "hospital": spec.hospital or hospital,
        "encoding": stated.encoding,
        "date_order": spec.date_order or stated.date_order,
        "columns": stated.columns.model_copy(update=spec.columns.model_dump(exclude_none=True)),
    }
    return spec.model_copy(update=own)


def _has_table(folder: Path) -> bool:
    return any(os.path.lexists(folder / name) for name in TABLE_NAMES)
