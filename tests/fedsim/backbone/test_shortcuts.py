"""Each fast path through the top gives what the plain one does."""

import pytest
import torch
from torch.testing import assert_close

from fedsim.adapters.rank_masked import AdapterBank, AdapterSettings, adapter_deltas, new_adapter
from fedsim.backbone import blocks
from fedsim.backbone import vit as backbone_module
from fedsim.backbone.blocks import BlockDelta, has_shortcut
from fedsim.methods.dk_ddil.loss import AdapterLoss
from fedsim.tensors import section
from tests.fedsim.teaching import everything, make_cases, make_lesson, make_method


@pytest.mark.parametrize("sequences", [1, 2])
@pytest.mark.parametrize("with_qkv_bias", [True, False])
@pytest.mark.parametrize("narrow", [0, 1000])
def test_the_class_token_alone_has_the_features_and_gradients_of_the_whole_block(
    backbone, monkeypatch, sequences, with_qkv_bias, narrow
):
    monkeypatch.setattr(blocks, "_NARROW", narrow)
    torch.manual_seed(0)
    last, shape, settings = backbone.vit.blocks[-1], backbone.shape, AdapterSettings()
    assert has_shortcut(last)
    last.attn.qkv.bias.normal_()
    if not with_qkv_bias:
        last.attn.qkv.bias = None
    tokens = torch.randn(3, sequences, shape.tokens, shape.width)
    adapter = new_adapter(shape, settings, torch.Generator())
    adapter["A"].normal_(std=0.5)
    bias, keep = torch.randn(3, shape.tokens, shape.tokens), torch.tensor([0.0, 1.0, 1.2])
    trained = [each.requires_grad_() for each in (*adapter.values(), bias)]
    aim = torch.randn(3, shape.width)

    def outcome():
        deltas = [d._replace(bias=bias, keep=keep) for d in adapter_deltas(adapter, settings)]
        features = backbone.top(tokens, deltas)
        return features, torch.autograd.grad((features * aim).sum(), trained)

    fast = outcome()
    monkeypatch.setattr(backbone_module, "has_shortcut", lambda _: False)
    assert_close(fast, outcome(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["one mixture for all", "a mixture for each", "any function"])
def test_no_key_need_be_made_under_any_change(backbone, monkeypatch, kind):
    torch.manual_seed(0)
    shape, settings = backbone.shape, AdapterSettings()
    adapters = [new_adapter(shape, settings, torch.Generator().manual_seed(n)) for n in range(3)]
    for adapter in adapters:
        adapter["A"].normal_(std=0.5)
    weights = torch.eye(3) if kind == "a mixture for each" else torch.rand(3, 3)
    deltas = AdapterBank(adapters, settings).mix(weights)
    if kind == "any function":
        deltas = [delta._replace(qkv=delta.qkv.__call__) for delta in deltas]
    tokens = torch.randn(3, 2, shape.tokens, shape.width)
    monkeypatch.setattr(blocks, "_NARROW", 0)
    with torch.no_grad():
        fast = backbone.top(tokens, deltas)
    monkeypatch.setattr(backbone_module, "has_shortcut", lambda _: False)
    assert_close(fast, backbone.top(tokens, deltas), atol=1e-4, rtol=1e-4)


def test_a_block_that_normalises_its_keys_runs_whole(backbone):
    attention = backbone.vit.blocks[-1].attn
    attention.k_norm = torch.nn.LayerNorm(attention.head_dim)
    frozen = everything(make_cases(backbone, 0, [0, 1]))
    features = backbone.top(frozen.tokens, [BlockDelta()] * 2)
    assert_close(features, frozen.final[:, : backbone.shape.width])


def test_an_untrained_adapter_takes_its_prototypes_from_the_cache(backbone, monkeypatch):
    method, cases = make_method(backbone), make_cases(backbone, 0, [0, 1] * 3)
    lesson = make_lesson(backbone, method, cases)
    deltas = adapter_deltas(section("adapter", lesson.received), method.settings.adapter)
    unit = torch.nn.functional.normalize(backbone.top(everything(cases).tokens, deltas))
    monkeypatch.delattr(type(backbone), "top")
    loss = AdapterLoss(method.settings, lesson, (1, 2))
    expected = torch.stack([unit[0::2].mean(0), unit[1::2].mean(0)])
    assert_close(loss.state()["prototypes"], expected)
