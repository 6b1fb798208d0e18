from collections import Counter

import numpy as np
import pytest
from sklearn.metrics import accuracy_score, recall_score

from fedsim.metrics.continual import (
    average_accuracy,
    backward_transfer,
    forgetting,
    forward_transfer,
)
from fedsim.tasks.classification import scores


def table(truth, answers):
    return {label: Counter(answers[truth == label].tolist()) for label in set(truth.tolist())}


def test_pooled_scores_equal_scikit_learns_on_the_joined_cases():
    rng = np.random.default_rng(0)
    truth = rng.choice(["a", "b", "never answered"], 200, p=[0.6, 0.3, 0.1])
    answers = rng.choice(["a", "b", "never true"], 200)
    together = scores.pooled([table(truth[:30], answers[:30]), table(truth[30:], answers[30:])])
    assert scores.accuracy(together) == pytest.approx(accuracy_score(truth, answers))
    expected = recall_score(truth, answers, labels=np.unique(truth), average="macro")
    assert scores.balanced_accuracy(together) == pytest.approx(expected)


def test_the_largest_class_baselines():
    sites = [{"a": {"b": 6}, "b": {"b": 1}}, {"a": {"a": 1}, "b": {"a": 2}}]
    overall = scores.always_largest(scores.pooled(sites))
    by_site = scores.pooled(map(scores.always_largest, sites))
    assert (scores.accuracy(overall), scores.balanced_accuracy(overall)) == (0.7, 0.5)
    assert scores.accuracy(by_site) == 0.8
    assert scores.balanced_accuracy(by_site) == pytest.approx((6 / 7 + 2 / 3) / 2)


def test_no_cases_give_no_score():
    assert scores.accuracy({}) is None
    assert scores.balanced_accuracy(scores.always_largest({"a": {}})) is None
    assert average_accuracy([None]) is None
    assert average_accuracy([None, 0.5, 0.7]) == pytest.approx(0.6)


def test_forgetting_is_best_minus_last_weighted_by_cases():
    # The second site's 0.99 came before it joined, and the last site cannot have forgotten.
    matrix = [[0.6, 0.99, 0.9], [0.8, 0.7, 0.9], [0.5, 0.8, 0.1]]
    assert forgetting(matrix, [30, 10, 500]) == pytest.approx((30 * 0.3 + 10 * -0.1) / 40)


def test_forgetting_needs_an_earlier_site_with_test_cases():
    assert forgetting([[0.9]], [10]) is None
    assert forgetting([[None, 0.2], [None, 0.9]], [0, 10]) is None


def test_transfer_on_a_matrix_where_forgetting_is_not_minus_backward_transfer():
    matrix, cases = [[0.6, 0.4, 0.9], [0.8, 0.7, 0.3], [0.5, 0.8, 0.1]], [30, 10, 40]
    assert backward_transfer(matrix, cases) == pytest.approx((30 * -0.1 + 10 * 0.1) / 40)
    assert forward_transfer(matrix, [0, 0.5, 0.25], cases) == pytest.approx((-1 + 2) / 50)
    assert backward_transfer([[0.9]], [10]) is None
    assert forward_transfer([[0.9]], [0.5], [10]) is None
