"""Build a timm ViT from a checkpoint, under timm's key names or under transformers'."""

import math
import operator
from functools import partial
from typing import Any

import timm
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from timm.layers import Attention, resample_abs_pos_embed
from timm.models import vision_transformer
from timm.models.vision_transformer import (
    Block,
    ResPostBlock,
    VisionTransformer,
    checkpoint_filter_fn,
)
from torch import nn

from fedsim.backbone.vit import Backbone, Pretrained
from fedsim.backbone.weights import Checkpoint, find_checkpoint, normalisation, not_a_vit
from fedsim.errors import InputError
from fedsim.fingerprints import fingerprint
from fedsim.settings.sections import BackboneSettings, VolumeSettings
from fedsim.tensors import Tensors

# Parts of transformers' key names for ViT and DINOv2, and timm's for the same; applied in order.
_RENAMES = {
    "embeddings.patch_embeddings.projection": "patch_embed.proj",
    "embeddings.position_embeddings": "pos_embed",
    "embeddings.cls_token": "cls_token",
    "encoder.layer": "blocks",
    "attention.output.dense": "attn.proj",
    "attention.attention": "attn",
    "intermediate.dense": "mlp.fc1",
    "output.dense": "mlp.fc2",
    "layernorm_before": "norm1",
    "layernorm_after": "norm2",
    "layernorm": "norm",
    "layer_scale1.lambda1": "ls1.gamma",
    "layer_scale2.lambda1": "ls2.gamma",
}
_UNUSED = ("classifier.", "pooler.", "embeddings.mask_token", "head.", "head_dist.")


def load_backbone(settings: BackboneSettings, image_size: int, volume: VolumeSettings) -> Backbone:
    """The pretrained ViT for square images of `image_size` pixels. Every weight must be there."""
    checkpoint = find_checkpoint(settings.name)
    try:
        pretrained = _pretrained(checkpoint, settings, image_size)
    except (SafetensorError, RuntimeError, LookupError, TypeError, ValueError) as error:
        cause = " ".join(str(error).split())[:200]
        raise InputError(
            f"The files of the backbone '{settings.name}' are damaged or do not belong together "
            f"({cause}). Download them again."
        ) from error
    depth = len(pretrained.vit.blocks)
    given = settings.top_blocks or max(1, depth // 3)
    top_blocks = depth if given == "all" else given
    return Backbone(pretrained, top_blocks, volume, settings.precision)


def _pretrained(checkpoint: Checkpoint, settings: BackboneSettings, image_size: int) -> Pretrained:
    """Version 2 follows the checkpoint's own library. Only where that departs from version 1 does
    the fingerprint differ, so that the same features always have the same one."""
    faithful = settings.version > 1
    # On the meta device no weight has a value, so none can stay random.
    with torch.device("meta"):
        vit = (_timm_vit if checkpoint.from_timm else _transformers_vit)(checkpoint, image_size)
    _check_fit(vit, settings, image_size)
    embedding = vit.patch_embed  # `Backbone` shrinks an image to whole patches.
    embedding.img_size = tuple(map(operator.mul, embedding.grid_size, embedding.patch_size))
    stored = load_file(checkpoint.weights)
    state = {k.removeprefix("vit.").removeprefix("dinov2."): v for k, v in stored.items()}
    state = {k: v.float() for k, v in state.items() if not k.startswith(_UNUSED)}
    state = state if checkpoint.from_timm else _convert(state)
    resizing = _resizing(checkpoint) if faithful else {}
    vit.load_state_dict(_resized(state, vit, checkpoint, resizing), assign=True)

    positions = torch.zeros(1, vit.embed_dim)
    if vit.pos_embed is not None:
        positions = state["pos_embed"][0, 0 if vit.no_embed_class else vit.num_prefix_tokens :]
    colours, first = (normalisation(checkpoint, vit, version) for version in (settings.version, 1))
    own_head = faithful and not _pools_plainly(vit)
    normed = faithful and not isinstance(vit.patch_embed.norm, nn.Identity)
    digest = checkpoint.fingerprint()
    if own_head or normed or resizing or colours != first:
        digest = fingerprint(digest, settings.version)
    patch_norm = vit.patch_embed.norm if normed else None
    return Pretrained(vit, *colours, positions, digest, own_head, patch_norm)


def _pools_plainly(vit: VisionTransformer) -> bool:
    """Whether its feature is the class token as it is, or the mean of the patches."""
    if vit.global_pool == "token":
        return isinstance(vit.fc_norm, nn.Identity) and not hasattr(vit, "dist_token")
    return not vit.global_pool or (vit.global_pool == "avg" and not vit.pool_include_prefix)


def _resizing(checkpoint: Checkpoint) -> dict[str, Any]:
    """For the families whose positions timm resizes in a way of their own."""
    name = checkpoint.config.get("architecture", "")
    plain = {"interpolation": "bilinear", "antialias": False}
    if "radio" in name:
        corners = any(part in name for part in vision_transformer._RADIO_ALIGN_CORNERS)
        return plain | {"align_corners": corners}
    return plain if "flexi" in name else {}


def _resized(
    state: Tensors, vit: VisionTransformer, checkpoint: Checkpoint, options: dict[str, Any]
) -> Tensors:
    if checkpoint.from_timm:
        return checkpoint_filter_fn(state, vit, **options)
    # Without antialiasing, as transformers resizes positions.
    grid = list(vit.patch_embed.grid_size)
    return state | {"pos_embed": resample_abs_pos_embed(state["pos_embed"], grid, antialias=False)}


def _timm_vit(checkpoint: Checkpoint, image_size: int) -> VisionTransformer:
    name = checkpoint.config["architecture"]
    if not timm.models.is_model_in_modules(name, ["vision_transformer", "deit"]):
        raise not_a_vit(checkpoint.name)
    channels = {"in_chans": checkpoint.timm_input.get("input_size", [3])[0]}
    ours = {"img_size": image_size, "num_classes": 0, "pretrained": False, "checkpoint_path": None}
    vit = timm.create_model(name, **channels | checkpoint.config.get("model_args", {}) | ours)
    if not isinstance(vit, VisionTransformer):
        raise not_a_vit(checkpoint.name)
    return vit


def _transformers_vit(checkpoint: Checkpoint, image_size: int) -> VisionTransformer:
    config = checkpoint.config
    if config.get("use_swiglu_ffn") or config["hidden_act"] != "gelu":
        raise not_a_vit(checkpoint.name)
    norm: Any = partial(nn.LayerNorm, eps=config["layer_norm_eps"])
    return VisionTransformer(
        img_size=image_size,
        patch_size=config["patch_size"],
        in_chans=config.get("num_channels", 3),
        num_classes=0,
        embed_dim=config["hidden_size"],
        depth=config["num_hidden_layers"],
        num_heads=config["num_attention_heads"],
        mlp_ratio=config.get("mlp_ratio") or config["intermediate_size"] / config["hidden_size"],
        qkv_bias=config.get("qkv_bias", True),
        init_values=config.get("layerscale_value"),
        norm_layer=norm,
    )


def _check_fit(vit: VisionTransformer, settings: BackboneSettings, image_size: int) -> None:
    for block in vit.blocks:
        # The top is computed from a block's sublayers, so only these layouts will do.
        attention = block.attn if type(block) in (Block, ResPostBlock) else None
        if not isinstance(attention, Attention) or attention.attn_dim != vit.embed_dim:
            raise not_a_vit(settings.name)
    if (channels := vit.patch_embed.proj.in_channels) not in (1, 3):
        raise InputError(
            f"The backbone '{settings.name}' reads {channels} channels, and images have one or "
            "three. Set backbone.name to a ViT for grey or RGB images."
        )
    patch = math.lcm(*vit.patch_embed.patch_size)
    if image_size < patch:
        raise InputError(
            f"image.size is {image_size}, but this backbone cuts patches of {patch} pixels. "
            f"Use a multiple, such as --set image.size={12 * patch}."
        )
    if isinstance(settings.top_blocks, int) and settings.top_blocks > len(vit.blocks):
        raise InputError(
            f"backbone.top_blocks is {settings.top_blocks}, but this backbone has only "
            f"{len(vit.blocks)} blocks. Lower it."
        )


def _convert(stored: Tensors) -> Tensors:
    state = {}
    for key, tensor in stored.items():
        for theirs, ours in _RENAMES.items():
            key = key.replace(theirs, ours)
        state[key] = tensor
    for key in [key for key in state if ".query." in key]:
        parts = [state.pop(key.replace("query", part)) for part in ("query", "key", "value")]
        state[key.replace("query", "qkv")] = torch.cat(parts)
    return state
