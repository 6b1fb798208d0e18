"""A federation: a folder with one sub-folder a site or one table for all, and a federation.toml."""

import os
import re
import shlex
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date
from difflib import get_close_matches
from itertools import product
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
)

from fedsim.errors import InputError, first_few, suggest
from fedsim.io.names import lies_in
from fedsim.methods.own import own_method
from fedsim.protocol import Name
from fedsim.settings.files import anchor_backbone, explain, read_toml
from fedsim.text import known_encoding
from sites.catalogue.case import SPLIT_NAMES
from sites.catalogue.files import TABLE_NAMES, is_clutter
from sites.catalogue.values.dates import DATE_ADVICE, DateOrder, parse_date
from sites.catalogue.values.labels import tidy_label

FILE_NAME = "federation.toml"

_NEARLY = re.compile(r"(.+?)\.to?ml(?:\.(?:toml|txt|rtf|docx?))?|(federation)\.(?:txt|ya?ml)")

_Value = (
    Annotated[int, Field(ge=0, strict=True)]
    | Annotated[str, Field(pattern=r"^(#[0-9a-fA-F]{6}|\s*[^#\s].*)$")]
)
Structures = dict[
    Name, Annotated[list[_Value], BeforeValidator(lambda v: v if isinstance(v, list) else [v])]
]
"""For each structure, the grey values, colours or segments' names that stand for it in masks."""


def _tidy_aliases(aliases: Mapping[str, str]) -> dict[str, str]:
    tidy: dict[str, str] = {}
    for alias, label in aliases.items():
        if (other := tidy.setdefault(tidy_label(alias), tidy_label(label))) != tidy_label(label):
            raise ValueError(f"aliases make '{alias}' both '{other}' and '{label}'. Keep one")
    return tidy


_Aliases = Annotated[dict[str, Name], AfterValidator(_tidy_aliases)]
_Path = Annotated[Path, BeforeValidator(lambda v: v.replace("\\", "/") if type(v) is str else v)]


class _Table(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)


class Columns(_Table):
    """What a site's table calls each column, where that is not the usual name. "" for none."""

    file: str | None = None
    label: str | list[str] | None = None
    """A list names one column for each class."""
    patient_id: str | None = None
    together: str | None = None
    mask: str | None = None
    acquired: str | None = None
    split: str | None = None
    accession: str | None = None
    study_uid: str | None = None
    series_uid: str | None = None


class _SiteEntry(_Table):
    path: _Path | None = None
    joined: date | None = None
    hospital: Name | None = None
    group: Name | None = None
    min_class_size: int = Field(1, ge=1)
    """The site's own floor under the setting of that name."""
    structures: Structures = {}
    findings: list[Name] = []
    """Those that it records, where one column lists a case's findings."""
    aliases: _Aliases = {}
    """The site's own, which overrule the federation's."""
    table: _Path | None = None
    encoding: Annotated[str, AfterValidator(known_encoding)] | None = None
    """Of its table, if that is text without a byte-order mark and not in UTF-8."""
    ids_in_names: bool = True
    """Whether the names of files and folders may say whose an image is."""
    series: str | None = None
    date_order: DateOrder | None = None
    columns: Columns = Columns()

    @field_validator("joined", mode="before")
    @classmethod
    def _any_precision(cls, value: object) -> date | None:
        try:
            return None if value is None else parse_date(str(value))
        except ValueError as error:
            raise ValueError(f"joined = {error}. {DATE_ADVICE[:-1]}") from None


class SharedTable(_Table):
    """The [table] of a federation that has one table for all its sites."""

    file: _Path | None = None
    site: str | None = None
    """The column that names each row's site. "" if the table is not the federation's."""
    aliases: dict[str, Name] = {}
    """Other names for a site."""
    same_patients: bool | None = None
    """Whether an id is one person at every site."""
    encoding: Annotated[str, AfterValidator(known_encoding)] | None = None
    date_order: DateOrder | None = None
    columns: Columns = Columns()


class Share(_Table):
    """A site's rows in a table for all: those with one of the `values` in the `column`."""

    column: str
    values: list[str]
    key: str
    """The site's name, however it is spelt."""


class _FederationFile(_Table):
    name: Name | None = None
    order: list[Name] | None = None
    synthetic: bool = False
    aliases: _Aliases = {}
    structures: Structures = {}
    settings: dict[str, Any] = {}
    table: SharedTable = SharedTable()
    sites: dict[Name, _SiteEntry] = {}


class SiteSpec(_SiteEntry):
    """All that a node is told about its own site. None of it comes from the server."""

    name: Name
    path: _Path
    aliases: Annotated[dict[str, str], AfterValidator(_tidy_aliases)] = {}
    synthetic: bool = False
    peers: list["SiteSpec"] = []
    """The other sites, for a simulation of pooling their data."""
    share: Share | None = None
    """If its folder and its table also hold other sites' cases."""

    @property
    def home(self) -> Path:
        """What the cache remembers its patients under. Sites in one folder have one each."""
        return self.path / f"#{self.share.key}" if self.share else self.path

    def check_own_folder(self) -> None:
        """For what is given a whole folder, such as a deployed site."""
        if self.share:
            raise InputError(
                f"{self.path} has one table for all sites, and here each needs a folder of its "
                "own. Make them with: "
                + shlex.join(["fedsim", "import", "site", str(self.path), "DEST", "--by-column"])
                + f" {shlex.quote(self.share.column)}"
            )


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
        file = _FederationFile.model_validate(read_toml(path) if path.exists() else {})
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


def _present(folder: Path, file: _FederationFile) -> _FederationFile:
    paths = {name: entry.path or Path(name) for name, entry in file.sites.items()}
    sites = {n: file.sites[n] for n, path in paths.items() if (folder / path.expanduser()).is_dir()}
    return file.model_copy(update={"sites": sites}) if file.model_fields_set else file


def _sites_of_one_table(folder: Path, file: _FederationFile, *, whole: bool) -> list[SiteSpec]:
    # The readers of tables need the classes above.
    from sites.catalogue.tables.shared.specs import sites_of_one_table

    def spec_of(name: str) -> SiteSpec:
        entry = file.sites.get(name, _SiteEntry())
        path = (folder / entry.path.expanduser()).resolve() if entry.path else folder / name
        return _spec(name, path, entry, file)

    order = file.order or ()
    return sites_of_one_table(folder, file.table, [*file.sites], order, spec_of, whole=whole)


def _find_sites(folder: Path, file: _FederationFile) -> list[SiteSpec]:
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
            entries[child.name], paths[child.name] = _SiteEntry(), child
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


def _spec(name: str, path: Path, entry: _SiteEntry, file: _FederationFile) -> SiteSpec:
    common = {"aliases": file.aliases | entry.aliases, "synthetic": file.synthetic}
    only_background = entry.structures.keys() <= {"background"}
    structures = file.structures | entry.structures if only_background else entry.structures
    own = {"name": name, "path": path, "structures": structures}
    return SiteSpec.model_validate(dict(entry) | common | own)


def _guests(
    guests: Mapping[str, Path], sites: list[SiteSpec], file: _FederationFile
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
    return [_spec(name, there[name], _SiteEntry(), file) for name in sorted(new)]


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
