"""Which column names the hospital, and which of its spellings are one hospital."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from difflib import SequenceMatcher
from functools import lru_cache
from itertools import combinations

from sites.catalogue.values.labels import is_blank, names_no_class, plain_number, tidy_label

_HOSPITAL = "hospital|cent(?:re|er)|institution|institute|facility"
# A hospital's "number" is a patient's.
_COLUMN = re.compile(
    rf"(?:study|trial|clinical|medical|source)?({_HOSPITAL}|site)(name|id|code)?"
    r"|(?:site|cent(?:re|er))(?:no|number)"
)
_GENERIC = re.compile(rf"{_HOSPITAL}|site|clinic|klinik|klinikum|medical|general|university|the|of")
_ANATOMY = re.compile(
    r"(?:head|neck|face|scalp|ear|eye|nose|lip|oral|tongue|trunk|torso|chest|thorax|back|abdomen"
    r"|flank|groin|buttock|genital|acral|extremity|extremities|limb|shoulder|arm|forearm|elbow"
    r"|wrist|hand|palm|finger|hip|thigh|leg|knee|ankle|foot|feet|sole|toe|skin|breast|axilla|brain"
    r"|lung|lobe|heart|liver|kidney|pancreas|spleen|stomach|colon|rectum|bladder|prostate|ovary"
    r"|cervix|thyroid|spine|pelvis|bone|body|tail|left|right|upper|lower|anterior|posterior"
    r"|quadrant|[ul][oi]q)s?"
)


def is_site_column(header: str) -> bool:
    return bool(_COLUMN.fullmatch("".join(_words(header))))


def holds_body_sites(header: str, cells: Iterable[str]) -> bool:
    """Whether a column called site says where on the body, as most of its values do."""
    values = {tuple(_words(cell)) for cell in {*cells} if not names_no_site(cell)}
    anatomical = [
        words
        for words in values
        if any(map(_ANATOMY.fullmatch, words)) and not any(map(_GENERIC.fullmatch, words))
    ]
    return "site" in header.lower() and 2 * len(anatomical) > len(values)


@lru_cache
def names_no_site(cell: str) -> bool:
    return is_blank(cell) or names_no_class(name := tidy_label(cell)) or name == "unknown"


@lru_cache(maxsize=1024)
def site_key(name: str) -> str:
    """The same for "St. Mary's" and "st marys", and for 01 and 1.0, but not for 1-2 and 12."""
    return re.sub(r"(?<!\d) | (?!\d)", "", " ".join(_words(name))) or name


def spellings(
    cells: Iterable[str], aliases: Mapping[str, str], declared: Collection[str]
) -> dict[str, list[str]]:
    """Each site with the cells that mean it. It has its `declared` name, or its commonest."""
    meant = {site_key(alias): name for alias, name in aliases.items()}
    groups = defaultdict[str, Counter[str]](Counter)
    for cell, rows in Counter(cells).items():
        groups[site_key(meant.get(site_key(cell), cell))][cell] = rows
    names = {site_key(name): name for name in (*aliases.values(), *declared)}
    sites = {}
    for key, typed in groups.items():
        commonest = " ".join(plain_number(max(sorted(typed), key=typed.__getitem__)).split())
        sites[names.get(key, commonest)] = sorted(typed)
    return dict(sorted(sites.items()))


def look_alikes(names: Iterable[str]) -> list[tuple[str, str]]:
    """Pairs that differ only by a slip of the hand, or by a word such as 'hospital'."""
    cores = {
        name: [re.sub("^saint$", "st", w) for w in _words(name) if not _GENERIC.fullmatch(w)]
        for name in names
    }
    return [(a, b) for a, b in combinations(cores, 2) if _nearly(cores[a], cores[b])]


def _nearly(ours: list[str], theirs: list[str]) -> bool:
    if len(ours) != len(theirs) or not ours:
        return False
    return all(
        one == other
        or (
            min(len(one), len(other)) > 3
            and one.isalpha()
            and (sorted(one) == sorted(other) or SequenceMatcher(None, one, other).ratio() >= 0.85)
        )
        for one, other in zip(ours, theirs, strict=True)
    )


def _words(text: str) -> list[str]:
    """In lower case, and without Latin accents, apostrophes and leading zeros."""
    plain = unicodedata.normalize("NFKD", plain_number(text).casefold())
    plain = re.sub("(?<=[a-z])[\u0300-\u036f]+|['\u2019]", "", plain)
    spaced = "".join(c if unicodedata.category(c)[0] in "LMN" else " " for c in plain)
    return [re.sub(r"^0+(?=\d)", "", word) for word in re.findall(r"\d+|[^\d ]+", spaced)]
