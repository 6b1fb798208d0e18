"""What the readers of all libraries share: a network without values, and how it gets them."""

import math
import operator
from typing import Any, NamedTuple

import torch
from timm.layers import PatchEmbed
from torch import Tensor, nn

from fedsim.errors import InputError
from fedsim.tensors import Tensors

_CLASSIFIERS = ("head.", "head_dist.", "fc.", "pre_logits.")


class Built(NamedTuple):
    """A timm model, or open_clip's ResNet, with its pretrained weights."""

    network: Any
    positions: Tensor | None = None
    """A ViT's `pos_embed`, at the size that the checkpoint was trained for."""
    resized_otherwise: bool = False
    """Whether `backbone.version` 1 would have resized them in another way."""

    @property
    def channels(self) -> int:
        return next(m.in_channels for m in self.network.modules() if isinstance(m, nn.Conv2d))


def in_float32(stored: Tensors) -> Tensors:
    return {k: v.float() if v.is_floating_point() else v for k, v in stored.items()}


def cut_to_patches(network: Any, image_size: int) -> None:
    """The backbone then shrinks an image to whole patches."""
    if isinstance(embedding := getattr(network, "patch_embed", None), PatchEmbed):
        patch: Any = embedding.patch_size
        if image_size < (side := math.lcm(*patch)):
            raise InputError(
                f"image.size is {image_size}, but this backbone cuts patches of {side} pixels. "
                f"Use a multiple, such as --set image.size={12 * side}."
            )
        embedding.img_size = tuple(map(operator.mul, embedding.grid_size, patch))


def fill(network: nn.Module, state: Tensors) -> None:
    """The network lies on the meta device. There no weight has a value, so none can stay random."""
    own = network.state_dict()
    state = {k: v for k, v in state.items() if k in own or not k.startswith(_CLASSIFIERS)}
    network.load_state_dict(state, assign=True)
    # What follows from the configuration is in no checkpoint: rotary periods, a blur's filter.
    derived = [name for name, buffer in network.named_buffers() if buffer.is_meta]
    for name in derived:
        owner, _, own_name = name.rpartition(".")
        buffer = network.get_buffer(name)
        blank = torch.nan if buffer.is_floating_point() else 0
        setattr(
            network.get_submodule(owner), own_name, torch.full_like(buffer, blank, device="cpu")
        )
    for module in network.modules() if derived else ():
        if derive := getattr(module, "init_non_persistent_buffers", None):
            derive()
    if unset := [name for name in derived if network.get_buffer(name).isnan().any()]:
        raise ValueError(f"nothing gives a value to {unset[0]}")
    network.eval().requires_grad_(False)
