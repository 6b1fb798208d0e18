"""The checkpoints of transformers, in timm's blocks. The package itself is not needed."""

from functools import partial
from typing import Any

import torch
from timm.layers import SwiGLUPacked, resample_abs_pos_embed
from timm.models.eva import Eva
from timm.models.vision_transformer import VisionTransformer
from torch import nn

from fedsim.backbone.loading.built import Built, cut_to_patches, fill, in_float32
from fedsim.backbone.loading.files import Checkpoint, unsupported
from fedsim.tensors import Tensors

_PREFIXES = ("vit.", "dinov2.", "dinov2_with_registers.", "vision_model.", "model.")
_UNUSED = (
    *("classifier.", "pooler.", "decoder.", "embeddings.mask_token", "embeddings.position_ids"),
    *("text_model.", "text_projection.", "visual_projection.", "logit_scale"),
)
# Parts of transformers' key names, and timm's for the same; applied in order.
_RENAMES = {
    "embeddings.patch_embeddings.projection": "patch_embed.proj",
    "embeddings.patch_embeddings": "patch_embed.proj",
    "embeddings.patch_embedding": "patch_embed.proj",
    "embeddings.position_embeddings": "pos_embed",
    "embeddings.position_embedding.weight": "pos_embed",
    "embeddings.cls_token": "cls_token",
    "embeddings.class_embedding": "cls_token",
    "embeddings.register_tokens": "reg_token",
    "encoder.": "",
    "layers.": "blocks.",
    "layer.": "blocks.",
    "attention.output.dense": "attn.proj",
    "attention.attention": "attn",
    "attention.": "attn.",
    "self_attn.": "attn.",
    "q_proj": "query",
    "k_proj": "key",
    "v_proj": "value",
    "o_proj": "proj",
    "out_proj": "proj",
    "intermediate.dense": "mlp.fc1",
    "output.dense": "mlp.fc2",
    "weights_in": "fc1",
    "weights_out": "fc2",
    "gate_proj": "fc1_g",
    "down_proj": "fc2",
    "pre_layrnorm": "norm_pre",
    "post_layernorm": "norm",
    "layernorm_before": "norm1",
    "layernorm_after": "norm2",
    "layernorm": "norm",
    "layer_norm": "norm",
    "layer_scale1.lambda1": "ls1.gamma",
    "layer_scale2.lambda1": "ls2.gamma",
}
_ACTIVATIONS = {
    "gelu": None,
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    **{name: name for name in ("quick_gelu", "relu", "silu")},
}
_CLIP = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "patch_size": 32,
    "hidden_act": "quick_gelu",
    "layer_norm_eps": 1e-5,
}
"""What a CLIP's file may leave out."""


def from_transformers(checkpoint: Checkpoint, image_size: int, _version: int) -> Built:
    config, kind = checkpoint.config, checkpoint.config["model_type"]
    if is_clip := kind.startswith("clip"):
        config = _CLIP | config.get("vision_config", config)
    if kind == "dinov3_vit":
        return _dinov3(checkpoint, image_size)
    if config["hidden_act"] not in _ACTIVATIONS:
        raise unsupported(checkpoint.name, f"its activation is {config['hidden_act']}")
    has_registers = kind == "dinov2_with_registers"
    arguments: dict[str, Any] = _sizes(config, image_size) | {
        "qkv_bias": config.get("qkv_bias", True),
        "act_layer": _ACTIVATIONS[config["hidden_act"]],
        "pre_norm": is_clip,
        "reg_tokens": config.get("num_register_tokens", 4) if has_registers else 0,
        "no_embed_class": has_registers,
    }
    if config.get("use_swiglu_ffn"):
        width = config["hidden_size"]
        hidden = (int(int(width * config["mlp_ratio"]) * 2 / 3) + 7) // 8 * 8
        ratio = (2 * hidden + 0.5) / width
        arguments |= {"mlp_layer": SwiGLUPacked, "act_layer": nn.SiLU, "mlp_ratio": ratio}
    with torch.device("meta"):
        vit = VisionTransformer(**arguments)
    cut_to_patches(vit, image_size)

    state = _fused(_renamed(checkpoint, {}))
    token = state["cls_token"].view(1, 1, -1)
    positions = state["pos_embed"].view(1, -1, token.shape[2])
    if has_registers:  # They have no position, so timm adds the class token's beforehand.
        token, positions = token + positions[:, :1], positions[:, 1:]
    resized = resample_abs_pos_embed(
        positions,
        list(vit.patch_embed.grid_size),
        num_prefix_tokens=0 if has_registers else 1,
        antialias=has_registers,  # As transformers resizes them.
    )
    fill(vit, state | {"cls_token": token, "pos_embed": resized})
    return Built(vit, positions)


def _dinov3(checkpoint: Checkpoint, image_size: int) -> Built:
    config = checkpoint.config
    gated = config.get("use_gated_mlp", False)
    if config["hidden_act"] != ("silu" if gated else "gelu"):
        raise unsupported(checkpoint.name, f"its activation is {config['hidden_act']}")
    with torch.device("meta"):
        vit = Eva(
            **_sizes(config, image_size),
            global_pool="token",
            num_reg_tokens=config.get("num_register_tokens", 0),
            swiglu_mlp=gated,
            swiglu_align_to=1,
            attn_type="rope",
            use_abs_pos_emb=False,
            use_rot_pos_emb=True,
            rope_type="dinov3",
            rope_temperature=config.get("rope_theta", 100.0),
            rope_rotate_half=True,
        )
    cut_to_patches(vit, image_size)
    more = {"up_proj": "fc1_x" if gated else "fc1", "ls1.gamma": "gamma_1", "ls2.gamma": "gamma_2"}
    state = _renamed(checkpoint, more)
    for part in ("query", "key", "value"):
        if not config.get(f"{part}_bias", part != "key"):
            blank = torch.zeros(vit.embed_dim)
            state |= {f"blocks.{n}.attn.{part}.bias": blank for n in range(len(vit.blocks))}
    fill(vit, _fused(state))
    return Built(vit)


def _sizes(config: dict[str, Any], image_size: int) -> dict[str, Any]:
    width = config["hidden_size"]
    return {
        "img_size": image_size,
        "patch_size": config["patch_size"],
        "in_chans": config.get("num_channels", 3),
        "num_classes": 0,
        "embed_dim": width,
        "depth": config["num_hidden_layers"],
        "num_heads": config["num_attention_heads"],
        "mlp_ratio": config.get("mlp_ratio") or (config["intermediate_size"] + 0.5) / width,
        "init_values": config.get("layerscale_value"),
        "norm_layer": partial(nn.LayerNorm, eps=config["layer_norm_eps"]),
    }


def _renamed(checkpoint: Checkpoint, more: dict[str, str]) -> Tensors:
    state = {}
    for key, tensor in checkpoint.read().items():
        for prefix in _PREFIXES:
            key = key.removeprefix(prefix)
        if tensor.numel() and not key.startswith(_UNUSED):
            for theirs, ours in (_RENAMES | more).items():
                key = key.replace(theirs, ours)
            state[key] = tensor
    return in_float32(state)


def _fused(state: Tensors) -> Tensors:
    for key in [key for key in state if ".query." in key]:
        parts = [state.pop(key.replace("query", part)) for part in ("query", "key", "value")]
        state[key.replace("query", "qkv")] = torch.cat(parts)
    return state
