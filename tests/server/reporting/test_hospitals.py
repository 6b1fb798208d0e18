"""What each hospital gets and gains, against answers that the test made up."""

import json

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score
from sqlalchemy import select

from fedsim.metrics.comparison import p_of_interval
from fedsim.tasks.classification.counting import class_counts
from fedsim.tasks.classification.scores import ClassScores
from server.reporting.hospitals import OutOfFold, mean_gain, mean_scores
from server.reporting.reports import build_report, results_of
from server.runs.repeat import Record, verdict
from server.store import tables
from server.store.workspace import Workspace
from tests.dashboard.invented import CLASSES, answering, record


@pytest.fixture
def store(workspace):
    return Workspace(workspace)


def three_hospitals():
    """North has 4 normal patients, all missed. Tiny has many images, but of 4 and 6 patients."""
    return [
        answering("north", [20, 10, 4], [2, 1, 4], [4, 1, 4], [6, 3, 4]),
        answering("south", [50, 10, 10], [0, 9, 9], [5, 6, 4], [0, 6, 6]),
        answering("tiny", [40, 60, 0], *[[40, 60, 0]] * 3, cases_each=10),
    ]


def forget_patients(store, stages):
    """As the sites of fedsim 0.3 replied."""
    with store.writing() as session:
        for row in session.scalars(select(tables.Metric).where(tables.Metric.stage.in_(stages))):
            row.counts = {k: v for k, v in row.counts.items() if k != "class_patients"}


def test_the_headline_is_the_mean_over_hospitals_without_what_is_too_few(store, command):
    report = record(store, three_hospitals())
    summary, sites = report["summary"], report["stages"][-1]["sites"]
    assert [s["site_mean_balanced"] for s in sites.values()] == pytest.approx([0.7, 0.6, None])
    assert [s["too_few"] for s in sites.values()] == [{"normal": 4}, {}, {"benign": 4}]
    assert sites["north"]["balanced_accuracy"] == pytest.approx(1.4 / 3)
    assert summary["site_mean_balanced"] == pytest.approx(0.65)
    assert summary["site_mean_constant"] == pytest.approx((1 / 2 + 1 / 3) / 2)
    assert summary["worst_site_balanced"] == {"site": "south", "score": pytest.approx(0.6)}
    assert summary["forgetting_balanced"] == pytest.approx((0.2 + (1.9 - 1.8) / 3) / 2)
    low, high = summary["intervals"]["site_mean_balanced"]
    text = " ".join(command("report").out.split())
    for said in (
        f"Mean of 2 sites 65.0 ({100 * low:.0f}-{100 * high:.0f})",
        "41.7 That is better than always giving one answer",
        "Worst site: south, 60.0%",
        "Forgetting: 11.7 points of balanced accuracy",
        "with under 5 test patients there: normal at north (4).",
        "Too small to judge, and not in the mean over sites: tiny.",
    ):
        assert text.count(said) == 1, said
    assert "3/3 65.0 41.7" in " ".join(command("runs").out.split())


def test_recognising_the_hospital_earns_nothing(store):
    """Each hospital always gets its own commonest diagnosis."""
    north = answering("north", [90, 10, 0], *[[0, 0, 0]] * 2)
    south = answering("south", [10, 90, 0], *[[0, 0, 0]] * 2)
    north.answers, south.answers = ([np.full(100, label)] * 2 for label in CLASSES[:2])
    summary = record(store, [north, south])["summary"]
    assert summary["final_balanced_accuracy"] == pytest.approx(0.9)
    assert summary["site_mean_balanced"] == summary["site_mean_constant"] == 0.5
    assert summary["site_mean_auroc"] == 0.5


def test_auroc_is_that_within_each_site_over_its_counted_classes():
    rng, parts, areas = np.random.default_rng(0), [], []
    for sizes in ([30, 20, 2], [10, 40, 25]):
        labels = np.repeat(CLASSES, sizes)
        chances = rng.dirichlet([1, 1, 1], len(labels)) + 0.3 * (labels[:, None] == CLASSES)
        parts.append(class_counts(labels, chances / 1.3, CLASSES, np.arange(len(labels)), 0))
        own = [roc_auc_score(labels == c, p) for c, p in zip(CLASSES, chances.T, strict=True)]
        areas.append(np.mean(np.array(own)[np.array(sizes) >= 5]))
    found = ClassScores(parts).overall()["site_mean_auroc"]
    assert found == pytest.approx(np.mean(areas), abs=0.003)


def test_a_run_without_a_site_to_judge_says_so_and_shows_accuracy(store, command):
    summary = record(store, [answering("north", [30, 4, 0], [3, 1, 0])])["summary"]
    assert summary["site_mean_balanced"] is summary["worst_site_balanced"] is None
    text = command("report").out
    assert "No site has enough test patients for a balanced accuracy." in text
    assert "Test accuracy in %" in text


def test_a_record_without_patients_of_each_class_counts_all_and_says_so(store, command):
    new = record(store, three_hospitals())
    forget_patients(store, [1, 2])
    assert build_report(store)["summary"] == new["summary"]
    forget_patients(store, [3])
    old = build_report(store)
    assert old["summary"]["site_mean_balanced"] == pytest.approx((1.4 / 3 + 0.6 + 0) / 3)
    text = " ".join(command("report").out.split())
    assert "So every class counts in the score there" in text
    assert "Left out of" not in text
    assert "Too small" not in text
    stored = Record.model_validate(json.loads(json.dumps(old)))
    assert verdict(stored, new).startswith("Every score equals")


def test_folds_are_added_up_before_patients_are_counted_or_scored(store):
    """No fold alone can be judged, and the mean of their sensitivities would be another."""

    def folds(name, *missed):
        for fold, (cases, wrong) in enumerate(zip(([9, 1, 1], [1, 4, 3]), missed, strict=True)):
            report = record(store, [answering("north", cases, wrong)], run_id=f"{name}{fold}")
            assert report["summary"]["site_mean_balanced"] is None
        return OutOfFold([results_of(store, f"{name}{fold}") for fold in range(2)])

    alone, joined = folds("alone", [3, 1, 0], [1, 2, 0]), folds("joined", [0, 1, 1], [1, 0, 3])
    scores = joined.scores()
    assert scores["sites"]["north"]["too_few"] == {"normal": 4}
    assert scores["mean"]["site_mean_balanced"] == pytest.approx((9 / 10 + 4 / 5) / 2)
    gain = joined.gain(alone)
    assert gain["mean"] == gain["sites"]["north"]
    assert (gain["mean"]["difference"], gain["mean"]["paired"]) == (pytest.approx(0.35), True)

    thrice = mean_gain([gain] * 3)["mean"], mean_scores([scores] * 3)["mean"]["intervals"]
    assert thrice[0]["interval"] == pytest.approx(gain["mean"]["interval"])
    own = scores["mean"]["intervals"]["site_mean_balanced"]
    assert thrice[1]["site_mean_balanced"] == pytest.approx(own)


def test_p_is_under_five_per_cent_just_where_the_interval_leaves_out_zero():
    assert p_of_interval(0.1, [0.0, 0.5]) == p_of_interval(-0.1, [-0.5, 0.0]) == pytest.approx(0.05)
    assert p_of_interval(0.1, [0.01, 0.5]) < 0.05 < p_of_interval(-0.1, [-0.12, 0.01])
    assert p_of_interval(0.0, [-0.1, 0.1]) == 1
