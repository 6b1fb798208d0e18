"""Dates as label tables and federation.toml give them.

dateutil reads them, but is not left to guess: it gets a day, a month and a year in a stated order.
"""

import re
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from functools import lru_cache
from typing import Literal

from dateutil.parser import parser, parserinfo

DateOrder = Literal["dmy", "mdy", "ymd"]

DATE_ADVICE = "Write it as 2018, 2019-2022, 2019-05 or 2019-05-31."

# Day zero of SAS, of Unix in either hemisphere and of DOS, which programs write for no date.
_DAY_ZEROS = {date(1960, 1, 1), date(1969, 12, 31), date(1970, 1, 1), date(1980, 1, 1)}
_FIRST_YEAR = 1950
_PLANNED = timedelta(days=3653)
_TIME = re.compile(
    r"(?:(?<=\d)t|,? |(?<=[a-z]{3}\d{4}):|(?<=[a-z]{3}\d\d):)\d\d?:\d\d.*"
    r"|(?<=^\d{8})[t ]?\d{6}(?:\.\d+)?z?$"
)
_FILLER = re.compile(r"^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*|(?<=\d)(?:st|nd|rd|th)\b|\bof\b")
_MONTH = re.compile(r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*")
_PARTS = re.compile(rf"(?:\d\d|\d{{4}}) (?:[0-9]{{1,2}}|{_MONTH.pattern}) [0-9]\d?")
_ORDERS: tuple[DateOrder, ...] = ("dmy", "mdy", "ymd")
_SPREADSHEET_DAY_ZERO = date(1899, 12, 30)


def parse_date(text: str) -> date:
    """The first day of a year, a span of years, a month or a day. Raises ValueError.

    A plan may lie some years ahead.
    """
    days = set(_readings(text, _PLANNED).values())
    if len(days) != 1:
        raise ValueError(f"'{text}' is an ambiguous date" if days else why_no_date(text))
    return days.pop()


def why_no_date(text: str, order: DateOrder | None = None) -> str:
    if _days(text) and not _readings(text):
        return f"'{text}' is not a date of imaging, but a placeholder, a slip or in the future"
    return f"'{text}' is not a date{f' in the order {order}' if order else ''}"


def is_plausible(day: date, ahead: timedelta = timedelta(days=1)) -> bool:
    """A placeholder or a slip, such as 1970-01-01 or 2091, would put its site first or last."""
    latest = datetime.now(UTC).date() + ahead
    return day.year >= _FIRST_YEAR and day not in _DAY_ZEROS and day <= latest


def parse_dates(texts: Iterable[str], order: DateOrder | None) -> dict[str, list[date]]:
    """The days that each text of one column can mean: none, one, or several in rising order.

    A column is written in one order, so a 31/05/2019 settles its 01/02/2024.
    """
    readings = {text: _readings(text) for text in set(texts)}
    orders = {order} if order else set(_ORDERS).intersection(*filter(None, readings.values()))
    return {
        text: sorted({day for name, day in days.items() if name in orders or not orders})
        for text, days in readings.items()
    }


def _readings(text: str, ahead: timedelta = timedelta(days=1)) -> dict[DateOrder, date]:
    return {order: day for order, day in _days(text).items() if is_plausible(day, ahead)}


def _days(text: str) -> dict[DateOrder, date]:
    return _days_in(_TIME.sub("", unicodedata.normalize("NFKC", text).strip().lower()))


@lru_cache(maxsize=2**14)
def _days_in(text: str) -> dict[DateOrder, date]:
    if match := re.fullmatch(r"([12]\d{3})(?:\s*(?:[-/\u2013\u2014]|to)\s*[12]\d{3})?", text):
        return dict.fromkeys(_ORDERS, date(int(match[1]), 1, 1))
    # A spreadsheet's count of days. A smaller one is likelier that of SAS, which begins in 1960.
    if re.fullmatch(r"[3-5]\d{4}(?:[.,]\d+)?", text):
        return dict.fromkeys(_ORDERS, _SPREADSHEET_DAY_ZERO + timedelta(int(text[:5])))
    text = re.sub(r"^((?:19|20)\d\d)(\d\d)(\d\d)$", r"\1-\2-\3", text)
    text = re.sub("[\u5e74\u6708\u65e5]", " ", text)  # Chinese for year, month and day.
    words = re.findall(r"\d+|[^\W\d]+", _MONTH.sub(r"\1", _FILLER.sub("", text)))
    match words:
        case [year, month, *day] if len(year) == 4:
            sure = _read([year, month, *(day or ["1"])], "ymd")
        case [month, year] if month.isalpha() or len(year) == 4:
            sure = _read(["1", month, year], "dmy")
        case [first, second, _] if first.isalpha() or second.isalpha():
            sure = _read(words, "mdy" if first.isalpha() else "dmy")
        case _:
            # With slashes or dots, a year of two digits comes last.
            orders = [order for order in _ORDERS if order != "ymd" or "-" in text]
            return {order: found for order in orders if (found := _read(words, order))}
    return dict.fromkeys(_ORDERS, sure) if sure else {}


class _FixedCentury(parserinfo):
    def convertyear(self, year: int, century_specified: bool = False) -> int:
        """As POSIX does. dateutil's own rule moves with today's date."""
        return year if century_specified or year > 99 else year + (1900 if year > 68 else 2000)


_parse = parser(_FixedCentury()).parse


def _read(words: list[str], order: DateOrder) -> date | None:
    """dateutil swaps the parts where they do not fit `order`, and that is no reading in it."""
    parts = dict(zip(order, words, strict=False))
    if len(words) != 3 or not _PARTS.fullmatch("{y} {m} {d}".format_map(parts)):
        return None
    with suppress(ValueError):
        day = _parse("-".join(words), dayfirst=order == "dmy", yearfirst=order == "ymd").date()
        if (day.day, day.year % 100) == (int(parts["d"]), int(parts["y"]) % 100):
            return day
    return None
