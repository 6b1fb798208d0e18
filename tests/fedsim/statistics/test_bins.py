"""Histograms in which no bin describes fewer patients than the floor."""

import numpy as np
import pytest
import torch
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from fedsim.metrics import ranking, screening
from fedsim.metrics.reliability import confidence_bins
from fedsim.statistics import familiarity
from fedsim.statistics.bins import lowered, merged, raised


def scores(rng, positives, negatives):
    truth = np.arange(positives + negatives) < positives
    return expit(1.5 * (rng.normal(size=len(truth)) + 1.5 * truth - 0.75)), truth


@pytest.mark.parametrize("floor", [1, 3, 7])
def test_every_merged_bin_has_enough_patients_however_many_images_they_have(floor):
    rng = np.random.default_rng(floor)
    for cases in range(60):
        bins, patients = rng.integers(0, 40, cases), rng.integers(0, 12, cases)
        assert sum(map(len, merged(bins, patients, floor))) == cases
        low, high = lowered(bins, patients, floor), raised(bins, patients, floor)
        assert ((low <= bins) & (bins <= high)).all()
        for moved in (low, high):
            sizes = [len({*patients[moved == place]}) for place in {*moved}]
            assert len(sizes) < 2 or min(sizes) >= floor
            assert floor > 1 or (moved == bins).all()


def test_one_patients_images_fill_no_bin_by_themselves():
    chances, patients = np.repeat([0.15, 0.55, 0.95], 4), np.repeat([0, 1, 2], 4)
    everyone = np.ones(12, dtype=bool)
    assert [*ranking.ranking(chances, everyone, patients, 3).positive.values()] == [12]
    assert ranking.ranking(chances, everyone, patients).positive == ranking.histogram(chances)
    bins = confidence_bins(chances, everyone, patients, 3)
    assert [each.cases for each in bins] == [0] * 5 + [12] + [0] * 4
    assert {*familiarity.histogram(torch.tensor(chances).float(), patients, 3)} == {0, 12}


@pytest.mark.parametrize(("positives", "error"), [(10, 0.012), (30, 0.002)])
def test_merging_keeps_the_area_and_does_not_flatter_it(positives, error):
    rng, gaps = np.random.default_rng(0), []
    for _ in range(100):
        chances, truth = scores(rng, positives, 2 * positives)
        sent = ranking.ranking(chances, truth, np.arange(len(truth)), 3)
        assert min(*sent.positive.values(), *sent.negative.values()) >= 3
        gaps.append(ranking.Curve([sent]).area().value - roc_auc_score(truth, chances))
    assert np.abs(gaps).mean() < error
    assert abs(np.mean(gaps)) < error / 2


def test_thresholds_move_only_to_their_safe_side():
    rng = np.random.default_rng(0)
    for _ in range(50):
        sites = [scores(rng, size, 0)[0] for size in rng.integers(2, 40, 3)]
        threshold = screening.choose_threshold(
            [ranking.lowered_histogram(s, 3) for s in sites], 0.9
        )
        assert (np.concatenate(sites) >= ranking.EDGES[threshold.bin]).mean() >= 0.9
        exact, coarse = (
            familiarity.choose_threshold(
                [
                    familiarity.histogram(torch.tensor(s).float(), np.arange(len(s)), n)
                    for s in sites
                ]
            )
            for n in (1, 3)
        )
        assert exact <= coarse
