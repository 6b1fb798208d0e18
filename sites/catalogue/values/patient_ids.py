"""Which texts are a patient's id, and which of them are the same id."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache

from sites.catalogue.values.labels import is_blank, names_no_class

# What anonymisers and clerks put in place of an id, without its spaces and punctuation.
_NOBODY = re.compile(
    r"anon(?:ym[a-z]*)?|unk(?:nown)?|unbekannt|notknown|none|nil|na|removed|redacted|x{2,}"
    r"|de(?:id|identified)|no(?:id|name)?|blank|empty|dummy|test|(?:patient|id|name)+|lastfirst"
    r"|(?:anon(?:ym[a-z]*)?|unknown|patient){2}|doej(?:ohn|ane)|j(?:ohn|ane)doe"
    r"|nn|ka|notgiven|nomrn|inconnue?|desconocid[oa]|0+|9{6,}|"
)
_FILLER = re.compile(r"0+|-1|-?9{3,}|-99?")


def patient_id(text: str) -> str:
    """Blank for a placeholder, which would make one patient of many."""
    return "" if _is_nobody(text) or _FILLER.fullmatch(text) else text


def patient_ids(typed: Iterable[str]) -> dict[str, tuple[str, str]]:
    """The id and the `together` for each text of one column.

    In a run of numbers, 0 or 999 is an id if it has no more rows than another patient. With a
    few more it is in doubt, and its rows stay together without an id.
    """
    rows = Counter(typed)
    ids = {text: (patient_id(text), "") for text in rows}
    numbers = {text: int(text) for text in rows if text.isdecimal() and len(text) < 20}
    real = {number for text, number in numbers.items() if ids[text][0]}
    most = max((rows[text] for text in rows if ids[text][0]), default=0)
    for text, number in numbers.items():
        if not ids[text][0] and real & {number - 1, number + 1} and rows[text] <= 3 * most:
            ids[text] = (text, "") if rows[text] <= most else ("", f"id {number}")
    if 10 * len(worded := [t for t in rows if ids[t][0] and not re.search(r"\d", t)]) <= len(rows):
        # Among numbered patients, a word that many rows share says that there is no number.
        most = max((rows[text] for text in rows.keys() - worded if ids[text][0]), default=0)
        for text in (text for text in worded if rows[text] > max(most, 3)):
            ids[text] = ("", f"id {patient_key(text)}" if rows[text] <= 3 * most else "")
    return ids


@lru_cache(maxsize=2**17)
def patient_key(text: str) -> str:
    """The same for 'P-007', 'p 7' and 'P007'. Splits are drawn from it, so it must never change."""
    key = "".join(unicodedata.normalize("NFKC", text).casefold().split())
    key = re.sub(r"^(\d+)[.,]0+$", r"\1", key)
    return re.sub(r"(?<=\D)[-_](?=\d)", "", re.sub(r"(?<!\d)0+(?=\d)", "", key))


def is_counter(text: str) -> bool:
    """Such as 17 or P0017, which sites that number their own patients have in common."""
    return re.fullmatch(r"\D*\d{1,4}\D*", patient_key(text)) is not None


def _is_nobody(text: str) -> bool:
    lower = text.lower()
    return (
        is_blank(text)
        or bool(_NOBODY.fullmatch(re.sub(r"[\W_]", "", lower)))
        or (names_no_class(lower) and not re.search(r"\d", text))
    )
