"""What is to be deployed: the sites, what each is told about itself, and the settings."""

import re
import unicodedata
from collections.abc import Container, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, TypeAdapter, ValidationError

from fedsim.errors import InputError
from fedsim.hosting.sources import named_models
from fedsim.methods.resolving import given_keys, overruled, resolve_settings
from fedsim.protocol import Name
from fedsim.settings.files import flatten
from server.coordination.checks import check_deployable
from server.embedded import Embedded
from server.planning.options import Options
from server.planning.schedules import Roster


class Plan(BaseModel, frozen=True):
    roster: Roster
    specs: dict[str, dict[str, Any]]
    """For each site, the [site] table of its kit."""
    settings: dict[str, Any]
    models: dict[str, str]
    """The models that the settings name, and where the sites find each."""
    inputs: str = ""
    """For a Compose project, a stamp of its files and its version. With another, it runs anew."""

    @classmethod
    def of_federation(cls, options: Options) -> Self:
        """From a data folder or a demo. It reads names and federation.toml, but no image."""
        found = Embedded.open(options)
        specs = {
            site.name: site.model_dump(mode="json", exclude_defaults=True, exclude={"peers"})
            for site in found.sites
        }
        return cls._settled(found.roster, specs, overruled(found.settings, options.values))

    @classmethod
    def of_names(cls, title: str, names: Sequence[str], settings: Mapping[str, Any]) -> Self:
        for name in names:
            check_name(name)
            if names.count(name) > 1:
                raise InputError(f"The site '{name}' is named twice. Name each site once.")
        roster = Roster(name=title, sites=list(names), ordered=False, synthetic=False)
        return cls._settled(roster, {name: {"name": name} for name in names}, settings)

    @classmethod
    def _settled(
        cls, roster: Roster, specs: dict[str, dict[str, Any]], settings: Mapping[str, Any]
    ) -> Self:
        check_deployable(resolve_settings(settings))
        return cls(roster=roster, specs=specs, settings=dict(settings), models=models_of(settings))

    def check_data(self, options: Options) -> None:
        """Read the images, while every site's folder is at hand. No backbone is needed."""
        settings = resolve_settings(self.settings)
        try:
            Embedded.open(options).check_apart(settings, given_keys(self.settings))
        except InputError as error:
            error.add_note("Nothing was written. Here any setting, such as task, goes in --set.")
            raise

    def data(self, site: str) -> Path:
        return Path(self.specs[site]["path"])

    def slugs(self) -> dict[str, str]:
        """For each site, a name for its folder, service and volumes."""
        slugs: dict[str, str] = {}
        for site in self.roster.sites:
            slugs[site] = slug(site, slugs.values())
        return slugs


def slug(name: str, taken: Container[str] = ()) -> str:
    """Lower-case ASCII letters, digits and hyphens, and not among `taken`."""
    plain = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode().lower()
    stem = "-".join(re.findall(r"[a-z0-9]+", plain))[:40].rstrip("-") or "site"
    candidate, number = stem, 1
    while candidate in taken:
        number += 1
        candidate = f"{stem}-{number}"
    return candidate


def models_of(settings: Mapping[str, Any]) -> dict[str, str]:
    """Each model that valid settings name, with that name as its source."""
    names = named_models(flatten(resolve_settings(settings).model_dump())).values()
    return {name: name for name in names}


def check_name(name: str) -> None:
    try:
        TypeAdapter(Name).validate_python(name)
    except ValidationError:
        raise InputError(
            f"{name[:40]!r} cannot be a site's name. Use 1 to 200 printable characters."
        ) from None
