"""A federation: a folder with one sub-folder a site or one table for all, and a federation.toml."""

import os
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import product
from pathlib import Path
from typing import Any

from pydantic import (
    ValidationError,
)

from fedsim.errors import InputError, first_few, suggest
from fedsim.io.names import lies_in
from fedsim.methods.own import own_method
from fedsim.settings.files import anchor_backbone, explain, read_toml
from sites.catalogue.case import SPLIT_NAMES
from sites.catalogue.files import TABLE_NAMES, is_clutter
from sites.catalogue.spec import FILE_NAME, FederationFile, SiteEntry, SiteSpec
from sites.catalogue.tables.shared.specs import sites_of_one_table

_NEARLY = re.compile(r"(.+?)\.to?ml(?:\.(?:toml|txt|rtf|docx?))?|(federation)\.(?:txt|ya?ml)")


@dataclass(frozen=True)
class Federation:
    name: str
    sites: list[SiteSpec]
    """As listed: by `order`, else by the [sites] tables, then by name."""
    ordered: bool
    """Whether `order` was given, which then counts as the chronology."""
    synthetic: bool
    settings: dict[str, Any]


def federation_file(folder: Path) -> Path | None:
    """In any letter case, or with the .txt that an editor added. A near miss is refused."""
    try:
        names = sorted(path.name for path in folder.iterdir() if not path.is_dir())
    except OSError:
        names = [FILE_NAME] if os.path.lexists(folder / FILE_NAME) else []
    found = [name for name in names if name.lower().removesuffix(".txt") == FILE_NAME]
    if found[1:]:
        raise InputError(f"{folder} holds {' and '.join(found)}. Keep one, as {FILE_NAME}.")
    for name in () if found else names:
        stem = (match[1] or match[2]) if (match := _NEARLY.fullmatch(name.lower())) else ""
        if stem.startswith("federation") or get_close_matches(stem, ["federation"], cutoff=0.8):
            raise InputError(
                f"{folder / name} would not be read. Rename it to {FILE_NAME}, or move it away."
            )
    return folder / found[0] if found else None


def read_federation(
    folder: Path, guests: Mapping[str, Path] | None = None, *, whole: bool = True
) -> Federation:
    """`guests` are further sites, by name, in folders that the federation does not list.

    Unless it must be `whole`, it has those of its sites that are there, in no order.
    """
    folder = folder.expanduser().resolve()
    if not folder.is_dir():
        raise InputError(
            f"{folder} is not a folder. Give the folder that holds one sub-folder for each site."
        )
    path = federation_file(folder) or folder / FILE_NAME
    try:
        file = FederationFile.model_validate(read_toml(path) if path.exists() else {})
        if not (sites := _sites_of_one_table(folder, file, whole=whole)):
            sites = _find_sites(folder, file if whole else _present(folder, file))
        sites = _in_order(sites, file.order if whole else None, path)
        sites += _guests(guests or {}, sites, file)
    except ValidationError as error:
        raise InputError(f"{path}: {explain(error)}.") from error
    if own_method(method := file.settings.get("method")):
        raise InputError(
            f"{path} names code to run, '{method}', which data may not do. Remove that line, and "
            "give the file with --method if you trust it."
        )
    return Federation(
        name=file.name or folder.name,
        sites=sites,
        ordered=whole and file.order is not None,
        synthetic=file.synthetic,
        settings=anchor_backbone(file.settings, folder),
    )


def site_in(folder: Path) -> list[SiteSpec]:
    """The one in this folder, with what a federation.toml beside it says of it."""
    if not federation_file(folder.parent):
        return [SiteSpec(name=folder.name, path=folder)]
    return [s for s in read_federation(folder.parent, whole=False).sites if s.path == folder]


def _present(folder: Path, file: FederationFile) -> FederationFile:
    paths = {name: entry.path or Path(name) for name, entry in file.sites.items()}
    sites = {n: file.sites[n] for n, path in paths.items() if (folder / path.expanduser()).is_dir()}
    return file.model_copy(update={"sites": sites}) if file.model_fields_set else file


def _sites_of_one_table(folder: Path, file: FederationFile, *, whole: bool) -> list[SiteSpec]:
    def spec_of(name: str) -> SiteSpec:
        entry = file.sites.get(name, SiteEntry())
        path = (folder / entry.path.expanduser()).resolve() if entry.path else folder / name
        return _spec(name, path, entry, file)

    order = file.order or ()
    return sites_of_one_table(folder, file.table, [*file.sites], order, spec_of, whole=whole)


def _find_sites(folder: Path, file: FederationFile) -> list[SiteSpec]:
    tables = [name for name in TABLE_NAMES if (folder / name).exists()]
    if tables and not file.sites and file.table.site != "":
        raise InputError(
            f"{folder} holds a {tables[0]}, so it is one site. Give the folder above it, which "
            "holds one sub-folder for each site. If the table is for several hospitals, give it "
            "a column 'site' that names them."
        )
    entries = dict(file.sites)
    paths = {
        name: (folder / (entry.path or Path(name)).expanduser()).resolve()
        for name, entry in entries.items()
    }
    for child in sorted(folder.iterdir(), key=lambda child: child.name):
        taken = child.name in paths or any(lies_in(paths[name], child) for name in file.sites)
        taken = taken or any(path.is_relative_to(child.resolve()) for path in paths.values())
        if child.is_dir() and not (is_clutter(child) or taken):
            entries[child.name], paths[child.name] = SiteEntry(), child
    if not paths:
        raise InputError(f"{folder} has no sub-folder. Put each site's data in one of its own.")
    if not file.sites and all(name.lower() in SPLIT_NAMES for name in paths):
        raise InputError(
            f"{folder} holds the splits {first_few(paths)}, so it is one site. Give the folder "
            "above it, which holds one sub-folder for each site."
        )
    for name, path in paths.items():
        if not path.is_dir():
            raise InputError(
                f"{folder / FILE_NAME} names the site '{name}', but {path} is not a folder. "
                "Correct the name or its path."
            )
        if not file.model_fields_set and (stray := federation_file(path)):
            raise InputError(
                f"{stray} lies inside a site, where it would not be read. Move it to {folder}; or, "
                f"if {path} is itself the federation, give that folder."
            )
        # A site whose images lie elsewhere may keep its table in the folder of its name.
        table = entries[name].table
        if table and table.parts[:1] == (name,) and not (path / table).exists():
            entries[name] = entries[name].model_copy(update={"table": folder / table})
    return [_spec(name, paths[name], entry, file) for name, entry in entries.items()]


def _spec(name: str, path: Path, entry: SiteEntry, file: FederationFile) -> SiteSpec:
    common = {"aliases": file.aliases | entry.aliases, "synthetic": file.synthetic}
    only_background = entry.structures.keys() <= {"background"}
    structures = file.structures | entry.structures if only_background else entry.structures
    own = {"name": name, "path": path, "structures": structures}
    return SiteSpec.model_validate(dict(entry) | common | own)


def _guests(
    guests: Mapping[str, Path], sites: list[SiteSpec], file: FederationFile
) -> list[SiteSpec]:
    """One that has since moved into the federation is read there."""
    there = {name: path for name, path in guests.items() if path.is_dir()}
    for (name, path), site in product(there.items(), sites):
        if (site.name == name) != (site.path == path):
            raise InputError(
                f"The federation has the site '{site.name}' in {site.path}, so {path} cannot be "
                f"the site '{name}'. Give that site's name, or rename the folder."
            )
    new = there.keys() - {site.name for site in sites}
    return [_spec(name, there[name], SiteEntry(), file) for name in sorted(new)]


def _in_order(sites: list[SiteSpec], order: list[str] | None, path: Path) -> list[SiteSpec]:
    if order is None:
        return sites
    by_name = {site.name: site for site in sites}
    for name, times in Counter(order).items():
        if name not in by_name:
            raise InputError(f"{path}: order names '{name}', no site. {suggest(name, by_name)}")
        if times > 1:
            raise InputError(f"{path}: order names '{name}' {times} times. Name each site once.")
    if missing := [name for name in by_name if name not in order]:
        raise InputError(
            f"{path}: order leaves out {first_few(missing)}. Add each site to it, "
            "or move what is no site out of the folder."
        )
    return [by_name[name] for name in order]
