"""Tiny timm models with random weights, as folders."""

import timm
import torch
from timm.models import save_for_hf

from fedsim.backbone import load_backbone
from fedsim.settings.sections import BackboneSettings, VolumeSettings

SIZE, WIDTH = 32, 32
CLOSE = {"atol": 1e-4, "rtol": 1e-4}
_VIT = {"img_size": SIZE, "patch_size": 8, "embed_dim": WIDTH, "depth": 3, "num_heads": 2}
_RESNET = {"channels": [4, 8, 8, WIDTH], "layers": [1, 1, 1, 3]}
_CONVNEXT = {"dims": [8, 8, 16, WIDTH], "depths": [1, 1, 2, 2]}
VITS = {
    "plain": ("vit_tiny_patch16_224", _VIT),
    "post-norm": ("vit_base_patch16_rpn_224", _VIT),
    "swiglu with registers": ("vit_giant_patch14_reg4_dinov2", _VIT | {"mlp_ratio": 4}),
    "dinov3": ("vit_small_plus_patch16_dinov3_qkvb", _VIT | {"global_pool": "token"}),
    "eva02": ("eva02_base_patch14_224", _VIT),
    "eva02 post-norm": ("eva02_enormous_patch14_clip_224", _VIT),
    "learnt angles": ("vit_small_patch16_rope_mixed_ape_224", _VIT),
    "perception encoder": ("vit_pe_core_base_patch16_224", _VIT | {"attn_pool_num_heads": 2}),
    "beit": ("beit_base_patch16_224", _VIT),
    "beit, shared offsets": (
        "beit_base_patch16_224",
        _VIT | {"use_shared_rel_pos_bias": True, "use_abs_pos_emb": True, "global_pool": "token"},
    ),
    "hybrid": ("vit_tiny_r_s16_p8_224", _VIT | {"patch_size": 2}),
}
CNNS = {
    "resnet": ("resnet18", _RESNET),
    "bottlenecks": ("resnetblur50d", _RESNET | {"channels": [4, 4, 8, WIDTH // 4]}),
    "one block a stage": ("resnet10t", _RESNET | {"layers": [1, 1, 1, 1], "global_pool": "max"}),
    "convnext": ("convnext_atto", _CONVNEXT),
    "convnext v2": ("convnextv2_tiny", _CONVNEXT | {"head_norm_first": True}),
}


def scrambled(model):
    """So that no scale is 1, no shift 0, and no branch too faint to matter."""
    torch.manual_seed(0)
    for name, tensor in model.state_dict().items():
        if name.endswith("running_var"):
            tensor.uniform_(0.5, 2)
        elif tensor.ndim == 4:
            tensor.normal_(std=tensor[0].numel() ** -0.5)
        elif tensor.is_floating_point():
            tensor.normal_(std=0.2).add_(tensor.ndim == 1 and name.endswith("weight"))
    return model.eval().requires_grad_(False)


def save(folder, family):
    name, arguments = (VITS | CNNS)[family]
    model = scrambled(timm.create_model(name, num_classes=3, **arguments))
    save_for_hf(model, folder, model_args=arguments, safe_serialization=True)
    return model


def load(folder, size=SIZE, **settings):
    return load_backbone(BackboneSettings(name=str(folder), **settings), size, VolumeSettings())


def draw(*size, seed=0):
    return torch.randn(size, generator=torch.Generator().manual_seed(seed))


def images(size=SIZE):
    return torch.rand(2, 3, size, size, generator=torch.Generator().manual_seed(0))


def normalised(pixels, mean, std, **_):
    return (pixels - torch.tensor(mean).view(-1, 1, 1)) / torch.tensor(std).view(-1, 1, 1)
