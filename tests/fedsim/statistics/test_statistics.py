import math

import numpy as np
import pytest
import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from torch.testing import assert_close

from fedsim.statistics.discriminant import discriminant_logits, solve_discriminant
from fedsim.statistics.moments import as_reply, from_reply, gathered, measure, pool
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


def test_a_reply_holds_one_triangle_and_pools_with_an_older_whole_matrix(sample):
    moments = measure(*sample, 3)
    new, whole = as_reply(moments), moments.scatter.float()
    assert new["scatter"].tolist() == whole.numpy()[np.tril_indices(5)].tolist()
    assert from_reply(new, [30, 20, 10]).scatter.equal(whole.double())
    replies = [{"head.scatter": whole}, {"head.scatter": new["scatter"]}]
    for order in (replies, replies[::-1]):
        assert gathered(order, ["head"])[1]["head.scatter"].equal(2 * whole.double())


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


def validated(*kinds):
    """Each kind is a label, its cases, and the probability that each candidate gives that label."""
    batches = []
    for label, cases, right in kinds:
        answers = torch.tensor([[p, 1 - p] if label == 0 else [1 - p, p] for p in right])
        batches.append((answers[:, None].expand(-1, cases, -1), torch.full((cases,), label)))
    return calibration_sums(batches, 2, 2)


def test_calibration_gives_nothing_for_recognising_the_site():
    # The first candidate answers each site's largest class, and so gets 95% of either class right.
    one = validated((0, 190, (0.95, 0.7)), (1, 10, (0.05, 0.7)))
    other = validated((1, 190, (0.95, 0.7)), (0, 10, (0.05, 0.7)))
    candidate, scores, _ = choose([one, other])
    assert (candidate, scores["n"], scores["site_mean_balanced"]) == (1, 400, 1)
    assert scores["log_loss"] == pytest.approx(-math.log(0.7))


def test_calibration_weighs_a_small_site_like_a_large_one_but_not_a_single_case():
    large = validated((0, 500, (0.9, 0.7)), (1, 500, (0.9, 0.7)))
    small = validated((0, 20, (0.4, 0.7)), (1, 20, (0.4, 0.7)))
    assert choose([large, small]).candidate == 1
    candidate, scores, _ = choose([large, validated((1, 1, (0.4, 0.7)))])
    assert (candidate, scores["site_mean_balanced"]) == (0, 0.5)
    assert scores["balanced_accuracy"] == pytest.approx((1 + 500 / 501) / 2)
    assert choose([validated((0, 500, (0.9, 0.7)), (1, 1, (0.4, 0.7)))]).candidate == 0


def test_without_validation_cases_the_first_candidate_serves():
    nothing = {"site_mean_balanced": None, "balanced_accuracy": None, "log_loss": None, "n": 0}
    assert choose([calibration_sums([], 4, 2)])[:2] == (0, nothing)


def test_many_parts_pool_to_the_moments_of_all_their_cases():
    features, groups = torch.randn(200, 5), torch.arange(200) % 3
    parts = zip(features.split(2), groups.split(2), strict=True)
    assert_close(pool(measure(*part, 3) for part in parts), measure(features, groups, 3))
