"""Dates as label tables and federation.toml give them."""

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import date, datetime, timedelta
from typing import Literal

DateOrder = Literal["dmy", "mdy", "ymd"]

DATE_ADVICE = "Write it as 2018, 2019-2022, 2019-05 or 2019-05-31."
DUMMY_YEAR = 1901
"""Anonymisers and spreadsheets put dates up to this year in place of none."""

_TIME = re.compile(r"(?:t|,? )\d\d?:\d\d.*|(?<=^\d{8})[t ]?\d{6}(?:\.\d+)?z?$")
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
    """The first day of a year, a span of years, a month or a day. Raises ValueError."""
    days = set(_readings(text).values())
    if len(days) != 1:
        raise ValueError(f"'{text}' is {'an ambiguous' if days else 'not a'} date")
    return days.pop()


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


def _readings(text: str) -> dict[DateOrder, date]:
    """A placeholder or a slip, such as 1900 or 0201, would make its site the first."""
    return {order: day for order, day in _days(text).items() if day.year > DUMMY_YEAR}


def _days(text: str) -> dict[DateOrder, date]:
    text = _TIME.sub("", text.strip().lower())
    if match := re.fullmatch(r"([12]\d{3})(?:\s*(?:[-/\u2013\u2014]|to)\s*[12]\d{3})?", text):
        return dict.fromkeys(_ORDERED, date(int(match[1]), 1, 1))
    if re.fullmatch(r"[2-5]\d{4}(?:[.,]\d+)?", text):
        return dict.fromkeys(_ORDERED, _SPREADSHEET_DAY_ZERO + timedelta(int(text[:5])))
    text = re.sub(r"^((?:19|20)\d\d)(\d\d)(\d\d)$", r"\1-\2-\3", text)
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
