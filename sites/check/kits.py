"""A folder that is given in place of a federation may be a deployed site's kit."""

from pathlib import Path

from fedsim.errors import InputError
from sites.client.kit import FILE_NAME, Kit


def kit_in(folder: Path, data: Path | None, cache: Path | None) -> Kit | None:
    """`data` and `cache` overrule its file."""
    if (folder.expanduser() / FILE_NAME).is_file():
        places = {"kit": folder, "data": data, "cache": cache}
        return Kit.open({key: path.expanduser().resolve() for key, path in places.items() if path})
    if data:
        raise InputError(f"--data is for a site's kit, and {folder} is none. Leave it out.")
    return None
