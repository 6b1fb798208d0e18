from datetime import date

import pytest

from fedsim.errors import InputError
from server.planning.schedules import Roster, order_sites

DATES = {"c": date(2020, 1, 1), "a": date(2021, 1, 1), "b": date(2020, 1, 1)}
UNDATED = DATES | {"a": None}


def order(schedule, joined, ordered=False, seed=0):
    roster = Roster(name="test", sites=list(joined), ordered=ordered, synthetic=False)
    return "".join(order_sites(schedule, roster, joined, seed))


def test_dates_decide_and_ties_go_by_name():
    assert [order(s, DATES) for s in ("chronological", "reverse", "listed")] == [
        "bca",
        "acb",
        "cab",
    ]


def test_a_given_order_overrules_dates():
    assert order("chronological", DATES, ordered=True) == "cab"


def test_a_chronology_is_never_guessed():
    with pytest.raises(InputError, match=r"none for a\..*--schedule listed"):
        order("chronological", UNDATED)
    assert order("reverse", UNDATED) == "bac"
    assert order("chronological", {"a": None}) == "a"


def test_shuffling_follows_the_seed():
    orders = [order("shuffled", UNDATED, seed=seed) for seed in range(40)]
    assert orders == [order("shuffled", UNDATED, seed=seed) for seed in range(40)]
    assert set(orders) == {"abc", "acb", "bac", "bca", "cab", "cba"}
