"""Build a timm ViT from a checkpoint, under timm's key names or under transformers'."""

from functools import partial
from typing import Any

import timm
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from timm.layers import Attention, resample_abs_pos_embed
from timm.models.vision_transformer import VisionTransformer, checkpoint_filter_fn
from torch import nn

from fedsim.config import BackboneSettings, VolumeSettings
from fedsim.errors import InputError
from fedsim.model.backbone import Backbone, Pretrained
from fedsim.model.weights import Checkpoint, find_checkpoint, not_a_vit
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
    from_timm = "architecture" in checkpoint.config
    try:
        # On the meta device no weight has a value, so none can stay random.
        with torch.device("meta"):
            vit = (_timm_vit if from_timm else _transformers_vit)(checkpoint, image_size)
        _check_fit(vit, settings, image_size)
        stored = load_file(checkpoint.weights)
        state = {k.removeprefix("vit.").removeprefix("dinov2."): v for k, v in stored.items()}
        state = {k: v.float() for k, v in state.items() if not k.startswith(_UNUSED)}
        state = state if from_timm else _convert(state)
        prefix = 0 if vit.no_embed_class else vit.num_prefix_tokens
        positions = state["pos_embed"][0, prefix:]
        if from_timm:
            state = checkpoint_filter_fn(state, vit)
        else:
            # Without antialiasing, as transformers resizes positions.
            grid = list(vit.patch_embed.grid_size)
            state["pos_embed"] = resample_abs_pos_embed(state["pos_embed"], grid, antialias=False)
        vit.load_state_dict(state, assign=True)
        if from_timm:
            colours = vit.pretrained_cfg | checkpoint.config.get("pretrained_cfg", {})
            mean, std = colours["mean"], colours["std"]
        else:
            mean, std = checkpoint.processor["image_mean"], checkpoint.processor["image_std"]
    except (SafetensorError, RuntimeError, KeyError, TypeError) as error:
        cause = " ".join(str(error).split())[:200]
        raise InputError(
            f"The files of the backbone '{settings.name}' are damaged or do not belong together "
            f"({cause}). Download them again."
        ) from error
    top_blocks = settings.top_blocks or max(1, len(vit.blocks) // 3)
    pretrained = Pretrained(vit, mean, std, positions, checkpoint.fingerprint())
    return Backbone(pretrained, top_blocks, volume, settings.precision)


def _timm_vit(checkpoint: Checkpoint, image_size: int) -> VisionTransformer:
    name = checkpoint.config["architecture"]
    if not timm.models.is_model_in_modules(name, ["vision_transformer", "deit"]):
        raise not_a_vit(checkpoint.name)
    options = checkpoint.config.get("model_args", {}) | {"img_size": image_size, "num_classes": 0}
    vit = timm.create_model(name, pretrained=False, **options)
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
        attention = getattr(block, "attn", None)
        if not isinstance(attention, Attention) or attention.attn_dim != vit.embed_dim:
            raise not_a_vit(settings.name)
    patch = vit.patch_embed.patch_size[0]
    if image_size % patch:
        raise InputError(
            f"image.size is {image_size}, but this backbone cuts patches of {patch} pixels. "
            f"Use a multiple, such as --set image.size={-(-image_size // patch) * patch}."
        )
    if (settings.top_blocks or 0) > len(vit.blocks):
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
