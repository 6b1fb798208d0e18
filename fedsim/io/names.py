"""Names and places that hold on every system's disks."""

import re
import sys
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from fedsim.fingerprints import fingerprint

_DEVICE = re.compile(r"(con|prn|aux|nul|(com|lpt)[0-9¹²³]) *(\..*)?", re.IGNORECASE)


def is_device(name: str) -> bool:
    """Whether Windows takes it for a device, so that no file or folder can have it."""
    return _DEVICE.fullmatch(name) is not None


def folder_name(text: str) -> str:
    """For a user's text, on this system. One that would not do is cut short, and gets a hash."""
    name = quote(text, safe=" ")
    if sys.platform == "win32":  # There a whole path may have only 260 characters.
        fits = len(name) <= 80 and not (name.endswith((".", " ")) or is_device(name))
    else:
        fits = len(name) <= 255 and name not in (".", "..")
    return name if fits else f"{name[:40].replace('.', '_')}-{fingerprint(text)[:16]}"


def lies_in(path: Path, folder: Path) -> bool:
    """Or is it. `path` is resolved, which on macOS leaves letter case and accents as typed."""
    for place in (path, *path.parents):
        with suppress(OSError):
            # Some network drives number no file, and would have all be the same.
            if place == folder or (place.stat().st_ino and place.samefile(folder)):
                return True
    return False
