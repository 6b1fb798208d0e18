"""A row of any source's table, in one shape."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Listed:
    name: str
    image: Path | None
    label: str
    lesion: str
    """No source names its patients. Blank where it does not name the lesion either."""
    mask: Path | None = None
    acquired: str = ""
    extras: dict[str, str] = field(default_factory=dict)
