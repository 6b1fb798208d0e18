"""Signs that two sites call one class by different names."""

import re
from collections.abc import Collection
from difflib import get_close_matches

# Names such as 'grade 1' and 'grade 2', or 'typical' and 'atypical', are meant to differ.
_GRADE = re.compile(r"\d+[a-d]?\b|\d+|\b(?:[ivx]+|[a-z])\b")
_OPPOSITES = ("a", "ab", "non", "no", "not", "un", "in", "pre", "fe")
_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?")


def codes_among_names(ours: Collection[str], theirs: Collection[str]) -> list[str]:
    """Our classes that are bare numbers, or all single letters, where theirs are words."""
    if not theirs or any(_is_code(label) or label[0].isdecimal() for label in theirs):
        return []
    every = all(map(_is_code, ours))
    return sorted(label for label in ours if every or _NUMBER.fullmatch(label))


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


def _is_code(label: str) -> bool:
    return bool(_NUMBER.fullmatch(label)) or (len(label) == 1 and label.isascii())
