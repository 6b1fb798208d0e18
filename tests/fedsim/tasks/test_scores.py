"""Scores from the counts that sites send, against references that see every case."""

import numpy as np
import pytest
from scipy import stats
from scipy.special import softmax
from sklearn import metrics

from fedsim.metrics.changes import against, between, unpaired
from fedsim.metrics.comparison import holm, paired_test, spread
from fedsim.metrics.intervals import Estimate, exact
from fedsim.metrics.ranking import histogram
from fedsim.metrics.screening import choose_threshold, screening
from fedsim.metrics.subgroups import large_groups
from fedsim.tasks.classification.counting import class_counts, patient_ranking
from fedsim.tasks.classification.scores import ClassScores
from fedsim.tasks.segmentation.overlaps import mask_counts
from fedsim.tasks.segmentation.scores import MaskScores

CLASSES = ["b", "a", "c"]


def cases(n, seed, sharpness=1.0, labels=CLASSES):
    rng = np.random.default_rng(seed)
    truth = rng.choice(labels, n)
    logits = rng.normal(size=(n, 3)) + 1.2 * (truth[:, None] == np.array(CLASSES))
    return truth, softmax(sharpness * logits, axis=1)


def counts(truth, probabilities, patients=None, seed=0):
    patients = np.arange(len(truth)) if patients is None else patients
    return class_counts(truth, probabilities, CLASSES, patients, seed)


@pytest.mark.parametrize("sharpness", [0.2, 1, 8])
def test_two_sites_counts_give_scikit_learns_scores_of_the_joined_cases(sharpness):
    parts = [cases(300, 0, sharpness, [*CLASSES, "unlearnt"]), cases(90, 1, sharpness, ["a", "b"])]
    truth, probabilities = map(np.concatenate, zip(*parts, strict=True))
    answers = np.array(CLASSES)[probabilities.argmax(1)]
    scored = ClassScores([counts(*part) for part in parts])
    overall, details = scored.overall(), scored.details()
    assert overall["accuracy"] == pytest.approx(metrics.accuracy_score(truth, answers))
    balanced = metrics.balanced_accuracy_score(truth, answers)
    assert overall["balanced_accuracy"] == pytest.approx(balanced)
    assert overall["macro_f1"] == pytest.approx(metrics.f1_score(truth, answers, average="macro"))
    areas = []
    for name, column in zip(CLASSES, probabilities.T, strict=True):
        own, true, given = details["classes"][name], truth == name, answers == name
        expected = {
            "sensitivity": metrics.recall_score(true, given),
            "specificity": metrics.recall_score(~true, ~given),
            "ppv": metrics.precision_score(true, given),
            "npv": metrics.precision_score(~true, ~given),
            "f1": metrics.f1_score(true, given),
        }
        assert {key: own[key] for key in expected} == pytest.approx(expected)
        cells = ("true_negatives", "false_positives", "false_negatives", "true_positives")
        assert [own[key] for key in cells] == metrics.confusion_matrix(true, given).ravel().tolist()
        areas.append(metrics.roc_auc_score(true, column))
        assert own["auroc"] == pytest.approx(areas[-1], abs=0.002)
        assert metrics.auc(*zip(*own["roc"], strict=True)) == pytest.approx(own["auroc"], abs=1e-4)
    assert overall["auroc"] == pytest.approx(np.mean(areas), abs=0.002)
    unlearnt = details["classes"]["unlearnt"]
    assert (unlearnt["sensitivity"], unlearnt["ppv"], unlearnt["auroc"]) == (0, None, None)
    assert "not learnt" in unlearnt["undefined"]["auroc"]

    top, edges = probabilities.max(1), np.linspace(0, 1, 11)
    gaps = stats.binned_statistic(top, top - (answers == truth), "sum", edges).statistic
    assert overall["calibration_error"] == pytest.approx(abs(gaps).sum() / len(top), abs=1e-5)


def width(scores, key):
    low, high = scores["intervals"][key]
    assert low <= scores[key] <= high
    return high - low


def test_intervals_agree_with_scipys_bootstrap():
    truth, probabilities = cases(300, 2)
    scored = ClassScores(
        [counts(truth[:100], probabilities[:100]), counts(truth[100:], probabilities[100:], seed=1)]
    )
    right = np.array(CLASSES)[probabilities.argmax(1)] == truth
    reference = stats.bootstrap((right,), np.mean, method="percentile", rng=0).confidence_interval
    assert scored.overall()["intervals"]["accuracy"] == pytest.approx(reference, abs=0.015)
    sides = probabilities[truth == "b", 0], probabilities[truth != "b", 0]
    reference = stats.bootstrap(
        sides, lambda up, down: (up[:, None] > down).mean(), n_resamples=1000, rng=0
    ).confidence_interval
    own = scored.details()["classes"]["b"]
    assert own["intervals"]["auroc"] == pytest.approx(reference, abs=0.015)


def test_more_images_of_the_same_patients_do_not_narrow_an_interval():
    truth, probabilities = cases(80, 3)
    once = ClassScores([counts(truth, probabilities)]).overall()
    repeated = (np.repeat(each, 9, axis=0) for each in (truth, probabilities, np.arange(80)))
    often = ClassScores([counts(*repeated)]).overall()
    assert (often["n"], often["patients"]) == (720, 80)
    for key in ("accuracy", "balanced_accuracy", "auroc"):
        assert width(often, key) == pytest.approx(width(once, key), rel=0.05)


@pytest.mark.parametrize(("found", "cancers"), [(7, 8), (7, 7), (0, 3), (1, 1)])
def test_a_sensitivity_of_single_images_has_the_exact_interval(found, cancers):
    truth = np.array(["a"] * cancers + ["b"] * 20)
    answers = np.eye(3)[[1] * found + [0] * (len(truth) - found)]
    scores = ClassScores([counts(truth, answers)]).details()["classes"]["a"]
    reference = stats.binomtest(found, cancers).proportion_ci()
    assert scores["intervals"]["sensitivity"] == pytest.approx(reference)


def test_an_auroc_that_rests_on_one_case_has_a_wide_interval():
    truth, probabilities = cases(60, 4, labels=["a", "b"])
    truth[0] = "c"
    classes = ClassScores([counts(truth, probabilities)]).details()["classes"]
    assert width(classes["c"], "auroc") > 0.7 > 0.3 > width(classes["a"], "auroc")


def test_false_outlines_have_an_exact_interval():
    overlaps = np.array([[[1, 0.8, 0, 0]]] * 6 + [[[0, 0, 1, 0]]] * 3 + [[[0, 0, 1, 1]]])
    scores = MaskScores([mask_counts(overlaps, ["lesion"], np.arange(10), 0)]).overall()
    reference = stats.binomtest(1, 4).proportion_ci()
    assert scores["intervals"]["false_alarm_rate"] == pytest.approx(reference, abs=0.02)


def test_what_a_tiny_site_cannot_support_is_undefined_with_the_reason():
    sure = np.tile([0.9, 0.05, 0.05], (10, 1))
    one_class = ClassScores([counts(np.array(["b"] * 10), sure)]).overall()
    assert (one_class["accuracy"], one_class["auroc"]) == (1, None)
    assert "another class" in one_class["undefined"]["auroc"]
    reference = stats.binomtest(10, 10).proportion_ci()
    assert one_class["intervals"]["accuracy"] == pytest.approx(reference)
    few = ClassScores([counts(np.array(["b", "a"] * 5), sure, np.arange(10) % 9)]).overall()
    assert set(few["intervals"].values()) == {None}
    assert "rests on 9" in few["undefined"]["intervals"]
    for parts in ([], [counts(np.array([], dtype=str), sure[:0])]):
        empty = ClassScores(parts)
        assert (empty.overall()["accuracy"], empty.details()["reliability"]) == (None, [])
        assert empty.overall()["undefined"]["accuracy"] == "There is no test case."


def test_a_paired_change_shows_what_overlapping_intervals_hide():
    truth, probabilities = cases(200, 4)

    def spoilt(mistakes):
        right = np.flatnonzero(np.array(CLASSES)[probabilities.argmax(1)] == truth)[:mistakes]
        worse = probabilities.copy()
        worse[right] = np.roll(worse[right], 1, axis=1)
        return ClassScores([counts(truth, worse)])

    def verdict(before, after):
        ends = (spoilt(n).means()["accuracy"] for n in (before, after))
        return between(*ends, paired=True)[1]["verdict"]

    assert [verdict(0, 10), verdict(10, 0), verdict(0, 1)] == ["worse", "better", "noise"]
    assert spoilt(10).overall()["intervals"]["accuracy"][1] > spoilt(0).overall()["accuracy"]


def test_an_unpaired_difference_needs_no_gap_between_the_intervals():
    before, after = exact(70, 100), exact(85, 100)
    assert before.interval[1] > after.interval[0]
    assert stats.fisher_exact([[70, 30], [85, 15]]).pvalue < 0.05
    assert [unpaired(*ends)["verdict"] for ends in ((before, after), (after, before))] == [
        "better",
        "worse",
    ]
    assert unpaired(before, exact(75, 100))["verdict"] == "noise"
    assert unpaired(before, Estimate(0.9, None))["verdict"] is None


def test_a_baseline_can_be_beaten_or_missed():
    score = Estimate(0.302, [0.15, 0.40])
    verdicts = [against(baseline, score)["verdict"] for baseline in (0.659, 0.35, 0.1)]
    assert verdicts == ["worse", "noise", "better"]


def test_a_steady_loss_of_dice_is_told_from_few_patients():
    def scored(dice):
        rows = np.stack([np.ones(12), dice, np.zeros(12), np.zeros(12)], axis=1)[:, None]
        return MaskScores([mask_counts(rows, ["lesion"], np.arange(12), 0)]).by_class()

    rng = np.random.default_rng(0)
    before = rng.uniform(0.6, 0.9, 12)
    after = before - rng.uniform(0, 0.06, 12)
    change = between(scored(before), scored(after), paired=True)[1]
    reference = stats.ttest_rel(after, before).confidence_interval()
    assert change["interval"] == pytest.approx(reference, abs=0.006)
    assert change["verdict"] == "worse"


def test_no_unknown_class_counts_as_negative():
    labels, patients = np.array(["a", "odd", "b", "odd", "b", "normal"]), [0, 0, 1, 1, 2, 3]

    def sizes(*negative):
        ranked = patient_ranking(labels, np.eye(3)[[0] * 6], CLASSES, patients, ["a"], negative)
        return [sum(side.values()) for side in (ranked.positive, ranked.negative)]

    assert [sizes(), sizes("normal"), sizes("normal", "odd")] == [[1, 1], [1, 2], [1, 3]]


def test_screening_counts_patients_at_the_threshold_of_the_validation_patients():
    validation = [histogram(np.array([0.1, 0.3, 0.9])), histogram(np.array([0.8, 0.7]))]
    threshold = choose_threshold(validation, 0.8)
    # Patient 0 is caught on a benign image, 1 is missed, 2 is a false alarm, and 3 is cleared.
    labels, patients = np.array(list("abcbbb")), np.array([0, 0, 1, 2, 2, 3])
    benign = np.array([0.9, 0.6, 0.75, 0.99, 0.65, 0.8])
    probabilities = np.stack([benign, (1 - benign) / 2, (1 - benign) / 2], axis=1)
    ranking = patient_ranking(labels, probabilities, CLASSES, patients, ["a", "c"])
    assert set(screening([ranking] * 2, threshold)["intervals"].values()) == {None}
    scores = screening([ranking] * 3, threshold)
    assert 0.29 < scores["threshold"] <= 0.3
    assert [scores[key] for key in ("positive", "missed", "negative", "false_alarms")] == [6, 3] * 2
    assert scores["intervals"]["ppv"] == pytest.approx(stats.binomtest(3, 6).proportion_ci())
    unchosen = screening([ranking], choose_threshold(validation[:1], 0.8))
    assert unchosen["missed"] is None
    assert "have 3" in unchosen["undefined"]["missed"]


@pytest.mark.parametrize(
    ("sizes", "shown"),
    [
        ({"f": 20, "m": 10}, ["f", "m"]),
        ({"f": 20, "m": 12, "x": 2}, ["f"]),
        ({"f": 20, "": 1}, []),
        ({"f": 20, "m": 12, "x": 5, "": 5}, ["f", "m"]),
    ],
)
def test_no_small_group_can_be_read_or_found_by_subtraction(sizes, shown):
    values = np.repeat(list(sizes), list(sizes.values()))
    assert list(large_groups(values, np.arange(len(values)), 1)) == shown
    assert not large_groups(values, values, 1), "each group is one patient"
    assert not large_groups(values, np.arange(len(values)), 21)


def test_dice_has_an_interval_over_patients():
    dice = np.random.default_rng(0).uniform(size=100)
    rows = np.stack([np.ones(100), dice, np.zeros(100), np.zeros(100)], axis=1)[:, None]
    scores = MaskScores([mask_counts(rows, ["lesion"], np.arange(100), 0)]).overall()
    reference = stats.bootstrap((dice,), np.mean, rng=0).confidence_interval
    assert scores["dice"] == pytest.approx(dice.mean())
    assert scores["intervals"]["dice"] == pytest.approx(reference, abs=0.015)


def test_paired_tests_equal_scipys_and_holm_corrects_them():
    before, after = [0.70, 0.72, 0.69, 0.75], [0.74, 0.73, 0.75, 0.77]
    ours = paired_test([*zip(before, after, strict=True), (None, 0.9)])
    theirs = stats.ttest_rel(after, before)
    assert (ours.p, ours.n) == (pytest.approx(theirs.pvalue), 4)
    assert ours.interval == pytest.approx(theirs.confidence_interval())
    assert paired_test([(0.5, 0.75), (0.25, 0.5)]) == (0.25, None, None, 2)
    assert spread([0.5, None]) == (0.5, None, 1)
    assert holm([0.04, None, 0.01, 0.03]) == pytest.approx([0.06, None, 0.03, 0.06])


def test_the_floor_of_a_subgroup_counts_patients():
    values, patients = np.repeat("f", 20), np.arange(20) // 5
    assert [list(large_groups(values, patients, floor)) for floor in (4, 5)] == [["f"], []]
