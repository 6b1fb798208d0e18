"""The audit's tests and their statistics, on made-up features whose truth is known."""

import numpy as np
import pytest
import torch
from scipy.stats import norm
from sklearn.metrics import roc_auc_score

from fedsim.privacy.accountant import cost_of
from fedsim.privacy.membership import label_scores, mean_scores, scatter_scores
from fedsim.privacy.separation import ceiling, judge
from fedsim.statistics.moments import as_reply, measure, scatter_matrix


def judged(members, others, classes=None, patients=None):
    """Each argument's rows are cases, and its columns tests."""
    scores = np.concatenate([members, others]).reshape(len(members) + len(others), -1)
    places = np.arange(len(scores))
    return judge(
        {str(test): own for test, own in enumerate(scores.T)},
        places if patients is None else np.array(patients),
        classes or [0] * len(scores),
        places < len(members),
    )


def features(cases, width, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return 5 + torch.randn(cases, width, generator=generator), torch.arange(cases) % 2


@pytest.mark.parametrize(("width", "least"), [(200, 1.0), (50, 0.9)])
def test_a_scatter_matrix_gives_its_cases_away_even_with_more_cases_than_features(width, least):
    points, labels = features(120, width)
    sent = as_reply(measure(points[:70], labels[:70], 2))
    scores = scatter_scores(points, sent["means"], scatter_matrix(sent["scatter"]))
    assert roc_auc_score(np.arange(120) < 70, scores) >= least


@pytest.mark.parametrize("scale", [1.0, 0.01])
def test_a_mean_gives_its_cases_away_and_that_of_strangers_does_not(scale):
    (points, labels), (strangers, _) = features(400, 600), features(400, 600, seed=1)
    points, strangers = (
        each + labels[:, None] * (torch.arange(600) % 2) for each in (points, strangers)
    )

    def auc(summed):
        means = scale * measure(summed[:200], labels[:200], 2).means.flip(0)
        scores = mean_scores(points, means, labels.numpy(), np.arange(400), np.ones(400))
        return roc_auc_score(np.arange(400) < 200, scores)

    assert auc(points) > 0.95
    assert auc(strangers) == pytest.approx(0.5, abs=0.1)


def test_answers_that_all_round_to_certainty_are_still_ranked():
    probabilities = torch.tensor([[40.0, 0], [0, 30], [0, 30]]).softmax(1)
    scores = label_scores(probabilities, torch.tensor([0, 1, 0]))
    assert scores == pytest.approx([40, 30, -30])


def test_the_auc_and_the_hit_rate_are_those_of_the_roc():
    rng = np.random.default_rng(0)
    members, others = rng.normal(2, 1, 3000), rng.normal(0, 1, 2999)
    site = judged(members, others)
    assert site["auc"] == pytest.approx(roc_auc_score(np.arange(5999) < 3000, [*members, *others]))
    assert site["hit_rate"] == np.mean(members > np.sort(others)[-30])
    for key, true in (("auc", norm.cdf(2 / 2**0.5)), ("hit_rate", norm.sf(norm.isf(0.01) - 2))):
        assert site["intervals"][key][0] < true < site["intervals"][key][1]
    assert site["verdict"] == "leak"


def test_another_mix_of_classes_is_no_leak():
    rng, classes = np.random.default_rng(0), [1] * 450 + [0] * 50 + [1] * 50 + [0] * 450
    scores = rng.normal(10 * np.array(classes), 1 + np.array(classes))
    assert judged(scores[:500], scores[500:])["auc"] > 0.85
    site = judged(scores[:500], scores[500:], classes)
    assert site["verdict"] == "none found"
    assert site["hit_rate"] < 0.04


def test_a_patient_counts_once_however_many_images_they_have():
    members, others = np.array([3.0, 1, 5]), np.array([0.0, 2])
    many = judged(members.repeat(40), others.repeat(40), patients=np.arange(5).repeat(40))
    assert many == judged(members, others)
    assert (many["members"], many["non_members"], many["verdict"]) == (3, 2, "too few to tell")


def test_the_best_of_many_tests_seldom_raises_a_false_alarm():
    rng = np.random.default_rng(0)
    sites = [judged(*np.split(rng.normal(size=(90, 10)), [60])) for _ in range(100)]
    uncorrected = [site["tests"][site["strongest"]]["intervals"]["auc"][0] for site in sites]
    assert sum(low > 0.5 for low in uncorrected) > 12
    assert sum(site["verdict"] != "none found" for site in sites) <= 6
    assert all((s["auc"] > s["chance"]) == (s["verdict"] != "none found") for s in sites)


def test_a_gross_leak_shows_among_few_patients_but_its_hit_rate_does_not():
    site = judged(np.ones(25), np.zeros(12))
    assert (site["auc"], site["verdict"], site["hit_rate"]) == (1.0, "leak", None)
    assert 0.6 < site["intervals"]["auc"][0] < 0.95
    assert "there are 12" in site["undefined"]["hit_rate"]
    assert judged(np.ones(25), np.zeros(99))["hit_rate"] == 1.0


def test_a_weak_signal_is_above_chance_and_no_leak():
    quantiles = norm.ppf(np.linspace(0.001, 0.999, 1000))
    assert judged(quantiles + 0.2, quantiles)["verdict"] == "above chance"


def test_without_a_like_non_member_nothing_is_defined():
    site = judged(np.ones(2), np.zeros(2), ["a", "a", "b", "b"])
    assert (site["auc"], site["members"], site["verdict"]) == (None, 0, "too few to tell")


def test_the_ceiling_is_what_the_best_test_of_one_gaussian_sum_reaches():
    rng, mu = np.random.default_rng(0), cost_of(8.0, 1e-5) ** 0.5
    site = judged(rng.normal(mu, 1, 8000), rng.normal(0, 1, 8000))
    assert ceiling(8.0, 1e-5) == pytest.approx({k: site[k] for k in ("auc", "hit_rate")}, abs=0.04)
