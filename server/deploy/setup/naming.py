"""Names for folders, services and volumes, whatever a site is called."""

import re
import unicodedata
from collections.abc import Container


def slug(name: str, taken: Container[str] = ()) -> str:
    """Lower-case ASCII letters, digits and hyphens, and not among `taken`."""
    plain = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode().lower()
    stem = "-".join(re.findall(r"[a-z0-9]+", plain))[:40].rstrip("-") or "site"
    candidate, number = stem, 1
    while candidate in taken:
        number += 1
        candidate = f"{stem}-{number}"
    return candidate
