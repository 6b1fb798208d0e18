"""A backbone that another package makes: a timm model with its weights, or a whole `Backbone`."""

import hashlib
from typing import Any

import torch
from torch import nn

from fedsim import plugins
from fedsim.backbone.base import Backbone
from fedsim.backbone.loading.built import Built, cut_to_patches
from fedsim.backbone.loading.cnns import cnn_backbone
from fedsim.backbone.loading.files import TIMM_CNNS, TIMM_VITS, Checkpoint, unsupported
from fedsim.backbone.loading.vits import vit_backbone
from fedsim.errors import InputError
from fedsim.fingerprints import fingerprint
from fedsim.settings.sections import BackboneSettings, VolumeSettings

_FAMILIES = [f"timm.models.{name}" for name in (*TIMM_VITS, *TIMM_CNNS)]


def from_plugin(settings: BackboneSettings, image_size: int, volume: VolumeSettings) -> Backbone:
    """Its fingerprint covers the package's code and every weight."""
    name, make = settings.name, plugins.load("backbone", settings.name)
    try:
        made = make(settings, image_size)
    except InputError:
        raise
    except Exception as error:
        raise plugins.broken("backbone", name, error) from error
    code = plugins.code_fingerprint("backbone", name)
    if isinstance(made, Backbone):
        made.fingerprint = fingerprint(code, made.fingerprint, _weights(made))
        return made.eval().requires_grad_(False)
    # fedsim computes from a model's layers, and would pass over a subclass's own `forward`.
    if type(made).__module__ not in _FAMILIES:
        kind = f"{type(made).__module__}.{type(made).__name__}"
        raise unsupported(name, f"it gives a {kind}, and not a fedsim.extend.Backbone")
    network: Any = made.cpu().float()
    network.reset_classifier(0)
    network.eval().requires_grad_(False)
    said = {"mean": network.pretrained_cfg["mean"], "std": network.pretrained_cfg["std"]}
    config = {"pretrained_cfg": said, "code": code, "weights": _weights(network)}
    checkpoint = Checkpoint(name, "timm", config, {}, [])
    if not hasattr(network, "patch_embed"):
        return cnn_backbone(checkpoint, Built(network), settings, image_size)
    if tuple(network.patch_embed.img_size) != (image_size, image_size):
        raise InputError(
            f"The backbone '{name}' was made for images of {network.patch_embed.img_size[0]} "
            f"pixels, and image.size is {image_size}. Its function must pass img_size to timm."
        )
    cut_to_patches(network, image_size)
    return vit_backbone(checkpoint, Built(network), settings, volume)


def _weights(network: nn.Module) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(network.state_dict().items()):
        digest.update(name.encode())
        digest.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()
