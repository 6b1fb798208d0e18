"""What the pages say in cases that a small run does not come to by itself."""

import csv
import io
import re
from copy import deepcopy
from itertools import pairwise

import numpy as np
import pytest

from dashboard.blocks import Chart, Note, Notice, Score, Table
from dashboard.reading import hospitals
from dashboard.render.formats import table_csv
from dashboard.views import diagnoses, findings, hospital, inside, overview, sent, state
from dashboard.views.several import comparison
from dashboard.wording import spoken, when
from fedsim.protocol import Description
from fedsim.tasks.classification.counting import class_counts
from fedsim.tasks.classification.scores import ClassScores
from tests.dashboard.scenes import FORMULA


@pytest.fixture
def report(awkward):
    return deepcopy(awkward.report)


def notices(blocks):
    return " ".join(block.text for block in blocks if isinstance(block, Notice))


def test_a_hospital_that_stayed_away_is_not_told_as_unharmed(report):
    report["gaps"] = [{"site": "north", "stage": 2, "taught": True}]
    report["details"]["sites"]["north"]["changes"]["since_joining"] = None
    absent, *others = findings.who_got_worse(report)
    assert "no test at north" in absent
    assert "north" not in " ".join(others)
    assert "north did not answer in turn 2" in notices(state.caveats(report))


def test_hospitals_that_left_are_not_passed_off_as_having_sent_nothing(report):
    assert not notices(sent.account(report))
    report["gaps"] = [{"site": "west", "stage": 2, "taught": False}]
    report["change"] = {"action": "withdraw", "site": "south", "trained": [], "traces": {}}
    assert "whatever west and south sent" in notices(sent.account(report))


def test_a_turn_without_a_test_of_all_is_not_blamed_on_too_few_patients(report):
    assert "next tested" in notices(diagnoses.screening(report, None))


def test_one_case_of_a_diagnosis_is_said_to_be_too_few(report):
    truth = np.array(["red"] * 30 + ["green"] * 20 + ["ash"])
    probabilities = np.random.default_rng(0).dirichlet([9, 9, 1], len(truth))
    counts = class_counts(truth, probabilities, ["red", "green", "ash"], np.arange(len(truth)), 0)
    scored, details = ClassScores([counts]), report["details"]["sites"]["north"]
    scores = report["stages"][-1]["sites"]["north"]
    scores |= scored.overall()
    details |= scored.details()

    (table,) = (
        b for b in diagnoses.each_diagnosis(details["classes"], scores, []) if isinstance(b, Table)
    )
    doubted = {row[0]: (row[2].unsure, row[3].unsure, row[-1].unsure) for row in table.rows}
    assert (doubted["ash"], doubted["red"]) == ((True, False, True), (False, False, False))
    assert "too few test cases of ash" in notices(hospital.results(report, "north", None))
    report["settings"]["positive"] = []
    (sentence,) = findings.misses(report, details)
    assert "ash" not in sentence


def test_a_score_that_is_nowhere_defined_gets_its_reason_and_no_empty_chart(report):
    for stage in report["stages"]:
        for scores in (stage["pooled"], *stage["sites"].values()):
            scores |= {"auroc": None, "undefined": {"auroc": "One class only."}}
    assert list(overview.curves(report, "auroc")) == [
        Notice("info", "Nothing can be plotted. One class only.")
    ]


def test_a_good_dice_does_not_hide_false_outlines():
    scores = {"n": 40, "split_by_image": False, "dice": 0.8, "false_alarm_rate": 1.0}
    scores["intervals"] = {"dice": [0.7, 0.9], "false_alarm_rate": [0.8, 1.0]}
    _, sentence = findings.how_well({"task": "segmentation", "method": "routed"}, scores)
    assert "still draws it in 100.0% (95% CI 80.0 to 100.0%)" in sentence


def test_a_hospital_keeps_its_colour_in_another_order(report):
    assert hospitals(report | {"order": report["order"][::-1]}) == hospitals(report)
    assert len({hospital.colour for hospital in hospitals(report).values()}) == 3


def test_many_hospitals_get_a_panel_each(report):
    for name in (f"clinic {number}" for number in range(6)):
        report["order"].append(name)
        for part in (report, report["details"], *report["stages"]):
            part["sites"][name] = part["sites"]["north"]
    _, panels = (b.chart for b in overview.curves(report, "accuracy") if isinstance(b, Chart))
    assert set(panels.data["hospital"]) == set(report["order"]) - {FORMULA}


@pytest.mark.parametrize(
    ("changed", "warning"),
    [({}, None), ({"split": "b"}, "same cases"), ({"data": "b", "split": "b"}, "or labels")],
)
def test_runs_are_told_apart_and_unlike_data_is_warned_of(report, changed, warning):
    other = deepcopy(report) | {"run": "other"}
    other["settings"]["train"]["epochs"] = 9
    other["fingerprints"] |= changed
    blocks = list(comparison.side_by_side(report, [report, other]))
    told = [block.text for block in blocks if isinstance(block, Notice)]
    assert [warning in notice for notice in told] == ([True] if warning else [])
    (table,) = (block for block in blocks if isinstance(block, Table))
    assert "train.epochs 9" in table.rows[1][0]


def test_the_same_run_twice_is_no_repeat(report):
    runs = [report, report | {"run": "again"}, report | {"run": "reseeded", "seed": 1}]
    blocks = comparison.side_by_side(report, runs)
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
    assert [spoken(Score(n / 3000)) for n in (2999, 3000)] == ["over 99.9%", "100.0%"]
    assert spoken(Score(0.5, unsure=True)) == "50.0% (too few to judge)"
    assert [when(day) for day in ("2018-01-01", "2019-05-01", None)] == ["2018", "May 2019", ""]


def test_what_left_names_the_text_and_who_else_receives_the_adapter(report):
    blocks = list(sent.account(report))
    tables = {block.name: block for block in blocks if isinstance(block, Table)}
    assert tables["text"].rows[0][1:4] == ["2015-01-01", None, "ash, green, grey, red"]
    assert tables["text"].rows[0][4] == "female, male"
    assert re.search("Every hospital receives .* their adapter weights", " ".join(blocks[0].lines))


def test_what_left_names_all_that_a_hospital_tells_of_itself(report):
    """A new field of the protocol fails here until the page names it, unless it only counts."""
    words = {
        "Hospital": ["site"],
        "Group": ["group"],
        "Date": ["joined"],
        "Diagnoses": ["train", "validation", "test", "teaches"],
        "Values of 'sex'": ["subgroups"],
        "two dates": ["joined_at_most"],
        "fingerprints of its data": ["content", "data", "grouping"],
        "versions of its software": ["software", "libraries"],
        "kinds of its images": ["modalities", "is_volume"],
        "synthetic": ["synthetic"],
        "which splits": ["splits", "given_splits"],
        "left out": ["left_out"],
        "CT window": ["unmet_window"],
        "choosing a series": ["series"],
    }
    sent_as_text = {k for k, v in Description.model_fields.items() if v.annotation is not int}
    later = {"batches": "each of its batches", "news": "new, changed or gone", "erased": "erased"}
    later |= dict.fromkeys(("train_images", "training_images"), "counts its training images")
    report["settings"]["by_case"] = True
    assert sent_as_text == {*later, *(field for fields in words.values() for field in fields)}
    report["lineage"].append({"change": {"action": "update", "erased": ["north"]}})
    blocks = list(sent.account(report))
    notes = " ".join(block.text for block in blocks if isinstance(block, Note))
    assert [word for word in later.values() if word not in notes] == []
    report["settings"]["by_case"] = False
    pairs = pairwise(sent.account(report))
    table, note = next(
        pair for pair in pairs if isinstance(pair[0], Table) and pair[0].name == "text"
    )
    assert [word for word in words if word not in table.header and word not in note.text] == []


def test_the_ranks_are_shaded_against_the_room_that_there_is(report):
    *_, ranks = (block.chart for block in inside.workings(report) if isinstance(block, Chart))
    shade = ranks.to_dict()["layer"][0]["encoding"]["color"]
    assert shade["scale"]["domain"] == [0, 4 * report["settings"]["adapter"]["max_rank"]]
    assert shade["legend"]["title"] == "Ranks"
