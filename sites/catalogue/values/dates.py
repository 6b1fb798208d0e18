"""Dates as label tables and federation.toml give them."""

import re
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from typing import Literal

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
_CERTAIN = (
    *("%Y %m %d", "%Y %m", "%m %Y", "%Y %b %d", "%Y %b", "%b %Y", "%b %y"),
    *("%d %b %Y", "%d %b %y", "%b %d %Y", "%b %d %y"),
)
_ORDERED: dict[DateOrder, tuple[str, ...]] = {
    "dmy": ("%d %m %Y", "%d %m %y"),
    "mdy": ("%m %d %Y", "%m %d %y"),
    "ymd": ("%y %m %d",),
}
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
    orders = {order} if order else set(_ORDERED).intersection(*filter(None, readings.values()))
    return {
        text: sorted({day for name, day in days.items() if name in orders or not orders})
        for text, days in readings.items()
    }


def _readings(text: str, ahead: timedelta = timedelta(days=1)) -> dict[DateOrder, date]:
    return {order: day for order, day in _days(text).items() if is_plausible(day, ahead)}


def _days(text: str) -> dict[DateOrder, date]:
    text = _TIME.sub("", unicodedata.normalize("NFKC", text).strip().lower())
    if match := re.fullmatch(r"([12]\d{3})(?:\s*(?:[-/\u2013\u2014]|to)\s*[12]\d{3})?", text):
        return dict.fromkeys(_ORDERED, date(int(match[1]), 1, 1))
    # A spreadsheet's count of days. A smaller one is likelier that of SAS, which begins in 1960.
    if re.fullmatch(r"[3-5]\d{4}(?:[.,]\d+)?", text):
        return dict.fromkeys(_ORDERED, _SPREADSHEET_DAY_ZERO + timedelta(int(text[:5])))
    text = re.sub(r"^((?:19|20)\d\d)(\d\d)(\d\d)$", r"\1-\2-\3", text)
    text = re.sub("[\u5e74\u6708\u65e5]", " ", text)  # Chinese for year, month and day.
    words = " ".join(re.findall(r"\d+|[^\W\d]+", _MONTH.sub(r"\1", _FILLER.sub("", text))))
    if day := _first_fit(words, _CERTAIN):
        return dict.fromkeys(_ORDERED, day)
    # With slashes or dots, a year of two digits comes last.
    orders = [order for order in _ORDERED if order != "ymd" or "-" in text]
    return {order: day for order in orders if (day := _first_fit(words, _ORDERED[order]))}


def _first_fit(words: str, formats: Iterable[str]) -> date | None:
    for spelling in formats:
        with suppress(ValueError):
            return datetime.strptime(f"{words} Z", f"{spelling} %z").date()
    return None
