"""The stand-in for a GPU: a ViT with the real one's twelve blocks and next to no arithmetic.

The host then has as many calls to make as ever, and they set the pace, as they do beside a GPU.
"""

import json
from pathlib import Path
from typing import Any

import timm
import torch
from safetensors.torch import save_file

_ARCHITECTURE = "vit_tiny_patch16_224"
_ARGUMENTS: dict[str, Any] = {
    "img_size": 168,
    "patch_size": 28,
    "embed_dim": 32,
    "depth": 12,
    "num_heads": 2,
}


def write_backbone(folder: Path) -> Path:
    """Random weights, as a folder for `backbone.name`."""
    folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    vit = timm.create_model(_ARCHITECTURE, **_ARGUMENTS)
    for name, parameter in vit.named_parameters():
        # As timm draws them, the blocks would change almost nothing.
        if name.startswith("blocks.") and parameter.ndim == 2:
            torch.nn.init.normal_(parameter, std=0.1)
    save_file(vit.state_dict(), folder / "model.safetensors")
    config = {"architecture": _ARCHITECTURE, "model_args": _ARGUMENTS}
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    return folder
