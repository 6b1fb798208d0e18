"""What is to be deployed: the sites, what each is told about itself, and the settings."""

import re
import unicodedata
from collections.abc import Container, Sequence
from typing import Any, Self

from pydantic import BaseModel, TypeAdapter, ValidationError

from fedsim.admission import list_refusals
from fedsim.errors import InputError
from fedsim.hosting.sources import deployed, named_models
from fedsim.io.names import is_device
from fedsim.methods.resolving import given_keys, overruled, resolve_settings
from fedsim.protocol import Name
from fedsim.settings.files import flatten
from fedsim.settings.sections import Settings
from server.embedded import Embedded
from server.planning.deployable import check_deployable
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
        """From a demo, or from a data folder, whose images are checked while all are at hand.

        No backbone is needed.
        """
        found = Embedded.open(options)
        given = overruled(found.settings, options.values)
        check_deployable(settings := resolve_settings(deployed(given)))
        try:
            roster = (
                found.check_apart(settings, given_keys(given)) if options.data else found.roster
            )
            given |= found.public_lists(settings)
        except InputError as error:
            error.add_note("Nothing was written. Here any setting, such as task, goes in --set.")
            raise
        specs = {s.name: s.model_dump(mode="json", exclude_defaults=True) for s in found.sites}
        return cls(roster=roster, specs=specs, settings=given, models=models_of(settings))

    @classmethod
    def of_names(cls, title: str, names: Sequence[str], given: dict[str, Any]) -> Self:
        for name in names:
            check_name(name)
            if names.count(name) > 1:
                raise InputError(f"The site '{name}' is named twice. Name each site once.")
        check_deployable(settings := resolve_settings(deployed(given)))
        for refusal in list_refusals({}, settings):
            raise InputError(refusal.text)
        roster = Roster(name=title, sites=list(names), ordered=False, synthetic=False)
        specs = {name: {"name": name} for name in names}
        return cls(roster=roster, specs=specs, settings=given, models=models_of(settings))

    def slugs(self) -> dict[str, str]:
        """For each site, a name for its folder, service and volumes."""
        slugs: dict[str, str] = {}
        for site in self.roster.sites:
            slugs[site] = slug(site, slugs.values())
        return slugs


def slug(name: str, taken: Container[str] = ()) -> str:
    """Lower-case ASCII letters, digits and hyphens, not among `taken`, and fit for Windows."""
    plain = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode().lower()
    stem = "-".join(re.findall(r"[a-z0-9]+", plain))[:40].rstrip("-") or "site"
    stem = f"site-{stem}" if is_device(stem) else stem
    candidate, number = stem, 1
    while candidate in taken:
        number += 1
        candidate = f"{stem}-{number}"
    return candidate


def models_of(settings: Settings) -> dict[str, str]:
    """Each model that they name, with that name as its source."""
    return {name: name for name in named_models(flatten(settings.model_dump())).values()}


def check_name(name: str) -> None:
    try:
        TypeAdapter(Name).validate_python(name)
    except ValidationError:
        raise InputError(
            f"{name[:40]!r} cannot be a site's name. Use 1 to 200 printable characters."
        ) from None
