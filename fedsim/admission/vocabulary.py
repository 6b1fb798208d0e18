"""Signs that a class is another under a different name, or may be a cancer."""

import re
from collections.abc import Collection
from difflib import get_close_matches

# Names such as 'grade 1' and 'grade 2', or 'typical' and 'atypical', are meant to differ.
_GRADE = re.compile(r"\d+[a-d]?\b|\d+|\b(?:[ivx]+|[a-z])\b")
_OPPOSITES = ("a", "ab", "non", "no", "not", "un", "in", "pre", "fe")
_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?")
_CODE = re.compile(rf"(?:(?:class|label|category|cat)[ _-]?)?{_NUMBER.pattern}|#[0-9a-f]{{6}}")
_CODED_NAME = re.compile(r"\d+[ _.:-]+(?=[^\W\d]{3})")
_MALIGNANT = (
    "malign|c[a\xe1]ncer|krebs|b\xf6sartig"
    "|\u764c|[\u6076\u60aa]\u6027|\u0437\u043b\u043e\u043a\u0430\u0447"
)
_CANCERS = (
    "[ck]ar[cz]ino|sar[ck]om|melanom|lymphom|blastom|leuk[ae]+mi|metasta|neoplas|tumou?r"
    r"|\b(?:ca|mel|bcc|scc|hcc|[dl]cis|i[dl]c|\u0440\u0430\u043a)\b"
)
_DENIED = re.compile(r"\b(?:non?|not|without|benign)|free\b")


def codes_among_names(ours: Collection[str], theirs: Collection[str]) -> list[str]:
    """Our classes that are numbers or colours, or all single letters, where theirs are words."""
    words = [_CODED_NAME.sub("", label) for label in theirs]
    if not words or any(_is_code(word) or word[0].isdecimal() for word in words):
        return []
    every = all(map(_is_code, ours))
    return sorted(label for label in ours if every or _CODE.fullmatch(label))


def may_be_cancer(label: str) -> bool:
    words = label.replace("_", " ")
    return bool(re.search(f"{_MALIGNANT}|{_CANCERS}", words)) and not _DENIED.search(words)


def means_any_cancer(label: str) -> bool:
    """As 'malignant' does, and 'melanoma' does not."""
    return bool(re.match(_MALIGNANT, label))


def nearly_identical(one: str, other: str) -> bool:
    short, long = sorted((re.sub(r"[\W_]", "", name) for name in (one, other)), key=len)
    if short == long:  # As in 'her2+' and 'her2-', or '-1' and '1'.
        return one.strip("+-") != other.strip("+-") and not _NUMBER.fullmatch(one)
    if _GRADE.findall(one) != _GRADE.findall(other) or long.removesuffix(short) in _OPPOSITES:
        return False
    return len(short) > 3 and bool(get_close_matches(short, [long], cutoff=0.82))


def abbreviates(short: str, long: str) -> bool:
    initials = "".join(word[0] for word in long.split())
    return len(short) > 2 and short.isalpha() and short in (initials, long[: len(short)])


def is_unnamed(label: str) -> bool:
    return bool(_CODE.fullmatch(label))


def _is_code(label: str) -> bool:
    return is_unnamed(label) or (len(label) == 1 and label.isascii())
