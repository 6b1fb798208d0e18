"""Where a CNN puts each delta, against timm's own blocks."""

import pytest
import torch
from torch.nn.functional import conv2d
from torch.testing import assert_close

from fedsim.backbone import BlockDelta
from fedsim.errors import InputError
from tests.fedsim.backbone.families import CLOSE, WIDTH, draw, images, load, normalised, save

D, NOTHING, IMAGES = WIDTH, BlockDelta(), images(64)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("resnet")


@pytest.fixture(scope="module")
def theirs(folder):
    return save(folder, "resnet")


@pytest.fixture(scope="module")
def ours(folder, theirs):
    return load(folder, 64)


@pytest.fixture(scope="module")
def stages(theirs):
    """The feature map after the stem and after each stage."""
    return theirs.forward_intermediates(normalised(IMAGES, **theirs.pretrained_cfg))[1]


def test_adapters_are_convolutions_around_timms_blocks(ours, theirs, stages):
    weights = [draw(n * D, D, seed=seed) / 10 for seed, n in enumerate((3, 1, 1))]
    qkv, proj, mlp = (lambda x, own=own: x @ own.T for own in weights)
    keep, tokens = torch.tensor([0.0, 1.5]), ours.encode(IMAGES).tokens
    x = theirs.layer4[0](stages[3])
    q, k, v = conv2d(x, weights[0][..., None, None]).chunk(3, 1)
    unit = x.square().mean((1, 2, 3), keepdim=True).sqrt()
    y = theirs.layer4[1](x + k) * (1 + q / unit) + v + conv2d(x, weights[2][..., None, None])
    y = y + conv2d(y, weights[1][..., None, None])
    steered = BlockDelta(qkv, proj, mlp=mlp)
    assert_close(ours.top(tokens, [steered]), y.mean((2, 3)), **CLOSE)
    z = y + keep.view(2, 1, 1, 1) * (theirs.layer4[2](y) - y)
    deltas = [steered, BlockDelta(keep=keep)]
    assert_close(ours.top(tokens, deltas), z.mean((2, 3)), **CLOSE)
    energy = z.square().sum(1).flatten(1)
    assert_close(ours.attention(tokens, deltas), energy / energy.sum(1, keepdim=True), **CLOSE)


def test_a_narrow_blocks_style_is_filled_with_zeros(ours, stages):
    style, own = ours.encode(IMAGES).style[:, 1].view(2, 2, D), stages[2]
    expected = torch.stack([own.mean((2, 3)), own.std((2, 3), correction=0)], 1)
    assert_close(style[..., :8], expected, **CLOSE)
    assert not style[..., 8:].any()


def test_only_the_kept_patches_are_pooled(ours, stages):
    thinned = ours.thinned(ours.encode(IMAGES), 0.5, torch.Generator().manual_seed(0)).tokens
    kept = stages[4].flatten(2).mT[thinned[:, 0, :, -1].bool()].view(2, 2, D)
    assert_close(ours.top(thinned, [NOTHING] * 2), kept.mean(1), **CLOSE)


@pytest.mark.parametrize(
    ("delta", "message"),
    [
        (BlockDelta(prompts=draw(2, 1, D)), "no attention. Choose another method"),
        (BlockDelta(prefix=draw(2, 2, 1, D)), "no attention. Choose another method"),
        (BlockDelta(bias=draw(2, 4, 4)), "attention_bias.enabled=false"),
        (BlockDelta(weights={"attn.qkv.weight": draw(3 * D, D)}), "does not have"),
    ],
)
def test_a_delta_that_it_has_no_place_for_is_refused(ours, delta, message):
    with pytest.raises(InputError, match=message):
        ours.top(ours.encode(IMAGES).tokens, [NOTHING, delta])


@pytest.mark.usefixtures("theirs")
def test_settings_that_it_cannot_meet_are_refused(folder):
    with pytest.raises(InputError, match="only the last 2"):
        load(folder, top_blocks=3)
    with pytest.raises(InputError, match=r"image\.size=224"):
        load(folder, 16)
