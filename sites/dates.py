"""Dates as label tables and federation.toml give them."""

import re
from datetime import date

DATE_ADVICE = "Write it as 2018, 2019-2022, 2019-05 or 2019-05-31."


def parse_date(text: str) -> date:
    """The first day of a year, a span of years, a month or a day. Raises ValueError."""
    text = text.strip()
    if match := re.fullmatch(r"(\d{4})(?:\s*-\s*\d{4})?", text):
        return date(int(match[1]), 1, 1)
    if match := re.fullmatch(r"(\d{4})-(\d\d?)(?:-(\d\d?)(?:[T ].*)?)?", text):
        return date(int(match[1]), int(match[2]), int(match[3] or 1))
    raise ValueError(f"'{text}' is not a date")
