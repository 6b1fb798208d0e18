"""timm's own checkpoints."""

import math
from collections.abc import Callable
from typing import Any

import timm
import torch
from timm.layers import GluMlp, SwiGLUPacked
from timm.models import beit, convnext, eva, vision_transformer
from timm.models.vgg import VGG
from timm.models.vision_transformer import VisionTransformer
from torch import nn

from fedsim.backbone.loading.built import Built, cut_to_patches, fill, in_float32
from fedsim.backbone.loading.files import TIMM_VITS, Checkpoint
from fedsim.tensors import Tensors

_FILTERS: dict[type, Callable[..., Tensors]] = {
    VisionTransformer: vision_transformer.checkpoint_filter_fn,
    eva.Eva: eva.checkpoint_filter_fn,
    beit.Beit: beit.checkpoint_filter_fn,
    convnext.ConvNeXt: convnext.checkpoint_filter_fn,
}
_KNOWN = {("vit_giant_patch14_224", 1536): {"embed_dim": 1536, "depth": 24, "num_heads": 24}}
"""By architecture and width. No weight shows a model's heads, and UNI2-h's file names none."""


def from_timm(checkpoint: Checkpoint, image_size: int, version: int) -> Built:
    name, state = checkpoint.config["architecture"], in_float32(checkpoint.read())
    channels = {"in_chans": checkpoint.timm_input.get("input_size", [3])[0]}
    arguments = channels | checkpoint.config.get("model_args", {})
    network = create(name, image_size, arguments)
    if untold := _untold(name, network, state):
        # Virchow leaves the pooling to its users, and its page begins with the class token.
        if not network.global_pool and network.has_class_token:
            untold["global_pool"] = "token"
        network = create(name, image_size, arguments | untold)
    return filled(network, state, image_size, _resizing(name) if version > 1 else {})


def create(name: str, image_size: int, arguments: dict[str, Any]) -> Any:
    ours: dict[str, Any] = {"num_classes": 0, "pretrained": False, "checkpoint_path": None}
    if timm.models.is_model_in_modules(name, TIMM_VITS):
        ours["img_size"] = image_size
    with torch.device("meta"):
        return timm.create_model(name, **arguments | ours)


def filled(network: Any, state: Tensors, image_size: int, resizing: dict[str, Any]) -> Built:
    """By timm's own converter, which knows the authors' key names and resizes positions."""
    cut_to_patches(network, image_size)
    if isinstance(network, VGG):  # See `cnns`.
        del network.pre_logits
    positions = state.get("pos_embed")
    for kind, convert in _FILTERS.items():
        if isinstance(network, kind):
            state = convert(dict(state), network, **resizing)
    fill(network, state)
    return Built(network, positions, bool(resizing))


def _untold(name: str, vit: Any, state: Tensors) -> dict[str, Any]:
    """What the weights show and config.json does not say.

    The pages of UNI, Virchow and their like have the user pass it to `timm.create_model`.
    """
    first, second = (state.get(f"blocks.0.mlp.fc{n}.weight") for n in (1, 2))
    if not isinstance(vit, VisionTransformer) or first is None or second is None:
        return {}
    block: Any = vit.blocks[0]
    (hidden, width), untold = first.shape, dict[str, Any]()
    if width != vit.embed_dim:
        untold |= _KNOWN.get((name, width), {})
    if hidden == 2 * second.shape[1] and not isinstance(block.mlp, GluMlp):
        ratio = (hidden + 0.5) / width  # timm rounds down.
        untold |= {"mlp_layer": SwiGLUPacked, "act_layer": nn.SiLU, "mlp_ratio": ratio}
    if "blocks.0.ls1.gamma" in state and isinstance(block.ls1, nn.Identity):
        untold["init_values"] = 1.0
    if "reg_token" in state and vit.reg_token is None:
        untold["reg_tokens"] = state["reg_token"].shape[1]
        patches = state["pos_embed"].shape[1]
        untold["no_embed_class"] = math.isqrt(patches) ** 2 == patches
    return untold


def _resizing(name: str) -> dict[str, Any]:
    """For the families whose positions timm resizes in a way of their own."""
    plain = {"interpolation": "bilinear", "antialias": False}
    if "radio" in name:
        corners = any(part in name for part in vision_transformer._RADIO_ALIGN_CORNERS)
        return plain | {"align_corners": corners}
    return plain if "flexi" in name else {}
