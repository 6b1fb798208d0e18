import math
import os
import random

import numpy as np
import pytest
import torch
from prv_accountant import PRVAccountant
from prv_accountant.privacy_random_variables import GaussianMechanism
from scipy import stats

from fedsim.backbone import Cases, Frozen
from fedsim.metrics.intervals import exact
from fedsim.privacy import curator as mechanism
from fedsim.privacy.accountant import cost_of, epsilon_of
from fedsim.privacy.curator import Curator
from fedsim.privacy.masking import SumKey, encoded, opened
from fedsim.privacy.patients import patients_of
from fedsim.privacy.rounding import rounded, rounding_variance


@pytest.mark.parametrize(("epsilon", "delta"), [(8, 1e-5), (1, 1e-6)])
def test_a_second_accountant_finds_the_same_epsilon(epsilon, delta):
    curator, parts = Curator(cost_of(epsilon, delta)), {0.06: 1, 0.1: 1, 0.84: 16}
    noises = [GaussianMechanism(curator.deviation(1, share / n)) for share, n in parts.items()]
    second = PRVAccountant(noises, 0.02, delta / 100, max_self_compositions=[*parts.values()])
    low, _, high = second.compute_epsilon(delta, [*parts.values()])
    assert low <= epsilon <= high < low + 0.06
    assert epsilon_of(cost_of(epsilon, delta), delta) == pytest.approx(epsilon)


def test_the_noise_is_gaussian_and_as_large_as_its_cost_says():
    curator = Curator(4.0)
    noise = curator.total([], (50_000,), bound=3.0, share=0.25)
    assert stats.kstest(noise, stats.norm(scale=3.0).cdf).pvalue > 1e-7
    assert stats.kstest(noise, stats.norm(scale=2.7).cdf).pvalue < 1e-7
    assert curator.spent == 1.0


def test_no_seed_repeats_the_noise(monkeypatch):
    monkeypatch.setattr(mechanism, "os", os)  # In place of the tests' seeded stream.

    def draw():
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(0)
        return Curator(1.0).total([], (8,), 1.0, 1.0)

    assert not np.array_equal(draw(), draw())


def test_one_patient_moves_a_total_by_the_bound_at_most(monkeypatch):
    monkeypatch.setattr(mechanism, "gaussian", np.zeros)
    for values, expected in [
        ([0.3, 0.4], [0.3, 0.4]),
        ([300, 400], [1.2, 1.6]),
        ([math.nan, 1], [0, 0]),
        ([1e200, 1e200], [0, 0]),
    ]:
        assert Curator(1.0).total([values], (2,), 2.0, 1.0) == pytest.approx(expected, abs=0.002)


def test_a_curator_gives_no_more_than_its_cost():
    curator = Curator(1.0)
    curator.total([], (), 1.0, 0.6)
    for ask in (lambda: curator.total([], (), 1.0, 0.5), lambda: curator.for_lots(0.5)):
        with pytest.raises(ValueError, match="more than is left"):
            ask()


def patients(owners, curator):
    def load(indices):
        return Frozen(*[torch.tensor(indices).float()[:, None]] * len(Frozen._fields))

    cases = Cases(torch.zeros(len(owners), dtype=torch.long), load)
    return patients_of(cases, np.array(owners), curator)


def test_a_patient_counts_once_however_many_images_they_have():
    def mean(part):
        return part[0].tokens.mean()

    many = patients(["a"] * 41 + ["b"], Curator(None))
    assert many.total(mean, (), 100.0, 0.5) == pytest.approx(20 + 41)
    assert many.total(mean, (), 5.0, 0.5) == pytest.approx(5 + 5)


def test_each_patient_is_in_one_lot_and_the_lots_are_paid_for_once(monkeypatch):
    def place(part):
        return torch.eye(60)[part[0].tokens.long()].mean(0)[0]

    monkeypatch.setattr(mechanism, "gaussian", np.zeros)
    curator = Curator(2.0)
    lots = [lot.total(place, (60,), 1.0, 1.0) for lot in patients(range(60), curator).lots(3, 0.5)]
    assert sum(lots).tolist() == pytest.approx([1] * 60, abs=0.002)
    assert max(lot.sum() for lot in lots) < 55
    assert curator.spent == 1.0


def test_rounded_counts_hide_small_ones_and_are_right_on_average():
    counts = rounded(np.tile([0, 1, 2, 3, 4.5, -1], (20_000, 1)), 3, seed=0)
    assert not (counts % 3).any()
    assert counts.mean(0) == pytest.approx([0, 1, 2, 3, 4.5, -1], abs=0.05)


@pytest.mark.parametrize(("share", "n"), [(0.5, 20), (0.9, 20), (0.97, 60), (0.75, 200)])
def test_intervals_cover_the_truth_under_noise_and_rounding(share, n):
    rng = np.random.default_rng(0)
    hits = rng.binomial(n, share, 400)
    told = rounded(np.stack([hits, n - hits], 1) + rng.normal(0, 2, (400, 2)), 3, 0).clip(min=0)
    ends = np.array([exact(a, a + b, 4 + rounding_variance(3)).interval for a, b in told])
    assert ((ends[:, 0] <= share) & (share <= ends[:, 1])).mean() >= 0.93


def test_only_the_whole_of_a_secure_sum_can_be_opened():
    keys, shapes = [SumKey(os.urandom(32)) for _ in range(3)], {"b": (500,), "a": (2, 1)}
    values = [{k: np.full(shape, n - 1.25) for k, shape in shapes.items()} for n in range(3)]

    def parts(count, context):
        public = [key.public for key in keys[:count]]
        own = zip(keys[:count], values, strict=False)
        masked = [key.masked(encoded(numbers), public, context) for key, numbers in own]
        return masked, [key.seed(context) for key in keys[:count]]

    def is_noise(total):
        return np.median(np.abs(total["b"])) > 1e9

    masked, seeds = parts(3, "first")
    total = opened(masked, seeds, shapes)
    assert (total["a"].tolist(), {*total["b"]}) == ([[-0.75], [-0.75]], {-0.75})
    assert is_noise(opened(masked[:1], seeds[:1], shapes))
    assert is_noise(opened(masked[:2], seeds, shapes))
    # The third's part comes after the repeat without it, whose seeds are all that the server gets.
    again, later = parts(2, "second")
    assert {*opened(again, later, shapes)["b"]} == {-1.5}
    assert is_noise(opened(masked, later, shapes))
    assert is_noise(opened(masked, [], shapes))
