"""The sites that a folder has, where its federation.toml may name others that it lacks."""

from collections.abc import Mapping
from pathlib import Path

from pydantic import ValidationError

from fedsim.errors import InputError
from fedsim.settings.files import explain, read_toml
from sites.catalogue.federation import (
    SiteSpec,
    _FederationFile,
    _find_sites,
    _guests,
    federation_file,
    read_federation,
)


def sites_present(folder: Path, guests: Mapping[str, Path] | None = None) -> list[SiteSpec]:
    """As `read_federation` gives them, in no order."""
    if not (path := federation_file(folder)):
        return read_federation(folder, guests).sites
    try:
        file = _FederationFile.model_validate(read_toml(path))
        present = {
            name: entry
            for name, entry in file.sites.items()
            if (folder / (entry.path or Path(name)).expanduser()).is_dir()
        }
        sites = _find_sites(folder, file.model_copy(update={"sites": present}))
        return sites + _guests(guests or {}, sites, file)
    except ValidationError as error:
        raise InputError(f"{path}: {explain(error)}.") from error


def site_in(folder: Path) -> list[SiteSpec]:
    """The one in this folder, with what a federation.toml beside it says of it."""
    if not federation_file(folder.parent):
        return [SiteSpec(name=folder.name, path=folder)]
    return [site for site in sites_present(folder.parent) if site.path == folder]
