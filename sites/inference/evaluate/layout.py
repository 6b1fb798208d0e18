"""Whether the folder that is to be evaluated is one site, or a federation of several."""

from pathlib import Path

from fedsim.errors import InputError
from fedsim.settings.files import read_toml
from sites.catalogue.case import SPLIT_NAMES
from sites.catalogue.federation import FILE_NAME, SiteSpec, federation_file, read_federation
from sites.catalogue.files import TABLE_NAMES
from sites.catalogue.values.labels import tidy_label


def sites_in(folder: Path, classes: list[str]) -> list[SiteSpec]:
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Give the one with your labelled images.")
    if file := federation_file(folder):
        _refuse_a_site(file, classes)
    if _is_federation(folder, {*classes, *SPLIT_NAMES}):
        return read_federation(folder).sites
    # The federation around a site may say what its columns, labels and mask values mean.
    around = read_federation(folder.parent).sites if federation_file(folder.parent) else []
    listed = [spec for spec in around if spec.path == folder]
    return listed or [SiteSpec(name=folder.name, path=folder)]


def _refuse_a_site(path: Path, classes: list[str]) -> None:
    """With a federation.toml inside it, a site's class folders would be taken for sites."""
    file, folder = read_toml(path), path.parent
    aliases = file["aliases"] if isinstance(file.get("aliases"), dict) else {}
    telling = {*TABLE_NAMES, *classes, *map(tidy_label, aliases)}
    if not file.keys() & {"sites", "order"} and _names_in(folder) & telling:
        raise InputError(
            f"{folder} is one site, and a {FILE_NAME} belongs beside a site, not in it. "
            f"Move that file to {folder.parent}."
        )


def _is_federation(folder: Path, telling: set[str]) -> bool:
    """`telling` are the names of folders that lie in a site."""

    def is_site(path: Path) -> bool:
        return bool(_names_in(path) & {*TABLE_NAMES, *telling})

    return bool(federation_file(folder)) or (
        not is_site(folder) and any(map(is_site, folder.iterdir()))
    )


def _names_in(path: Path) -> set[str]:
    try:
        return {tidy_label(child.name) for child in path.iterdir()} if path.is_dir() else set()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error
