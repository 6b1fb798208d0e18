import numpy as np
import pytest

from dashboard.blocks import Chart
from dashboard.marks import PALETTE, deal
from dashboard.reading import hospitals
from dashboard.runs import Runs
from dashboard.views import overview
from server.store import Workspace
from tests.dashboard.invented import answering, record

RIVALS = [name for name in "abcdefghijklmnopqrstuvwxyz" if deal([name])[name] == deal(["z"])["z"]]
"""Alone, each would have the same colour."""


def run_of(store, names, run_id, **columns):
    sites = [answering(name, [20, 20, 20], *[[2, 2, 2]] * len(names)) for name in names]
    record(store, sites, run_id=run_id, **columns)
    return Runs(store).report(run_id)


@pytest.mark.parametrize("seed", range(20))
def test_no_order_join_or_withdrawal_changes_a_mark_and_no_two_are_alike(seed):
    rng = np.random.default_rng(seed)
    names = [f"hospital {n}" for n in rng.choice(999, rng.integers(2, 30), replace=False)]
    runs = [rng.permutation(names)[: rng.integers(1, len(names) + 1)].tolist() for _ in range(5)]
    marks = deal(runs)
    for done in range(1, 5):
        assert deal(run[::-1] for run in runs[:done]).items() <= marks.items()
    assert len({*marks.values()}) == len(marks)
    colours = {mark.colour for mark in marks.values()}
    assert len(colours) == min(len(marks), len(PALETTE))
    assert (PALETTE[-1] in colours) == (len(marks) >= len(PALETTE))


def test_a_hospital_keeps_its_colour_when_its_rivals_for_it_come_and_go(workspace):
    store, (first, second, third, *_) = Workspace(workspace), RIVALS
    runs = {"r1": [third, second], "r2": [second, third, first], "r3": [first, third]}
    found = [hospitals(run_of(store, names, run)) for run, names in runs.items()]
    assert len({each.colour for each in found[1].values()}) == 3
    assert found[0].items() < found[1].items() > found[2].items()
    assert hospitals(Runs(store).report("r1")) == found[0]
    elsewhere = run_of(store, [third], "r4", federation={"name": "other", "sites": [third]})
    assert hospitals(elsewhere)[third].colour == deal([[third]])[third].colour


def test_two_hospitals_of_one_colour_do_not_share_a_chart(workspace):
    marks = deal([names := list("abcdefgh")])
    twins = [name for name in names if marks[name].colour == marks["h"].colour]
    report = run_of(Workspace(workspace), twins, "r1") | {"hospitals_before": [names]}
    charts = [b.description for b in overview.curves(report, "accuracy") if isinstance(b, Chart)]
    assert charts[-1].endswith("a panel for each hospital")
