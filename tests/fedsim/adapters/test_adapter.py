import copy
import math

import pytest
import torch
from torch.testing import assert_close

from fedsim.adapters.rank_masked import (
    AdapterBank,
    AdapterSettings,
    adapter_deltas,
    new_adapter,
    rank_mask,
    sparsity_loss,
)
from fedsim.tensors import shapes_of
from tests.helpers import SIDE

SETTINGS = AdapterSettings(min_rank=2, max_rank=6, scale=0.25)


def random_adapter(backbone, seed):
    generator = torch.Generator().manual_seed(seed)
    shapes = shapes_of(new_adapter(backbone.shape, SETTINGS, torch.Generator()))
    return {name: 0.3 * torch.randn(shape, generator=generator) for name, shape in shapes.items()}


def weight_delta(adapter, block, projection):
    """scale * r_max / sum(m) * A diag(m) B, one rank at a time."""
    scores = adapter["scores"][block, projection].tolist()
    on = [r for r, score in enumerate(scores) if score > 0 or score >= sorted(scores)[-2]]
    a, b = adapter["A"][block, projection], adapter["B"][block, projection]
    return 0.25 * 6 / len(on) * sum(torch.outer(a[:, r], b[r]) for r in on)


def merged_features(backbone, images, adapters, weights):
    """timm's own forward pass, with the weighted deltas added to its weights."""
    vit = copy.deepcopy(backbone.vit)
    for adapter, weight in zip(adapters, weights, strict=True):
        for index, block in enumerate(vit.blocks[-2:]):
            q, k, v, out = (weight * weight_delta(adapter, index, p) for p in range(4))
            block.attn.qkv.weight += torch.cat([q, k, v])
            block.attn.proj.weight += out
    return vit((images - backbone.mean) / backbone.std)


@pytest.fixture
def images():
    return torch.rand(3, 3, SIDE, SIDE, generator=torch.Generator().manual_seed(0))


def test_the_mask_is_hard_and_keeps_the_best_ranks_on():
    scores = torch.tensor([[0.5, -1, 2, 0.1, 0, -3], [-0.5, -1, -2, -0.1, -4, -3]])
    assert rank_mask(scores, SETTINGS).tolist() == [[1, 0, 1, 1, 0, 0], [1, 0, 0, 1, 0, 0]]


def test_the_mask_passes_on_the_gradient_of_the_sigmoid():
    scores = torch.tensor([0.0, 2 * math.log(3)], requires_grad=True)
    rank_mask(scores, AdapterSettings(min_rank=1, temperature=2.0)).sum().backward()
    assert scores.grad.tolist() == pytest.approx([0.5 * 0.5 / 2, 0.75 * 0.25 / 2])


def test_the_sparsity_loss():
    scores = torch.tensor([0.0, math.log(3)])
    loss = sparsity_loss(scores, AdapterSettings(sparsity=0.2, temperature=5.0))
    assert float(loss) == pytest.approx(0.2 * (0.5 + 0.75) / 2)


def test_a_new_adapter_changes_nothing(backbone, images):
    adapter = new_adapter(backbone.shape, SETTINGS, torch.Generator().manual_seed(0))
    frozen = backbone.encode(images)
    assert_close(
        backbone.top(frozen.tokens, adapter_deltas(adapter, SETTINGS)), frozen.final[:, :24]
    )


def test_an_adapter_equals_its_delta_merged_into_the_weights(backbone, images):
    adapter, frozen = random_adapter(backbone, 1), backbone.encode(images)
    features = backbone.top(frozen.tokens, adapter_deltas(adapter, SETTINGS))
    assert_close(features, merged_features(backbone, images, [adapter], [1]))
    assert (features - frozen.final[:, :24]).abs().max() > 0.1


def test_one_hot_routing_equals_that_adapter_alone(backbone, images):
    adapters = [random_adapter(backbone, seed) for seed in range(3)]
    tokens = backbone.encode(images).tokens
    mixed = backbone.top(tokens, AdapterBank(adapters, SETTINGS).mix(torch.eye(3)))
    for site, adapter in enumerate(adapters):
        assert_close(mixed[site], backbone.top(tokens, adapter_deltas(adapter, SETTINGS))[site])


def test_each_image_gets_its_own_mixture_of_deltas(backbone, images):
    adapters = [random_adapter(backbone, seed) for seed in range(2)]
    weights = torch.tensor([[0.2, 0.8], [0.5, 0.5], [0.9, 0.1]])
    mixed = backbone.top(
        backbone.encode(images).tokens, AdapterBank(adapters, SETTINGS).mix(weights)
    )
    for index, row in enumerate(weights):
        assert_close(mixed[index], merged_features(backbone, images, adapters, row)[index])


def test_permuting_ranks_changes_nothing(backbone, images):
    adapter, order = random_adapter(backbone, 0), [3, 0, 5, 1, 4, 2]
    permuted = {
        "A": adapter["A"][..., order],
        "B": adapter["B"][:, :, order],
        "scores": adapter["scores"][..., order],
    }
    tokens = backbone.encode(images).tokens
    assert_close(*(backbone.top(tokens, adapter_deltas(a, SETTINGS)) for a in (adapter, permuted)))


@pytest.mark.parametrize(
    ("rows", "sets"),
    [
        ([[0, 0.3, 1e-6, 0.7], [1e-7, 1, 0, 0], [0, 0, 0, 1]], 1),
        ([[1, 0, 0, 0], [1e-7, 1, 0, 0], [0, 0, 0, 1]], 3),
    ],
)
def test_only_adapters_with_weight_are_multiplied(backbone, images, rows, sets):
    adapters, weights = [random_adapter(backbone, seed) for seed in range(4)], torch.tensor(rows)
    deltas = AdapterBank(adapters, SETTINGS).mix(weights)
    ranks, stack = deltas[0].qkv.ranks, deltas[0].qkv.stack
    assert len(ranks) == sets
    assert ranks.shape[1] < 0.6 * len(stack.down)
    mixed = backbone.top(backbone.encode(images).tokens, deltas)
    for index, row in enumerate(weights):
        plain = merged_features(backbone, images, adapters, row)[index]
        assert_close(mixed[index], plain, atol=1e-4, rtol=0)


def test_a_style_that_is_not_asked_for_cannot_be_taken_for_one(backbone, images):
    whole, some = backbone.encode(images), backbone.encode(images, styled={2})
    assert torch.equal(some.style[:, 1], whole.style[:, 1])
    assert some.style[:, 0].isnan().all()
    assert torch.equal(some.final, whole.final)


@pytest.mark.parametrize(("blocks", "passed"), [(0, 1), (2, 2)])
def test_a_pass_that_stops_early_agrees_with_the_whole_one(backbone, images, blocks, passed):
    whole, short = backbone.encode(images), backbone.encode(images, blocks)
    assert torch.equal(short.tokens, whole.tokens)
    assert torch.equal(short.style, whole.style[:, :passed])
    assert short.final.shape == (3, 0)
