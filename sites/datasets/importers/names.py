"""Site names that can be folder names on Linux, macOS and Windows."""

import re
import unicodedata
from collections.abc import Iterable

from sites.federation import FILE_NAME

_LONGEST = 60
_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|(com|lpt)[0-9¹²³])(\..*)?", re.IGNORECASE)


def folder_names(names: Iterable[str]) -> dict[str, str]:
    """A folder for each name. No two differ by letter case alone, which many disks ignore."""
    taken = {FILE_NAME, "labels.csv"}
    folders = {}
    for name in names:
        base = re.sub(r"[^\w.+]+", "-", unicodedata.normalize("NFC", name))
        base = base[:_LONGEST].strip("-._+") or "site"
        if _WINDOWS_DEVICE.fullmatch(base):
            base = f"site-{base}"
        folder, number = base, 1
        while folder.casefold() in taken:
            number += 1
            folder = f"{base}-{number}"
        taken.add(folder.casefold())
        folders[name] = folder
    return folders
