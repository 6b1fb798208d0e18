import pytest
import torch
from torch.testing import assert_close

from fedsim.adapters.rank_masked import AdapterBank, adapter_deltas
from fedsim.backbone.loading import load_backbone
from fedsim.settings.sections import BackboneSettings, VolumeSettings
from tests.fedsim.adapters.test_adapter import SETTINGS, random_adapter
from tests.helpers import SIDE


@pytest.fixture
def load(tiny_weights):
    def make(embedding, size=(SIDE, SIDE, 6), patch=(4, 4, 2)):
        volume = VolumeSettings(size=size, patch=patch, embedding=embedding)
        return load_backbone(BackboneSettings(name=str(tiny_weights), top_blocks=2), SIDE, volume)

    return make


def volumes(slices=6):
    return torch.rand(2, 1, slices, SIDE, SIDE, generator=torch.Generator().manual_seed(0))


def as_image(slab):
    return slab.mean(2).expand(-1, 3, -1, -1)


def test_one_inflated_slab_equals_the_2d_model_on_its_mean(load):
    backbone, slab = load("inflated", size=(SIDE, SIDE, 2)), volumes(2)
    deep, flat = (backbone.encode(x)._replace(pixels=None) for x in (slab, as_image(slab)))
    assert_close(deep, flat, atol=1e-4, rtol=1e-4)


def test_slices_pool_the_2d_model_over_the_slabs(load):
    backbone = load("slices")
    deltas = adapter_deltas(random_adapter(backbone, 0), SETTINGS)
    slabs = [backbone.encode(as_image(slab)) for slab in volumes().split(2, dim=2)]
    whole, close = backbone.encode(volumes()), {"atol": 1e-4, "rtol": 1e-4}
    assert_close(whole.final, sum(slab.final for slab in slabs) / 3, **close)
    adapted = sum(backbone.top(slab.tokens, deltas) for slab in slabs) / 3
    assert_close(backbone.top(whole.tokens, deltas), adapted, **close)


@pytest.mark.parametrize("embedding", ["inflated", "slices"])
def test_each_volume_is_routed_as_a_whole(load, embedding):
    backbone = load(embedding)
    adapters = [random_adapter(backbone, seed) for seed in range(2)]
    tokens = backbone.encode(volumes()).tokens
    mixed = backbone.top(tokens, AdapterBank(adapters, SETTINGS).mix(torch.eye(2)))
    for site, adapter in enumerate(adapters):
        assert_close(mixed[site], backbone.top(tokens, adapter_deltas(adapter, SETTINGS))[site])


def test_the_random_start_is_the_same_at_every_site(load):
    first = load("random").encode(volumes()).final
    torch.manual_seed(7)
    assert torch.equal(load("random").encode(volumes()).final, first)
    assert not torch.allclose(load("inflated").encode(volumes()).final, first, atol=0.01)


def test_the_papers_volumes_give_196_tokens(load):
    frozen = load("inflated", (112, 56, 32), (16, 8, 8)).encode(torch.rand(1, 1, 32, 56, 112))
    assert frozen.tokens.shape == (1, 1, 1 + 196, 24)
