"""A hospital's missed cancers over time, against answers that the test made up."""

from html import unescape

import pytest

from dashboard.blocks import Chart, Table
from dashboard.views import hospital
from dashboard.views.oversight.misses import over_time
from fedsim.metrics.intervals import exact_interval
from server.store import Workspace
from tests.dashboard.invented import answering, record
from tests.dashboard.views.test_privacy import text_of
from tests.dashboard.views.test_sentences import CANCER


def words(blocks):
    return unescape(text_of(blocks))


@pytest.fixture
def run(workspace):
    def made(cases, missed, settings=CANCER, done=None, **more):
        """Of the second of three hospitals: its cancers, and those missed after each turn."""
        sites = [answering(name, [9, 9, 9], *[[0, 0, 0]] * 3) for name in "ac"]
        sites.insert(1, answering("b", cases, *([1, n, 0] for n in missed), **more))
        return record(Workspace(workspace), sites, settings, done)

    return made


def of_kind(kind, report):
    return [block for block in over_time(report, "b") if isinstance(block, kind)]


def test_each_turns_misses_are_told_drawn_and_listed(run):
    report = run([30, 40, 30], [12, 3, 21])
    text = words(hospital.results(report, "b", None))
    assert (
        "With the latest model, screening missed 21 of 40 patients with cancer here. Before this "
        "hospital's turn, it missed 12 of 40 patients. Just after this hospital's turn, it missed "
        "3 of 40 patients. The change from then to now is a worsening by more than chance."
    ) in text
    ((table,), (chart,)) = of_kind(Table, report), of_kind(Chart, report)
    assert [(row[1].number, row[3].number) for row in table.rows] == [(12, 1), (3, 1), (21, 1)]
    data = chart.chart.data
    assert (list(data["missed"]), list(data["since"])) == ([12, 3, 21], [-1, 0, 1])
    assert [data["low"][1] / 40, data["high"][1] / 40] == pytest.approx(exact_interval(3 / 40, 40))
    assert "Missed over time" not in words(hospital.results(report, None, None))


@pytest.mark.parametrize(
    ("cases", "more", "said", "unsaid", "charts"),
    [
        ([30, 40, 30], {"cases_each": 2}, "missed 1 of 20 patients with", "of 40", 1),
        ([30, 40, 30], {"has_ids": False}, "missed 2 of 40 images with", "patient", 1),
        ([30, 3, 30], {}, "too few to judge by", "Lower is", 0),
        ([30, 0, 30], {}, "No test patient here has cancer", "missed 0", 0),
        ([30, 40, 30], {"done": 1}, "2 turns short of its end", "Before this", 0),
        ([30, 40, 30], {"done": 2}, "Before this hospital's turn", "Just after", 1),
        ([30, 40, 30], {"settings": {}}, "--set positive=", "screening missed", 0),
        ([30, 40, 30], {"settings": CANCER | {"evaluation.every": 3}}, "no count for", "Just", 1),
        (
            [30, 40, 30],
            {"settings": CANCER | {"method": "local"}},
            "hospitals' models",
            "from then",
            1,
        ),
    ],
)
def test_it_says_no_more_than_the_run_knows(run, cases, more, said, unsaid, charts):
    report = run(cases, [2, 2, 2], **more)
    text = words(over_time(report, "b"))
    assert (said in text, unsaid in text, len(of_kind(Chart, report))) == (True, False, charts)


def test_a_run_of_one_turn_has_no_time(run):
    assert list(over_time(run([9, 9, 9], [1], CANCER | {"method": "pooled"}), "b")) == []
