"""Fusion, contrast and prototypes against values worked out by hand."""

from math import exp, log, sqrt

import pytest
import torch
from torch.testing import assert_close

from fedsim.statistics.prototypes import Memory, PrototypeMeter
from fedsim.training.contrast import ContrastSettings, contrast_loss, contrast_terms
from fedsim.training.fusion import FusionSettings, fuse, fusion_alpha

NO_MEMORY = Memory(torch.empty(0, 2), torch.empty(0, dtype=torch.long))


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("cosine", [0.1, 0.153590, 0.3, 0.5, 0.7, 0.846410, 0.9]),
        ("linear", [0.1, 0.233333, 0.366667, 0.5, 0.633333, 0.766667, 0.9]),
        ("exponential", [0.1, 0.555390, 0.753301, 0.839313, 0.876694, 0.892940, 0.9]),
        ("step", [0.1, 0.1, 0.5, 0.5, 0.9, 0.9, 0.9]),
    ],
)
def test_fusion_schedules(schedule, expected):
    settings = FusionSettings(schedule=schedule)
    assert [fusion_alpha(e, 6, settings) for e in range(7)] == pytest.approx(expected, abs=1e-5)


def adapter(a, b):
    return {"A": torch.tensor(a), "B": torch.tensor(b), "scores": torch.tensor(a)}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (FusionSettings(), {"A": 1, "B": 0.25 * 8 + 0.75 * 3, "scores": 1}),
        (FusionSettings(factor="output"), {"A": 0.25 * 1 + 0.75 * 6, "B": 8, "scores": 1}),
        (FusionSettings(enabled=False), {"A": 1, "B": 8, "scores": 1}),
    ],
)
def test_fusion_pulls_one_factor_to_the_earlier_mean(settings, expected):
    fused = fuse(adapter(1.0, 8.0), [adapter(5.0, 2.0), adapter(7.0, 4.0)], 0.25, settings)
    assert {name: float(value) for name, value in fused.items()} == expected


def test_the_first_site_inherits_nothing():
    assert fuse(adapter(1.0, 8.0), [], 0.25, FusionSettings())["B"] == 8


def test_prototypes_are_means_of_normalised_features():
    meter = PrototypeMeter(2, 2, torch.device("cpu"))
    meter.add(torch.tensor([[3.0, 4], [0, -7]]), torch.tensor([0, 1]))
    meter.add(torch.tensor([[100.0, 0]]), torch.tensor([0]))
    assert_close(meter.prototypes(), torch.tensor([[0.8, 0.4], [0, -1]]))


def test_the_four_contrast_terms():
    features, labels = torch.tensor([[2.0, 0], [3, 4], [1, 1]]), torch.tensor([0, 0, 1])
    prototypes = torch.tensor([[0.5, 0], [0, 1]])
    memory = Memory(torch.tensor([[0.0, 1], [-1, 0]]), torch.tensor([0, -1]))
    c = sqrt(0.5)
    expected = {
        "positive": (0 + 0.4 + (1 - c)) / 3,
        "negative_intra": -(
            log(exp(1) / (exp(1) + 1)) + log(exp(0.6) / (exp(0.6) + exp(0.8))) + log(1 / 2)
        )
        / 3,
        # The first remembered prototype is of class 0, so only the third image is pushed from it.
        "negative_cross": -(
            log(exp(1) / exp(-1)) + log(exp(0.6) / exp(-0.6)) + log(exp(c) / (exp(c) + exp(-c)))
        )
        / 3,
        "intra": 1 - 0.6,
    }
    terms = contrast_terms(features, labels, prototypes, memory)
    assert {name: float(term) for name, term in terms.items()} == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("memory", [NO_MEMORY, Memory(torch.ones(1, 2), torch.tensor([0]))])
def test_empty_terms_are_zero_with_finite_gradients(memory):
    features = torch.tensor([[3.0, 4]], requires_grad=True)
    terms = contrast_terms(features, torch.tensor([0]), torch.tensor([[1.0, 0]]), memory)
    contrast_loss(terms, 1, ContrastSettings()).backward()
    assert [terms[name].item() for name in ("negative_intra", "negative_cross", "intra")] == [
        0,
        0,
        0,
    ]
    assert features.grad.isfinite().all()


def test_only_the_negative_terms_ramp_up():
    terms = {"positive": 1.0, "negative_intra": 20.0, "negative_cross": 400.0, "intra": 8000.0}
    assert contrast_loss(terms, 0.25, ContrastSettings()) == 1 + 5 + 100 + 8000
    assert (
        contrast_loss(terms, 0.25, ContrastSettings(negative_cross=0.0, intra=0.5)) == 1 + 5 + 4000
    )
