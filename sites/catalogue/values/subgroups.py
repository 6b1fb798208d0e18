"""One spelling for each value of a column that scores are given by, at every site."""

import re
from collections.abc import Iterable

from sites.catalogue.values.labels import classes_of, tidy_label

_LONGEST = 80
_SEX_COLUMN = re.compile(r"(?:patient)?(?:sex[eo]?|gender|geschlecht)")
_AGE_COLUMN = re.compile(r"(?:patient)?(?:age|alter|edad)(?:at\w+|in)?(?:years?|yrs?|y|approx)?")
_SEXES = dict.fromkeys(("f", "w", "female", "woman", "women", "fem", "weiblich"), "female")
_SEXES |= dict.fromkeys(("m", "male", "man", "men", "m\u00e4nnlich"), "male")
_ANSWERS = dict.fromkeys(("y", "yes", "true"), "yes") | dict.fromkeys(("n", "no", "false"), "no")
_AGE = re.compile(r"(?:> ?=? ?(?=[89]))?(-?\d+(?:[.,]\d+)?) ?(?:(d|w|m)[a-z]*|y[a-z. /]*)?")
_PER_YEAR = {"d": 365.25, "w": 52.18, "m": 12.0, None: 1.0}
_BANDS = {18: "under 18", 40: "18-39", 60: "40-59", 80: "60-79", 125: "80+"}


def subgroup_names(column: str, typed: Iterable[str]) -> dict[str, str]:
    """The subgroup for each text of the column, or blank."""
    names = classes_of(typed, {})
    key, values = re.sub(r"[\W_]", "", tidy_label(column)), set(names.values()) - {""}
    spelt: dict[str, str] = {}
    if _SEX_COLUMN.fullmatch(key):
        spelt = _SEXES
    elif _AGE_COLUMN.fullmatch(key):
        spelt = {value: _band(value) for value in values}
    elif values <= {*_ANSWERS, "unknown"}:
        spelt = _ANSWERS
    return {
        text: "".join(filter(str.isprintable, spelt.get(name, name)))[:_LONGEST]
        for text, name in names.items()
    }


def _band(age: str) -> str:
    """Single years are too rare to be scored. A placeholder such as -1 or 999 has no band."""
    if not (match := _AGE.fullmatch(re.sub(r"^([89]\d) ?\+$", r"\1", age))):
        return age
    years = float(match[1].replace(",", ".")) / _PER_YEAR[match[2]]
    return next((band for end, band in _BANDS.items() if 0 <= years < end), "")
