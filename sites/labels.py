"""One spelling for each class, so that classes match by name across sites; and blank cells."""

import re
import unicodedata
from collections.abc import Mapping

# 'None', 'normal' and 'unknown' are findings, and stay labels.
_BLANK = {"", "n/a", "na", "n.a.", "<na>", "nan", "nat", "null", "-", "--", "\u2013", "\u2014", "?"}
_BLANK |= {"#n/a", "#ref!", "#value!", "#name?", "#div/0!", "\\n"}
# What anonymisers put in place of every patient's id.
_NOBODY = {"anon", "anonymous", "anonymized", "anonymised", "unknown", "none", "removed", "n/a"}
_WHOLE = re.compile(r"(\d+)[.,]0+")


def is_blank(text: str) -> bool:
    """Whether a cell says only that it has no value."""
    return text.lower() in _BLANK


def patient_id(text: str) -> str:
    """Blank for a word that would make one patient of many."""
    return "" if text.lower() in _NOBODY else text


def plain_number(text: str) -> str:
    """'1.0' as '1': a column of whole numbers with a gap is often saved with decimals."""
    return match[1] if (match := _WHOLE.fullmatch(text)) else text


def tidy_label(text: str) -> str:
    """Lower case with single spaces: 'Benign ' and 'benign' are one class."""
    return plain_number(" ".join(unicodedata.normalize("NFC", text).lower().split()))


def class_name(text: str, aliases: Mapping[str, str]) -> str:
    """The tidy name, or the one it is an alias of. `aliases` are tidy already."""
    label = tidy_label(text)
    return aliases.get(label, label)
