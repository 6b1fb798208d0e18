"""A row of any source's table in one shape, with one name for each diagnosis."""

from collections.abc import Mapping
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


NAEVUS = "naevus"
MELANOMA = "melanoma"

_CLASSES = {
    NAEVUS: ("nv",),
    MELANOMA: ("mel",),
    "benign keratosis": ("bkl", "seborrheic keratosis", "lentigo"),
    "basal cell carcinoma": ("bcc",),
    "dermatofibroma": ("df",),
    "vascular lesion": ("vasc",),
    "actinic keratosis": ("ak", "akiec"),
    "squamous cell carcinoma": ("scc", "sccka"),
    "other benign": ("ben_oth",),
    "other malignant": ("mal_oth",),
    "inflammatory or infectious": ("inf",),
}
_BY_SPELLING = {word: name for name, words in _CLASSES.items() for word in (name, *words)}


def diagnosis(text: str) -> str:
    """The class, or '' for what fits none, such as UNK or 'miscellaneous'."""
    text = text.lower()
    if text.startswith(MELANOMA):
        return MELANOMA
    return NAEVUS if text.endswith("nevus") else _BY_SPELLING.get(text, "")


def one_hot_diagnosis(row: Mapping[str, str]) -> str:
    """Only columns named for a class count: ground truths also hold weights of 1.0."""
    marked = [name for name, cell in row.items() if cell in ("1", "1.0") and name in _BY_SPELLING]
    return _BY_SPELLING[marked[0]] if len(marked) == 1 else ""
