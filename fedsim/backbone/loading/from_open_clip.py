"""The image tower of an open_clip model, up to its projection into the space of texts."""

from functools import partial
from typing import Any

import timm
import torch
from timm.models.vision_transformer import VisionTransformer
from torch import nn

from fedsim.backbone.loading.built import Built, fill, in_float32
from fedsim.backbone.loading.files import TIMM_CNNS, TIMM_VITS, Checkpoint, unsupported
from fedsim.backbone.loading.from_timm import create, filled
from fedsim.tensors import Tensors, section

_POOLS = {"tok": "token", "avg": "avg", "avg_all": "avg"}
_RARE = (
    *("attentional_pool", "qk_norm", "scaled_cosine_attn"),
    *("scale_heads", "scale_attn_inner", "scale_attn", "scale_fc"),
)


def from_open_clip(checkpoint: Checkpoint, image_size: int, _version: int) -> Built:
    model = checkpoint.config.get("model_cfg", checkpoint.config)
    tower = {"layers": 12, "width": 768, "head_width": 64} | model["vision_cfg"]
    state = in_float32(section("visual", checkpoint.read()))
    if tower.get("timm_model_name"):
        return _of_timm(checkpoint.name, tower, section("trunk", state), image_size)
    if isinstance(tower["layers"], list):
        return _resnet(tower, state)
    pool = tower.get("pool_type", "tok")
    if rare := [key for key in _RARE if tower.get(key)] or (
        [] if pool in _POOLS else ["no pooling"]
    ):
        raise unsupported(checkpoint.name, f"its image tower has {rare[0]}")
    smooth = (tower.get("act_kwargs") or {}).get("approximate") == "tanh"
    arguments = {
        "img_size": image_size,
        "patch_size": tower.get("patch_size", 16),
        "num_classes": 0,
        "embed_dim": tower["width"],
        "depth": tower["layers"],
        "num_heads": tower["width"] // tower["head_width"],
        "mlp_ratio": tower.get("mlp_ratio", 4.0),
        "init_values": tower.get("ls_init_value"),
        "pre_norm": not tower.get("no_ln_pre"),
        "global_pool": _POOLS[pool],
        "pool_include_prefix": pool == "avg_all",
        "fc_norm": pool != "tok" and tower.get("final_ln_after_pool", False),
        "act_layer": "quick_gelu" if model.get("quick_gelu") else "gelu_tanh" if smooth else None,
        "norm_layer": partial(nn.LayerNorm, **tower.get("norm_kwargs") or {}),
    }
    with torch.device("meta"):
        vit = VisionTransformer(**arguments)
    if not arguments["pre_norm"]:  # Only then does timm's patch layer have a bias.
        state["conv1.bias"] = torch.zeros(vit.embed_dim)
    last = "fc_norm" if arguments["fc_norm"] else "ln_post"
    named = {
        f"visual.{k.replace('ls_', 'ls').replace('ln_post', last)}": v for k, v in state.items()
    }
    return filled(vit, named, image_size, {})._replace(
        positions=state["positional_embedding"][None]
    )


def _of_timm(name: str, tower: dict[str, Any], state: Tensors, image_size: int) -> Built:
    """Pooled as open_clip's `TimmModel` has its trunk pool."""
    kind, pool = tower["timm_model_name"], tower.get("timm_pool", "avg")
    if not timm.models.is_model_in_modules(kind, TIMM_VITS + TIMM_CNNS):
        raise unsupported(name, f"its image tower is timm's {kind}")
    if pool in ("abs_attn", "rot_attn"):
        raise unsupported(name, f"its image tower pools by {pool}")
    arguments = tower.get("timm_model_kwargs") or {}
    if tower.get("timm_proj", "linear") in ("linear", "mlp"):
        network = create(kind, image_size, arguments)
        if pool:
            with torch.device("meta"):
                network.reset_classifier(0, global_pool=pool)
    else:
        network = create(kind, image_size, arguments | {"global_pool": pool})
    return filled(network, state, image_size, {})


def _resnet(tower: dict[str, Any], state: Tensors) -> Built:
    from open_clip.modified_resnet import ModifiedResNet  # Takes seconds.

    with torch.device("meta"):
        network = ModifiedResNet(tower["layers"], output_dim=1, heads=1, width=tower["width"])
    del network.attnpool  # It pools and projects in one.
    fill(network, {k: v for k, v in state.items() if not k.startswith("attnpool.")})
    return Built(network)
