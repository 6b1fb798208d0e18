"""The cards here are made up: each computes on the CPU, or fails as a real one does."""

import pytest
import torch
from torch.nn import functional

from fedsim.backbone.blocks import BlockDelta
from fedsim.backbone.device import choose_device, choose_devices
from fedsim.errors import InputError
from tests.helpers import SIDE

OLD_CARD = RuntimeError("CUDA error: no kernel image is available\nCompile with TORCH_USE_CUDA_DSA")
NO_CUDA = AssertionError("Torch not compiled with CUDA enabled")


@pytest.fixture
def machine(monkeypatch):
    ones = torch.ones

    def fit(cards, mps=False):
        def on_card(*size, device):
            if device != "mps" and (fault := cards[torch.device(device).index or 0]):
                raise fault
            return ones(*size)

        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
        monkeypatch.setattr(torch, "ones", on_card)

    return fit


@pytest.mark.parametrize(
    ("cards", "mps", "expected"),
    [
        ([None], True, "cuda"),
        ([], True, "mps"),
        ([], False, "cpu"),
        ([OLD_CARD], False, "cpu"),
        ([NO_CUDA], True, "mps"),
        ([OLD_CARD, None], False, "cuda:1"),
    ],
)
def test_auto_takes_the_best_device_that_works(machine, caplog, cards, mps, expected):
    machine(cards, mps)
    assert str(choose_device("auto")) == expected
    assert len(caplog.records) == sum(map(bool, cards))


@pytest.mark.parametrize(
    ("cards", "names", "expected"),
    [
        ([None], "auto", ["auto"]),
        ([None, OLD_CARD, None], "auto", ["cuda:0", "cuda:2"]),
        ([OLD_CARD, OLD_CARD], "auto", ["cpu"]),
        ([None, None], "cuda", ["cuda"]),
        ([None, None], "cuda:1, cuda,cuda:0", ["cuda:1", "cuda:0"]),
    ],
)
def test_a_simulation_takes_each_card_once(machine, cards, names, expected):
    machine(cards)
    assert choose_devices(names) == expected


def test_a_named_device_that_does_not_work_is_refused(machine):
    machine([OLD_CARD, None])
    with pytest.raises(InputError, match=r"'cuda' \(CUDA error: no .* available\).*--device cpu"):
        choose_device("cuda")
    assert choose_device("cuda:1").index == 1
    with pytest.raises(InputError, match="auto, cuda, cuda:0, cuda:1, cpu"):
        choose_device("gpu")


def test_a_bias_alone_gets_its_gradient_where_attention_has_none_for_it(backbone, monkeypatch):
    attend, count = functional.scaled_dot_product_attention, backbone.shape.tokens
    tokens = backbone.encode(torch.rand(2, 3, SIDE, SIDE)).tokens
    bias = torch.zeros(2, count, count, requires_grad=True)

    def gradient():
        features = backbone.top(tokens, [BlockDelta(bias=bias), BlockDelta()])
        return torch.autograd.grad(features[:, 0].sum(), bias)[0]

    def as_on_mps(query, *rest, **options):
        with torch.set_grad_enabled(query.requires_grad):
            return attend(query, *rest, **options)

    expected = gradient()
    monkeypatch.setattr(functional, "scaled_dot_product_attention", as_on_mps)
    assert expected.any()
    assert torch.equal(gradient(), expected)
