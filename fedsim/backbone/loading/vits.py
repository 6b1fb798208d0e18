"""Make a backbone of a ViT that has its weights."""

from typing import Any

import torch
from timm.layers import Attention, AttentionRope
from timm.models import beit, eva
from timm.models.vision_transformer import Block, ResPostBlock
from torch import nn
from torch.nn.functional import pad

from fedsim.backbone.loading.built import Built
from fedsim.backbone.loading.colours import normalisation
from fedsim.backbone.loading.files import Checkpoint, unsupported
from fedsim.backbone.vit import Pretrained, VitBackbone
from fedsim.errors import InputError
from fedsim.fingerprints import fingerprint
from fedsim.settings.sections import BackboneSettings, VolumeSettings

# The top is computed from a block's sublayers, so only these layouts will do.
_BLOCKS = (Block, ResPostBlock, eva.EvaBlock, eva.EvaBlockPostNorm, beit.Block)
_ATTENTIONS = (Attention, AttentionRope, eva.EvaAttention, beit.Attention)


def vit_backbone(
    checkpoint: Checkpoint, built: Built, settings: BackboneSettings, volume: VolumeSettings
) -> VitBackbone:
    """Version 2 follows the checkpoint's own library. Only where that departs from version 1 does
    the fingerprint differ, so that the same features always have the same one."""
    vit, faithful = built.network, settings.version > 1
    for block in vit.blocks:
        if type(block) not in _BLOCKS or not isinstance(block.attn, _ATTENTIONS):
            raise unsupported(settings.name, "its blocks are not one attention and one MLP")
        _fuse(block.attn)
        if block.attn.qkv.out_features != 3 * vit.embed_dim:
            raise unsupported(settings.name, "its attention has another width than its tokens")
    depth = len(vit.blocks)
    given = settings.top_blocks or max(1, depth // 3)
    if (top_blocks := depth if given == "all" else given) > depth:
        raise InputError(
            f"backbone.top_blocks is {given}, but this backbone has only {depth} blocks. Lower it."
        )

    positions = torch.zeros(1, vit.embed_dim)
    if vit.pos_embed is not None:
        stored = vit.pos_embed if built.positions is None else built.positions
        positions = stored[0, 0 if getattr(vit, "no_embed_class", 0) else vit.num_prefix_tokens :]
    colours, first = (
        normalisation(checkpoint, vit, built.channels, version) for version in (settings.version, 1)
    )
    own_head = faithful and not _pools_plainly(vit)
    norm = getattr(vit.patch_embed, "norm", nn.Identity())
    patch_norm = norm if faithful and not isinstance(norm, nn.Identity) else None
    digest = checkpoint.fingerprint()
    if own_head or patch_norm or built.resized_otherwise or colours != first:
        digest = fingerprint(digest, settings.version)
    is_relative = _tabulate_angles(vit) or _tabulate_offsets(vit)
    pretrained = Pretrained(vit, colours, positions, digest, own_head, patch_norm, is_relative)
    return VitBackbone(pretrained, top_blocks, volume, settings.precision)


def _pools_plainly(vit: Any) -> bool:
    """Whether its feature is the class token as it is, or the mean of the patches."""
    if vit.global_pool == "token":
        return isinstance(vit.fc_norm, nn.Identity) and not hasattr(vit, "dist_token")
    with_prefix = getattr(vit, "pool_include_prefix", False)
    return not vit.global_pool or (vit.global_pool == "avg" and not with_prefix)


def _fuse(layer: Any) -> None:
    """Give it the parts of timm's plain `Attention`, above all one projection with one bias."""
    if layer.qkv is None:
        parts = [layer.q_proj, layer.k_proj, layer.v_proj]
        layer.qkv = nn.Linear(
            parts[0].in_features, sum(p.out_features for p in parts), device="meta"
        )
        layer.qkv.weight = nn.Parameter(torch.cat([part.weight for part in parts]))
        biases = [torch.zeros(p.out_features) if p.bias is None else p.bias for p in parts]
        layer.qkv.bias = nn.Parameter(torch.cat(biases))
        layer.q_proj = layer.k_proj = layer.v_proj = None
    elif getattr(layer, "q_bias", None) is not None:
        layer.qkv.bias = nn.Parameter(torch.cat([layer.q_bias, layer.k_bias, layer.v_bias]))
        layer.q_bias = layer.k_bias = layer.v_bias = None
    if isinstance(layer, beit.Attention):
        layer.q_norm = layer.k_norm = layer.norm = nn.Identity()
        vars(layer)["head_dim"] = layer.proj.in_features // layer.num_heads


def _tabulate_angles(vit: Any) -> bool:
    """Each row is the sines and then the cosines. Only patches are turned."""
    if getattr(vit, "rope", None) is None:
        return False
    grid = vit.patch_embed.grid_size
    blank = torch.zeros(1, *grid, vit.embed_dim)
    _, angles = vit._pos_embed(blank if vit.dynamic_img_size else blank.flatten(1, 2))
    for index, block in enumerate(vit.blocks):
        own = angles[index] if vit.rope_mixed else angles
        sines, cosines = own.reshape(-1, *own.shape[-2:]).chunk(2, dim=2)
        others = 0, 0, vit.num_prefix_tokens, 1
        table = torch.cat([pad(sines, others), pad(cosines, others, value=1.0)], dim=2)
        block.attn.register_buffer("angles", table, persistent=False)
    return True


def _tabulate_offsets(vit: Any) -> bool:
    if not isinstance(vit, beit.Beit):
        return False
    shared = [] if vit.rel_pos_bias is None else [vit.rel_pos_bias()]
    blocks: Any = vit.blocks
    for block in blocks:
        own = [block.attn._get_rel_pos_bias()[0]] if block.attn.window_size else []
        if not (parts := shared + own):
            return False
        table = pad(torch.stack(parts).sum(0), (0, 1, 0, 1))
        block.attn.register_buffer("offsets", table, persistent=False)
    return True
