"""The top is a plain function of tokens and adapters."""

import copy
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch
from timm.layers import Attention
from torch.testing import assert_close

from fedsim.adapters.rank_masked import AdapterSettings, adapter_deltas, new_adapter
from fedsim.backbone import blocks
from fedsim.backbone.blocks import BlockDelta
from fedsim.backbone.loading import load_backbone
from fedsim.errors import InputError
from fedsim.settings.sections import BackboneSettings, VolumeSettings
from tests.fedsim.backbone.test_checkpoints import CLOSE, IMAGES, VIT, WIDTH, save_timm, scrambled
from tests.helpers import SIDE

SETTINGS = AdapterSettings()


def draw(*size, seed=0):
    return torch.randn(size, generator=torch.Generator().manual_seed(seed))


def adapter_for(backbone, seed=0):
    adapter = new_adapter(backbone.shape, SETTINGS, torch.Generator().manual_seed(seed))
    return adapter | {"A": draw(*adapter["A"].shape, seed=seed)}


def steered(backbone, tokens, adapter):
    deltas = adapter_deltas(adapter, SETTINGS)
    if "bias" in adapter:
        deltas = [delta._replace(bias=adapter["bias"][None]) for delta in deltas]
    return backbone.top(tokens, deltas)


def load(folder):
    return load_backbone(BackboneSettings(name=str(folder), top_blocks=2), SIDE, VolumeSettings())


@pytest.fixture(params=[0, 1000], ids=["without-keys", "with-keys"])
def _either_way(request, monkeypatch):
    monkeypatch.setattr(blocks, "_NARROW", request.param)


@pytest.fixture
def tokens(backbone):
    return backbone.encode(IMAGES).tokens


@pytest.mark.usefixtures("_either_way")
@pytest.mark.parametrize(
    ("name", "arguments", "gated"),
    [
        (VIT, {}, False),
        (VIT, {}, True),
        (VIT, {"qk_norm": True, "init_values": 0.5}, False),
        (VIT, {"scale_attn_norm": True, "scale_mlp_norm": True, "qkv_bias": False}, False),
        ("vit_base_patch16_rpn_224", {}, False),
        ("vit_base_patch16_siglip_224", {}, False),
        ("deit_tiny_distilled_patch16_224", {}, False),
        ("aimv2_large_patch14_224", {}, False),
    ],
)
def test_it_is_timms_own_top_with_the_deltas_merged_into_the_weights(
    tmp_path, name, arguments, gated
):
    save_timm(tmp_path, name, **arguments | {"depth": 3})
    backbone = load(tmp_path)
    for block in backbone.vit.blocks if gated else ():
        block.attn = scrambled(Attention(WIDTH, 2, gated=True))
    tokens, count = backbone.encode(IMAGES).tokens, backbone.shape.tokens
    bias = draw(len(tokens), count, count)
    deltas = [d._replace(bias=bias) for d in adapter_deltas(adapter_for(backbone), SETTINGS)]

    vit, x, weights = copy.deepcopy(backbone.vit), tokens[:, 0], []
    vit.blocks[-1].attn.fused_attn = False
    vit.blocks[-1].attn.attn_drop.register_forward_hook(lambda *call: weights.append(call[2]))
    for block, delta in zip(vit.blocks[-2:], deltas, strict=True):
        block.attn.qkv.weight += delta.qkv.up @ delta.qkv.down
        block.attn.proj.weight += delta.proj.up @ delta.proj.down
        x = block(x, attn_mask=bias[:, None])
    x, first = vit.norm(x), vit.num_prefix_tokens
    rows = slice(1) if vit.global_pool == "token" else slice(first, None)
    looks = weights[0][:, :, rows, first:].mean((1, 2))

    assert_close(backbone.top(tokens, deltas), vit.forward_head(x, pre_logits=True), **CLOSE)
    assert_close(backbone.top_patches(tokens, deltas), x[:, first:], **CLOSE)
    assert_close(backbone.attention(tokens, deltas), looks / looks.sum(1, keepdim=True), **CLOSE)


def test_a_block_of_another_layout_is_refused(tmp_path):
    save_timm(tmp_path, "vit_small_patch16_18x2_224")
    with pytest.raises(InputError, match="not one attention and one MLP"):
        load(tmp_path)


def test_it_compiles_as_one_graph_with_the_same_features_and_gradients(backbone, tokens):
    adapter = adapter_for(backbone) | {"bias": draw(*[backbone.shape.tokens] * 2)}
    trained = [tensor.requires_grad_() for tensor in adapter.values()]

    def outcome(function):
        features = function(backbone, tokens, adapter)
        return features, torch.autograd.grad(features[:, 0].sum(), trained)

    assert_close(outcome(torch.compile(steered, fullgraph=True, backend="eager")), outcome(steered))


@pytest.mark.usefixtures("_either_way")
def test_it_exports_with_the_adapter_as_an_input_and_for_any_batch(backbone, tokens):
    class Top(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.backbone = backbone

        def forward(self, tokens, adapter):
            return steered(self.backbone, tokens, adapter)

    adapter, other = adapter_for(backbone), adapter_for(backbone, seed=1)
    sizes = ({0: torch.export.Dim.DYNAMIC}, dict.fromkeys(adapter))
    exported = torch.export.export(Top(), (tokens, adapter), dynamic_shapes=sizes).module()
    more = draw(5, *tokens.shape[1:])
    assert_close(exported(more, other), steered(backbone, more, other))


def test_prompts_pass_as_further_tokens_and_get_their_gradient(backbone, tokens):
    prompts = draw(3, WIDTH).requires_grad_()
    prompted = torch.cat([tokens, prompts.expand(len(tokens), 1, -1, -1)], dim=2)
    ours = backbone.top(prompted, [BlockDelta()] * 2)
    theirs = backbone.vit.norm(backbone.vit.blocks[-2:](prompted[:, 0]))[:, 0]
    found, expected = (torch.autograd.grad(each[:, 0].sum(), prompts)[0] for each in (ours, theirs))
    assert expected.any()
    assert_close((ours, found), (theirs, expected))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_each_case_gets_a_gradient_of_its_own_in_one_pass(backbone, tokens):
    adapter = adapter_for(backbone)

    def loss(adapter, case):
        return steered(backbone, case[None], adapter)[0, 0]

    each = torch.func.vmap(torch.func.grad(loss), in_dims=(None, 0))(adapter, tokens)
    trained = [tensor.requires_grad_() for tensor in adapter.values()]
    for index, case in enumerate(tokens):
        alone = torch.autograd.grad(loss(adapter, case), trained)
        assert_close([gradient[index] for gradient in each.values()], list(alone), **CLOSE)


def test_two_threads_with_their_own_adapters_do_not_mix(backbone, tokens):
    adapters, meeting = [adapter_for(backbone, seed) for seed in (1, 2)], Barrier(2, timeout=60)

    def run(adapter):
        first, last = adapter_deltas(adapter, SETTINGS)

        def waiting(x):
            meeting.wait()  # Both passes are now under way.
            return first.qkv(x)

        return backbone.top(tokens, [first._replace(qkv=waiting), last])

    with ThreadPoolExecutor(2) as threads:
        together = list(threads.map(run, adapters))
    assert not torch.allclose(*together)
    assert_close(together, [steered(backbone, tokens, each) for each in adapters], atol=0, rtol=0)


def test_training_in_bfloat16_follows_the_gradients_of_float32(tiny_weights):
    def slopes(precision):
        settings = BackboneSettings(name=str(tiny_weights), top_blocks=2, precision=precision)
        backbone, draws = load_backbone(settings, SIDE, VolumeSettings()), torch.Generator()
        tokens = torch.randn(4, 1, 17, 24, generator=draws.manual_seed(0)).requires_grad_()
        bias = torch.randn(4, 17, 17, generator=draws).requires_grad_()
        features = backbone.top(tokens, [BlockDelta(bias=bias)] * 2)
        return torch.autograd.grad(features[:, 0].sum(), [tokens, bias])

    for rough, exact in zip(slopes("bfloat16"), slopes("float32"), strict=True):
        assert (rough - exact).norm() < 0.05 * exact.norm()
