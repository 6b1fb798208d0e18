"""Each kind of delta on each family, against timm's own blocks with further tokens or hooks."""

from copy import deepcopy

import pytest
import torch
from timm.models.beit import Beit
from timm.models.eva import Eva
from torch.nn.functional import pad
from torch.testing import assert_close

from fedsim.adapters.rank_masked import LowRank
from fedsim.backbone import BlockDelta, blocks
from tests.fedsim.backbone.families import (
    CLOSE,
    VITS,
    WIDTH,
    draw,
    images,
    load,
    normalised,
    save,
)

D, NOTHING = WIDTH, BlockDelta()


class Pair:
    """Our backbone, and timm's model of the same weights."""

    def __init__(self, folder, family, top_blocks=2):
        self.model, self.ours = save(folder, family), load(folder, top_blocks=top_blocks)
        self.frozen = self.ours.encode(images())
        self.tokens = self.frozen.tokens

    def block(self, index, x, places=None, mask=None):
        """timm's on sequences of tokens from `places` [n, t]. Further ones have no position."""
        model, t = self.model, self.tokens.shape[2]
        block, first = model.blocks[index], model.num_prefix_tokens
        places = torch.arange(t).expand(len(x), -1) if places is None else places
        more = x.shape[1] - places.shape[1]
        if isinstance(model, Beit):
            offsets = block.attn._get_rel_pos_bias()[0]
            offsets = offsets + model.rel_pos_bias() if model.rel_pos_bias else offsets
            offsets = torch.stack([offsets[:, own][:, :, own] for own in places])
            offsets = pad(offsets, (0, more, 0, more)) + (0 if mask is None else mask)
            block = deepcopy(block)
            block.attn.relative_position_bias_table = None
            return block(x, offsets)
        if not (isinstance(model, Eva) and model.rope):
            return block(x, attn_mask=mask)
        angles = model._pos_embed(model.patch_embed(images()))[1]
        angles = angles[index] if model.rope_mixed else angles[None]
        angles = torch.stack([angles[:, own[first:] - first] for own in places])
        still = torch.tensor([0.0, 1.0]).repeat_interleave(angles.shape[3] // 2)
        angles = torch.cat([angles, still.expand(*angles.shape[:2], more, -1)], dim=2)
        return block(x, rope=angles, attn_mask=mask)

    def pooled(self, x):
        return self.model.forward_head(self.model.norm(x), pre_logits=True)


@pytest.fixture(scope="module", params=VITS)
def vit(request, tmp_path_factory):
    return Pair(tmp_path_factory.mktemp("vit"), request.param)


@pytest.fixture(autouse=True, params=[0, 1000], ids=["without-keys", "with-keys"])
def _either_way(request, monkeypatch):
    monkeypatch.setattr(blocks, "_NARROW", request.param)


def test_fewer_deltas_stop_the_top_early(vit):
    expected = vit.pooled(vit.block(1, vit.tokens[:, 0]))
    assert_close(vit.ours.top(vit.tokens, [NOTHING]), expected, **CLOSE)


def test_prompts_join_before_their_block_and_stay(vit):
    early, late, t = draw(2, 3, D), draw(2, 2, D, seed=1), vit.tokens.shape[2]
    bias = draw(2, t, t)
    deltas = [BlockDelta(prompts=early), BlockDelta(prompts=late, bias=bias)]
    x = vit.block(1, torch.cat([vit.tokens[:, 0], early], 1))
    x = vit.block(2, torch.cat([x, late], 1), mask=pad(bias, (0, 5, 0, 5))[:, None])
    normed = vit.model.norm(x)
    assert_close(vit.ours.top(vit.tokens, deltas), vit.pooled(x[:, :t]), **CLOSE)
    prompts = vit.model.fc_norm(normed[:, t:].mean(1))
    assert_close(vit.ours.top_prompts(vit.tokens, deltas), prompts, **CLOSE)
    patches = normed[:, vit.model.num_prefix_tokens : t]
    assert_close(vit.ours.top_patches(vit.tokens, deltas), patches, **CLOSE)


def test_a_prefix_is_read_as_the_keys_and_values_of_further_tokens_are(vit):
    x, t, deltas = vit.tokens[:, 0], vit.tokens.shape[2], []
    for index in (1, 2):
        further, block = draw(2, 3, D, seed=index), vit.ours.vit.blocks[index]
        read = further if "Post" in type(block).__name__ else block.norm1(further)
        prefix = block.attn.qkv(read).unflatten(2, (3, D))[:, :, 1:].transpose(1, 2)
        deltas.append(BlockDelta(prefix=prefix))
        x = vit.block(index, torch.cat([x, further], 1))[:, :t]
    assert_close(vit.ours.top(vit.tokens, deltas), vit.pooled(x), **CLOSE)


def test_a_branch_beside_the_mlp_reads_what_the_mlp_does(vit):
    weight, x = draw(D, D) / 5, vit.tokens[:, 0]
    for index in (1, 2):
        block, read = vit.model.blocks[index], []
        first = block.mlp if "Post" in type(block).__name__ else block.norm2
        with first.register_forward_pre_hook(lambda _, given, read=read: read.extend(given)):
            x = vit.block(index, x) + (read[0] @ weight).relu()
    deltas = [BlockDelta(mlp=lambda x: (x @ weight).relu())] * 2
    assert_close(vit.ours.top(vit.tokens, deltas), vit.pooled(x), **CLOSE)


def test_a_low_rank_change_is_one_of_timms_weights(vit):
    qkv, proj = (LowRank(draw(2, D, seed=n) / 5, draw(n * D, 2) / 5) for n in (3, 1))
    x, vit = vit.tokens[:, 0], deepcopy(vit)
    for index in (1, 2):
        layer = vit.model.blocks[index].attn
        parts = [layer.qkv] if layer.qkv else [layer.q_proj, layer.k_proj, layer.v_proj]
        changes = [*(qkv.up @ qkv.down).chunk(len(parts)), proj.up @ proj.down]
        for part, change in zip([*parts, layer.proj], changes, strict=True):
            part.weight += change
        x = vit.block(index, x)
    assert_close(vit.ours.top(vit.tokens, [BlockDelta(qkv, proj)] * 2), vit.pooled(x), **CLOSE)


def test_patches_that_are_kept_keep_their_places(vit):
    thinned = vit.ours.thinned(vit.frozen, 0.25, torch.Generator().manual_seed(0)).tokens
    kept, prompts = thinned[:, 0, :, :D], draw(2, 2, D)
    places = torch.cdist(kept, vit.tokens[:, 0]).argmin(2)
    assert vit.ours.patches(thinned).shape == (2, 4, D)
    assert not torch.equal(*places)
    x = vit.block(2, vit.block(1, torch.cat([kept, prompts], 1), places), places)
    found = vit.ours.top(thinned, [BlockDelta(prompts=prompts), NOTHING])
    assert_close(found, vit.pooled(x[:, :-2]), **CLOSE)


@pytest.mark.parametrize("family", ["dinov3", "beit, shared offsets"])
def test_the_heat_map_is_timms_attention(tmp_path, family):
    vit, weights = Pair(tmp_path, family), []
    layer = vit.model.blocks[2].attn
    layer.fused_attn = False
    layer.attn_drop.register_forward_hook(lambda *call: weights.append(call[2]))
    vit.model(normalised(images(), **vit.model.pretrained_cfg))
    looks = weights[0][:, :, 0, vit.model.num_prefix_tokens :].mean(1)
    expected = looks / looks.sum(1, keepdim=True)
    assert_close(vit.ours.attention(vit.tokens, [NOTHING] * 2), expected, **CLOSE)
    with pytest.raises(ValueError, match="each patch's place"):
        vit.ours.top(vit.tokens[:, :, :-1], [NOTHING] * 2)
