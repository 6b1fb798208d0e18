"""Put typed numbers into the bands that a run names, which are the same at every site."""

import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable, Sequence
from decimal import Decimal

from fedsim.errors import first_few
from fedsim.metrics.subgroups import FEWEST_IN_GROUP, Grouping
from sites.catalogue.values.labels import (
    NO_AGE,
    PER_YEAR,
    names_no_class,
    subgroup_names,
    tidy_label,
)

_NUMBER = r"[+-]?(?=[.,]?\d)\d{0,25}(?:[.,]\d{1,25})*(?:e[+-]?\d\d?)?"
_CELL = re.compile(
    rf"(?P<sign>[<>]=?)? ?(?P<first>{_NUMBER})(?: ?(?:-|to) ?(?P<last>{_NUMBER})| ?(?P<plus>\+))?"
    r" ?(?P<unit>[^\W\d][\w. /]*)?"
)
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d+)?")
_THOUSANDS = re.compile(r"(?<=\d)[ '\u2019](?=\d{3}(?!\d))")
_AGE_UNIT = re.compile(r"(d|w|m)[a-z]*\.?|y[a-z. /]*|")
_SIGNS = str.maketrans({"\u2264": "<=", "\u2265": ">=", "\u2212": "-", "\u2013": "-"})
_NOT_KNOWN = ("unknown", "unk", "none", "not known", "unbekannt")
_MOST_RARE_NUMBERS = 10


def group_names(asked: Grouping, typed: Sequence[str]) -> dict[str, str]:
    """The subgroup for each text of one column, or blank. Raises ValueError with the fix."""
    if not asked.edges:
        names = subgroup_names(asked.column, typed)
        _refuse_unbanded(asked.column, [names[text] for text in typed if names[text]])
        return names
    texts = {text: _plain(text) for text in dict.fromkeys(typed)}
    marks = _decimal_marks(texts.values())
    found = {text: _bands(plain, asked, marks) for text, plain in texts.items()}
    if words := [f"'{text[:40]}'" for text, bands in found.items() if not bands]:
        raise ValueError(
            f"'{asked.column}' holds what is no plain number: {first_few(words)}. Write numbers "
            "alone, in the same unit at every site, or leave those cells blank."
        )
    if torn := [f"'{text}'" for text, bands in found.items() if len(bands) > 1]:
        raise ValueError(
            f"'{asked.column}' holds values that could lie in several of its bands: "
            f"{first_few(torn)}. Write one number in each cell, with no separator of thousands, "
            "or choose other edges."
        )
    return {text: min(bands) for text, bands in found.items()}


def _refuse_unbanded(column: str, names: list[str]) -> None:
    """A measurement, whose single values are too rare ever to be reported. Codes are not."""
    sizes = Counter(name for name in names if re.fullmatch(_NUMBER, name))
    rare = [size for size in sizes.values() if size < FEWEST_IN_GROUP]
    if len(rare) > _MOST_RARE_NUMBERS and 2 * sum(rare) > len(names):
        raise ValueError(
            f"'{column}' holds many different numbers, each too rare to be a subgroup. Say where "
            f"its bands begin: '{column}:10,20' in subgroups gives under 10, 10 to under 20, "
            "and 20+."
        )


def _plain(text: str) -> str:
    text = " ".join(unicodedata.normalize("NFKC", text).translate(_SIGNS).lower().split())
    return _THOUSANDS.sub("", text)


def _decimal_marks(texts: Iterable[str]) -> set[str]:
    """Those that the column uses where they cannot separate thousands."""
    numbers = (number for text in texts for number in re.findall(_NUMBER, text))
    return {mark for n in numbers if not _GROUPED.fullmatch(n) for mark in ".," if mark in n}


def _readings(number: str, marks: set[str]) -> list[Decimal]:
    """1,234 is either of two numbers, unless the rest of its column shows which."""
    separators = re.findall("[.,]", number)
    plain = [Decimal(number.replace(",", "."))] if len(separators) < 2 else []
    if not (grouped := _GROUPED.fullmatch(number)):
        return plain
    if plain and grouped[1] in (marks or "."):
        return plain
    return [*plain, Decimal(number.replace(grouped[1], "").replace(",", "."))]


def _bands(text: str, asked: Grouping, marks: set[str]) -> set[str]:
    """All that a cell could lie in: a blank if it gives no value, and none if it is no number."""
    if names_no_class(label := tidy_label(text)) or label in _NOT_KNOWN:
        return {""}
    cell = _CELL.fullmatch(text)
    unit = cell and _AGE_UNIT.fullmatch(cell["unit"] or "")
    if not (cell and unit) or (cell["unit"] and not asked.is_age):
        return set()
    ends = [_readings(number, marks) for number in (cell["first"], cell["last"]) if number]
    if not all(ends):
        return set()
    values = [value / Decimal(str(PER_YEAR[unit[1]])) for end in ends for value in end]
    if asked.is_age and not 0 <= min(values) < NO_AGE:
        return {""}
    sign = cell["sign"] or (">" if cell["plus"] else "")
    place = bisect_left if sign == "<" else bisect_right
    low = 0 if "<" in sign else place(asked.edges, min(values))
    high = len(asked.edges) if ">" in sign else place(asked.edges, max(values))
    return set(asked.bands[low : high + 1])
