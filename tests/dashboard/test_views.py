"""What the pages say in cases that a small run does not come to by itself."""

import csv
import io
from copy import deepcopy

import pytest

from dashboard.blocks import Chart, Notice, Score, Table
from dashboard.colours import hospitals
from dashboard.downloads import table_csv
from dashboard.views import comparison, findings, overview
from dashboard.wording import spoken, when
from server.store.workspace import Workspace
from tests.dashboard.scenes import FORMULA, MARKED_UP


@pytest.fixture
def report(awkward):
    return deepcopy(awkward.report)


def set_verdicts(report, name, accuracy, balanced):
    since = report["details"]["sites"][name]["changes"]["since_joining"]
    for key, verdict in {"accuracy": accuracy, "balanced_accuracy": balanced}.items():
        since[key] |= {"verdict": verdict, "difference": -0.08, "interval": [-0.15, -0.01]}


def test_a_fall_in_either_score_is_named(report):
    set_verdicts(report, "north", "noise", "worse")
    set_verdicts(report, MARKED_UP, "better", "noise")
    (sentence,) = findings.who_got_worse(report)
    assert "at north: balanced accuracy changed by \N{MINUS SIGN}8.0 points" in sentence


def test_too_few_patients_is_not_told_as_no_harm(report):
    set_verdicts(report, "north", None, None)
    set_verdicts(report, MARKED_UP, None, None)
    (sentence,) = findings.who_got_worse(report)
    assert sentence.startswith("There are too few test patients to tell")


@pytest.mark.parametrize(("low", "doubted"), [(0.69, True), (0.71, False)])
def test_a_score_within_reach_of_the_baseline_is_doubted(report, low, doubted):
    scores = report["stages"][-1]["pooled"]
    scores |= {"accuracy": 0.8, "majority_accuracy": 0.4, "site_majority_accuracy": 0.7}
    scores["intervals"]["accuracy"] = [low, 0.9]
    _, sentence = findings.how_well(scores, "classification")
    assert "40.0%, or 70.0% with each hospital's own" in sentence
    assert ("not clearly better" in sentence) == doubted


def test_a_hospital_keeps_its_colour_in_another_order(report):
    assert hospitals(report | {"order": report["order"][::-1]}) == hospitals(report)
    assert len({hospital.colour for hospital in hospitals(report).values()}) == 3


def test_many_hospitals_get_a_panel_each(report):
    for name in (f"clinic {number}" for number in range(6)):
        report["order"].append(name)
        for part in (report, *report["stages"]):
            part["sites"][name] = part["sites"]["north"]
    _, panels = (b.chart for b in overview.curves(report, "accuracy") if isinstance(b, Chart))
    assert set(panels.data["hospital"]) == set(report["order"]) - {FORMULA}


@pytest.mark.parametrize(
    ("changed", "warning"),
    [({}, None), ({"split": "b"}, "same patients"), ({"data": "b", "split": "b"}, "or labels")],
)
def test_runs_are_told_apart_and_unlike_data_is_warned_of(report, changed, warning):
    other = deepcopy(report) | {"run": "other"}
    other["settings"]["train"]["epochs"] = 9
    other["fingerprints"] |= changed
    blocks = list(comparison.side_by_side(report, [report, other], Workspace()))
    notices = [block.text for block in blocks if isinstance(block, Notice)]
    assert [warning in notice for notice in notices] == ([True] if warning else [])
    (table,) = (block for block in blocks if isinstance(block, Table))
    assert "train.epochs 9" in table.rows[1][0]


def test_the_same_run_twice_is_no_repeat(report):
    runs = [report, report | {"run": "again"}, report | {"run": "reseeded", "seed": 1}]
    blocks = comparison.side_by_side(report, runs, Workspace())
    (table,) = (block for block in blocks if isinstance(block, Table))
    assert [row[:2] for row in table.rows] == [["routed", 2]]


def test_a_csv_file_has_a_column_for_each_number_and_no_formula():
    rows = [["@a", Score(-0.5, [-0.75, 0.25], unit="points")], ["Łódź", Score(1, unsure=True)]]
    text = table_csv(Table("t", ["Hospital", "=x"], rows)).decode("utf-8-sig")
    assert list(csv.reader(io.StringIO(text))) == [
        ["Hospital", "'=x", "'=x: 95% from", "'=x: 95% to", "'=x: note"],
        ["'@a", "-0.5", "-0.75", "0.25", ""],
        ["Łódź", "1", "", "", "too few to judge"],
    ]


def test_numbers_and_dates_claim_no_more_than_is_known():
    assert spoken(Score(-0.0001, unit="points")) == "0.0 points"
    assert spoken(Score(0.5, unsure=True)) == "50.0% (too few patients to judge)"
    assert [when(day) for day in ("2018-01-01", "2019-05-01", None)] == ["2018", "May 2019", ""]
