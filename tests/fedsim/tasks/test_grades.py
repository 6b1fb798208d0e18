import numpy as np
import pytest
from sklearn.metrics import cohen_kappa_score

from fedsim.methods.resolving import resolve_settings
from fedsim.tasks import TASKS
from fedsim.tasks.classification.counting import class_counts

GRADES = ["none", "mild", "severe", "critical"]
TASK, SETTINGS = TASKS["ordinal"], resolve_settings({"task": "ordinal", "grades": GRADES})


def counts(truth, given):
    labels, answers, patients = np.array(GRADES)[truth], np.array(GRADES)[given], range(len(truth))
    plain = class_counts(labels, np.eye(4)[given], GRADES, np.array(patients), 0)
    return TASK.counted(plain, labels, answers, np.array(patients), 0, SETTINGS)


def graded(rng, n, grades=(0, 1, 2, 3)):
    truth = rng.choice(grades, n)
    return truth, (truth + rng.normal(0, 0.9, n)).round().clip(0, 3).astype(int)


def kappa(truth, given):
    return cohen_kappa_score(truth, given, labels=range(4), weights="quadratic")


@pytest.mark.parametrize("grades", [(0, 1, 2, 3), (0, 3)])
def test_kappa_and_distances_go_by_the_declared_order(grades):
    truth, given = graded(np.random.default_rng(0), 200, grades)
    scorer = TASK.scorer([counts(truth, given)])
    scores = scorer.overall()
    assert scores["kappa"] == pytest.approx(kappa(truth, given))
    right, one, *_ = scores["by_distance"]
    assert [row["n"] for row in scores["by_distance"]] == [
        *np.bincount(abs(truth - given), minlength=4)
    ]
    assert (one["too_low"], one["too_high"]) == (sum(given == truth - 1), sum(given == truth + 1))
    assert TASK.remarks(scores)[0].startswith(f"Weighted kappa is {kappa(truth, given):.2f} (")
    assert TASK.remarks(scores)[1].startswith(
        f"{right['n']} of 200 cases get the right grade; {one['n']} are 1 off ({one['too_low']} too"
    )
    assert [*scorer.details()["confusion"]] == [GRADES[place] for place in grades]


def test_knowing_only_the_site_agrees_by_chance():
    low, high = np.repeat([0, 1], 20), np.repeat([2, 3], 20)
    sites = [counts(low, np.zeros(40, int)), counts(high, np.full(40, 3))]
    assert kappa([*low, *high], [0] * 40 + [3] * 40) > 0.8
    assert TASK.scorer(sites).overall()["kappa"] == pytest.approx(0)


def test_the_interval_holds_the_true_kappa():
    rng = np.random.default_rng(0)
    true = kappa(*graded(rng, 100_000))
    ends = [
        TASK.scorer([counts(*graded(rng, 80))]).overall()["intervals"]["kappa"] for _ in range(40)
    ]
    assert sum(low < true < high for low, high in ends) >= 37
    assert np.diff(ends).mean() < 0.35


def test_noise_widens_the_interval():
    exact = counts(*graded(np.random.default_rng(0), 200))
    noisy = exact.model_copy(update={"noise": {"outcomes": 9, "mistakes": 36}, "squares": None})
    narrow, wide = (TASK.scorer([each]).overall()["intervals"]["kappa"] for each in (exact, noisy))
    assert wide[0] < narrow[0] - 0.05 < narrow[1] < wide[1]


def test_one_grade_alone_has_no_kappa():
    scores = TASK.scorer([counts(np.zeros(30, int), np.zeros(30, int))]).overall()
    assert scores["kappa"] is None
    assert scores["undefined"]["kappa"].startswith("Too small to judge")


def test_grades_are_spelt_as_a_table_is_read():
    typed = [0, 1.0, "02", "2,5", "BI\u2013RADS  4A"]
    grades = resolve_settings({"task": "ordinal", "grades": typed}).grades
    assert grades == ("0", "1", "2", "2.5", "bi-rads 4a")
