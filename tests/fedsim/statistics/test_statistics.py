import math

import numpy as np
import pytest
import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from torch.testing import assert_close

from fedsim.statistics.discriminant import discriminant_logits, solve_discriminant
from fedsim.statistics.moments import measure, pool
from fedsim.tasks.classification.calibration import calibration_sums, choose


@pytest.fixture
def sample():
    generator = torch.Generator().manual_seed(0)
    labels = torch.tensor([0] * 30 + [1] * 20 + [2] * 10)
    return 100 + torch.randn(60, 5, generator=generator) + labels[:, None] * 0.7, labels


@pytest.mark.parametrize("parts", [[(0, 7), (7, 45), (45, 60)], [(45, 60), (1, 45), (0, 1)]])
def test_summed_statistics_equal_pooled_ones(sample, parts):
    features, labels = sample
    summed = pool(measure(features[a:b], labels[a:b], 3) for a, b in parts)
    groups = [features[labels == k].double().numpy() for k in range(3)]
    assert summed.counts.tolist() == [30, 20, 10]
    np.testing.assert_allclose(summed.means, [group.mean(0) for group in groups])
    np.testing.assert_allclose(summed.scatter, sum(np.cov(g.T) * (len(g) - 1) for g in groups))


def test_the_unshrunk_discriminant_equals_scikit_learns(sample):
    features, labels = sample
    solution = solve_discriminant(measure(features, labels, 3), 0)
    reference = LinearDiscriminantAnalysis(solver="lsqr").fit(features.double(), labels)
    # Theirs uses the classes' shares as priors, and divides the scatter by n where we use n - 3.
    logits = (reference.decision_function(features.double()) - np.log(reference.priors_)) * 57 / 60
    expected = torch.tensor(logits).softmax(1).float()
    assert_close(discriminant_logits(solution, features).softmax(1), expected, atol=1e-4, rtol=0)


def test_shrinkage_scales_down_the_covariances_between_features():
    features = torch.tensor([[-1.0, -1], [1, 1], [2, -1], [4, 1]])
    solution = solve_discriminant(measure(features, torch.tensor([0, 0, 1, 1]), 2), 0.5)
    # [[2, 1], [1, 2]]^-1 (1.5, 0) = (1, -0.5)
    assert_close(solution["weight"], torch.tensor([[-1.0, 0.5], [1, -0.5]]))


@pytest.mark.parametrize("features", [torch.eye(2, 50), torch.ones(2, 50), torch.zeros(2, 50)])
def test_one_case_in_each_group_stays_solvable(features):
    solution = solve_discriminant(measure(features, torch.arange(2), 2), 0.03)
    probabilities = discriminant_logits(solution, features).softmax(1)
    assert (probabilities.diagonal() >= 0.5).all()


def test_calibration_weighs_classes_alike_across_sites():
    def site(label, cases):
        candidates = torch.tensor([[0.9, 0.1], [0.6, 0.4]])[:, None].expand(2, cases, 2)
        return calibration_sums([(candidates, torch.full((cases,), label))], 2, 2)

    candidate, scores = choose([site(0, 99), site(1, 1)])
    assert (candidate, scores["n"], scores["balanced_accuracy"]) == (1, 100, 0.5)
    assert scores["log_loss"] == pytest.approx(-(math.log(0.6) + math.log(0.4)) / 2)


def test_without_validation_cases_the_first_candidate_serves():
    nothing = {"balanced_accuracy": None, "log_loss": None, "n": 0}
    assert choose([calibration_sums([], 4, 2)]) == (0, nothing)


def test_many_parts_pool_to_the_moments_of_all_their_cases():
    features, groups = torch.randn(200, 5), torch.arange(200) % 3
    parts = zip(features.split(2), groups.split(2), strict=True)
    assert_close(pool(measure(*part, 3) for part in parts), measure(features, groups, 3))
