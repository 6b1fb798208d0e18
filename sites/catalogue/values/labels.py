"""One spelling for each class and subgroup, so that they match across sites; and blank cells."""

import re
from collections.abc import Iterable, Mapping

from fedsim.metrics.subgroups import Grouping
from fedsim.settings.spelling import tidy_label as tidy_label

_BLANK = {"", "n/a", "na", "n.a.", "<na>", "nan", "nat", "null", "\\n", "#nv", "#n/d", "#n/b"}
_NO_VALUE = re.compile(r"[-\u2013\u2014]+|[?.]+|#[\w/]{3,}[!?]|#n/a")
# 'None', 'normal' and 'unknown' are findings, and stay labels.
_UNDECIDED = re.compile(
    r"(?:.*\W)?(?:pending|awaiting|awaited)(?:\W.*)?|t\.?b\.?[acd]\.?|to ?do|missing|ausstehend"
    r"|to be (?:determined|confirmed|reviewed|labell?ed)|un(?:labell?ed|read|reported|sorted)"
    r"|not (?:yet )?(?:available|done|reported|recorded|labell?ed|read|reviewed)"
    r"|no (?:label|data|result|report)|in progress"
)
_WHOLE = re.compile(r"(\d+)[.,]0+")
_PLUS_GRADE = re.compile(r"\d?\(?\++\)?|\+/?-|-/\+|\u00b1")

_LONGEST_SUBGROUP = 80
_SEX_COLUMN = re.compile(r"(?:patient)?(?:sex[eo]?|gender|geschlecht)")
_SEXES = dict.fromkeys(("f", "w", "female", "woman", "women", "fem", "weiblich"), "female")
_SEXES |= dict.fromkeys(("m", "male", "man", "men", "m\u00e4nnlich"), "male")
_ANSWERS = dict.fromkeys(("y", "yes", "true"), "yes") | dict.fromkeys(("n", "no", "false"), "no")
_AGE = re.compile(r"(?:> ?=? ?(?=[89]))?(-?\d+(?:[.,]\d+)?) ?(?:(d|w|m)[a-z]*|y[a-z. /]*)?")
PER_YEAR = {"d": 365.25, "w": 52.18, "m": 12.0, None: 1.0}
NO_AGE = 125
_BANDS = {18: "under 18", 40: "18-39", 60: "40-59", 80: "60-79", NO_AGE: "80+"}


def is_blank(text: str) -> bool:
    """Whether a cell says only that it has no value."""
    return (text := text.lower()) in _BLANK or bool(_NO_VALUE.fullmatch(text))


def plain_number(text: str) -> str:
    """'1.0' as '1': a column of whole numbers with a gap is often saved with decimals."""
    return match[1] if (match := _WHOLE.fullmatch(text)) else text


def class_name(text: str, aliases: Mapping[str, str]) -> str:
    """The tidy name, or the one it is an alias of. `aliases` are tidy already."""
    label = tidy_label(text)
    return aliases.get(label, label)


def names_no_class(label: str) -> bool:
    """Whether a tidy label is blank, or says that the diagnosis is still to come."""
    return is_blank(label) or bool(_UNDECIDED.fullmatch(label.replace("_", " ")))


def classes_of(typed: Iterable[str], aliases: Mapping[str, str]) -> dict[str, str]:
    """The class for each text of one column, or blank. An alias for itself makes any a class."""
    labels = {text: class_name(text, aliases) for text in set(typed)}
    kept = {alias for alias, label in aliases.items() if alias == label}
    if any(map(_PLUS_GRADE.fullmatch, {*labels.values(), *map(tidy_label, labels)})):
        kept |= {"-", "--", "---"}
    return {
        text: label if label in kept or not names_no_class(label) else ""
        for text, label in labels.items()
    }


def subgroup_names(column: str, typed: Iterable[str]) -> dict[str, str]:
    """The subgroup for each text of the column, or blank."""
    names = classes_of(typed, {})
    key, values = re.sub(r"[\W_]", "", tidy_label(column)), set(names.values()) - {""}
    spelt: dict[str, str] = {}
    if _SEX_COLUMN.fullmatch(key):
        spelt = _SEXES
    elif Grouping(tidy_label(column)).is_age:
        spelt = {value: _band(value) for value in values}
    elif values <= {*_ANSWERS, "unknown"}:
        spelt = _ANSWERS
    return {
        text: "".join(filter(str.isprintable, spelt.get(name, name)))[:_LONGEST_SUBGROUP]
        for text, name in names.items()
    }


def _band(age: str) -> str:
    """Single years are too rare to be scored. A placeholder such as -1 or 999 has no band."""
    if not (match := _AGE.fullmatch(re.sub(r"^([89]\d) ?\+$", r"\1", age))):
        return age
    years = float(match[1].replace(",", ".")) / PER_YEAR[match[2]]
    return next((band for end, band in _BANDS.items() if 0 <= years < end), "")
