"""Dates are read as they were written, and nothing else becomes one."""

import random
from datetime import date, timedelta

import pytest

from sites.catalogue.values.dates import parse_date, parse_dates

DAYS = [date(1971, 1, 1) + timedelta(n) for n in random.Random(0).sample(range(3300, 19000), 150)]
SPELLINGS = {
    None: (
        *("%Y-%m-%d", "%Y/%m/%d", "%Y%m%d", "%Y%m%d235959", "%Y-%m-%dT23:30:00-11:00", "%Y %b %d"),
        *("%d %B %Y", "%d-%b-%y", "%d%b%Y:00:00:00", "%A, %B %dth, %Y", "%b %d %y"),
    ),
    "dmy": ("%d/%m/%Y", "%d.%m.%y", "%d-%m-%y 14:30"),
    "mdy": ("%m/%d/%Y 2:30 PM", "%m/%d/%y", "%m-%d-%y"),
    "ymd": ("%y-%m-%d",),
}


@pytest.mark.parametrize(
    ("order", "spelling"), [(order, each) for order, own in SPELLINGS.items() for each in own]
)
def test_a_day_is_read_back(order, spelling):
    written = {day.strftime(spelling): [day] for day in DAYS}
    assert parse_dates(written, order) == written


@pytest.mark.parametrize("spelling", ["%Y-%m", "%m/%Y", "%b %y", "%B of %Y", "%Y %b"])
def test_a_month_begins_on_its_first_day(spelling):
    written = {day.strftime(spelling): [day.replace(day=1)] for day in DAYS}
    assert parse_dates(written, None) == written


@pytest.mark.parametrize(
    ("order", "spelling"),
    [("dmy", "%m/%d/%Y"), ("mdy", "%d/%m/%y"), ("ymd", "%y-%d-%m"), (None, "%Y-%d-%m")],
)
def test_day_and_month_are_never_swapped_to_fit(order, spelling):
    texts = [day.strftime(spelling) for day in DAYS if day.day > 12]
    assert not any(parse_dates(texts, order).values())


@pytest.mark.parametrize(
    "text",
    [
        *("", "5", "31", "May", "Friday", "10:30", "31/05", "05/19", "today", "nan", "190531"),
        *("201905", "2019-13", "2019-02-30", "2019-05-00", "31/05/219", "1 2 3", "5 am 2019"),
        *("2019-05-31-12", "May May 2019", "T1 2019", "2019 h 5", "1e3-05-2019", "31 2019 May"),
    ],
)
def test_what_lacks_a_part_or_has_too_many_is_no_date(text):
    with pytest.raises(ValueError, match=r"is not a date$"):
        parse_date(text)


@pytest.mark.parametrize(
    ("text", "cause"),
    [("01/02/2019", "ambiguous"), ("01-Jan-70", "placeholder"), ("31-May-68", "in the future")],
)
def test_a_refusal_names_its_cause(text, cause):
    with pytest.raises(ValueError, match=cause):
        parse_date(text)
