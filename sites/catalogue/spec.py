"""What federation.toml may say, and what one site is told of it."""

import shlex
from collections.abc import Mapping
from datetime import date
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    field_validator,
)

from fedsim.errors import InputError
from fedsim.protocol import Name
from fedsim.text import known_encoding
from sites.catalogue.values.dates import DATE_ADVICE, DateOrder, parse_date
from sites.catalogue.values.labels import tidy_label

FILE_NAME = "federation.toml"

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
    box: str | None = None
    case_id: str | None = None
    """This and `box` are read only where a setting asks, and may also serve as another column."""


class SiteEntry(_Table):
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


class FederationFile(_Table):
    name: Name | None = None
    order: list[Name] | None = None
    synthetic: bool = False
    aliases: _Aliases = {}
    structures: Structures = {}
    settings: dict[str, Any] = {}
    table: SharedTable = SharedTable()
    sites: dict[Name, SiteEntry] = {}


class SiteSpec(SiteEntry):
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
