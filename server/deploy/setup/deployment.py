"""A deployment's folder: its address, its certificates, and each site's name and public key."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

import tomli_w
from filelock import FileLock
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from fedsim.errors import InputError
from fedsim.hosting import keys
from fedsim.hosting.addresses import Address, split_address
from fedsim.io.files import write_atomically
from fedsim.protocol import Name
from fedsim.settings.files import explain, flatten, read_toml
from server.deploy.setup import certificates
from server.planning.schedules import Roster

FILE_NAME = "deployment.toml"
CONTROL_PORT = 8000


class Record(BaseModel):
    """The content of deployment.toml."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    format: Literal[1]
    name: Name
    address: Address
    """What the sites dial."""
    control_port: int = Field(CONTROL_PORT, gt=0, lt=2**16)
    ordered: bool = False
    """Whether the sites are listed in the order that they joined, which overrules their dates."""
    synthetic: bool = False
    settings: dict[str, Any] = {}
    sites: dict[Name, str] = {}
    """Each site's public key, or "" until it has sent one."""

    @model_validator(mode="after")
    def _one_site_a_key(self) -> Self:
        owners: dict[bytes, str] = {}
        for site, line in self.sites.items():
            if line and (owner := owners.setdefault(_pem(site, line), site)) != site:
                raise ValueError(f"'{site}' and '{owner}' have the same key, and each needs one")
        return self

    def registered(self) -> dict[bytes, str]:
        """The site that each key stands for."""
        return {_pem(site, line): site for site, line in self.sites.items() if line}

    def fingerprint(self, site: str) -> str | None:
        line = self.sites[site]
        return keys.key_fingerprint(keys.parse_public_key(line)) if line else None

    def roster(self) -> Roster:
        sites = list(self.sites)
        return Roster(name=self.name, sites=sites, ordered=self.ordered, synthetic=self.synthetic)


@dataclass(frozen=True)
class Deployment:
    folder: Path

    @classmethod
    def open(cls, folder: Path) -> Self:
        folder = folder.expanduser().resolve()
        if folder.is_dir() and not os.access(folder, os.X_OK):
            raise InputError(f"{folder} is closed to you. Give this command as its owner.")
        if not (folder / FILE_NAME).is_file():
            raise InputError(
                f"{folder} holds no {FILE_NAME}. Give the folder that 'fedsim deploy init' wrote."
            )
        return cls(folder)

    @property
    def authority(self) -> Path:
        return self.folder / certificates.AUTHORITY

    @property
    def state(self) -> Path:
        return self.folder / "state"

    @property
    def credential(self) -> Path:
        """What lets a command into the control port. It is new each time that the server starts."""
        return self.state / "credential"

    def read(self) -> Record:
        """As it is now: sites come and go while the server runs."""
        table = read_toml(self.folder / FILE_NAME)
        if isinstance(table.get("settings"), dict):
            table["settings"] = flatten(table["settings"])
        return self.validate(table)

    @contextmanager
    def changing(self) -> Iterator[Record]:
        """Read it to write it back. Else two commands at once could let a removed site in again."""
        with FileLock(self.folder / ".lock"):
            yield self.read()

    def validate(self, table: dict[str, Any]) -> Record:
        try:
            return Record.model_validate(table)
        except ValidationError as error:
            raise InputError(f"{self.folder / FILE_NAME}: {explain(error)}.") from error

    def write(self, record: Record) -> None:
        content = tomli_w.dumps(self.validate(dict(record)).model_dump())
        write_atomically(self.folder / FILE_NAME, content.encode())

    def issue_certificate(self, record: Record) -> None:
        certificates.issue_certificate(self.folder, split_address(record.address)[0])


def _pem(site: str, line: str) -> bytes:
    try:
        return keys.public_pem(keys.parse_public_key(line))
    except ValueError as error:
        raise ValueError(f"the key of '{site}' is not valid, as {error}") from None
