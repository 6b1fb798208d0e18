"""One name for each diagnosis, whichever source spelt it."""

from collections.abc import Mapping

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
