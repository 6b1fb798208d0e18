"""What a method may ask of any frozen network: a trunk that never changes, and a top to steer.

Shapes: n cases, s sequences, t tokens, d width. A case is one sequence of tokens, except for a
volume whose slabs pass one by one. Features are means over a case's sequences.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Container, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fedsim.backbone.blocks import BlockDelta
from fedsim.errors import InputError
from fedsim.protocol import BackboneShape
from fedsim.settings.sections import Precision

Colours = tuple[list[float], list[float]]
"""The mean and deviation of each channel that a network reads, of values from 0 to 1."""

_LUMA = (0.299, 0.587, 0.114)  # ITU-R 601, by which Pillow makes a picture grey.


class Frozen(NamedTuple):
    """What the unadapted backbone makes of cases. It never changes, so sites cache it.

    A CNN's early blocks have fewer than d channels. Zeros stand in for the others.
    """

    tokens: Tensor
    """[n, s, t, d]: the trunk's output."""
    style: Tensor
    """[n, depth, 2d]: mean and deviation of the patch tokens after each block."""
    final: Tensor
    """[n, 2d]: the pooled feature, mostly the class token, and the mean patch token; normed.
    A CNN pools the mean, so its second half is the patches' maximum."""
    pixels: Tensor
    """The input itself. Where only a decoder would read it, a site gives [n, 0]."""
    summaries: Tensor
    """[n, depth, d]: the normed class token after each block, or without one the patches' maximum.
    Unless the settings say `reads_summaries`, a site gives [n, 0]."""

    def select(self, indices: Tensor | list[int] | slice) -> "Frozen":
        return Frozen(*(field[indices] for field in self))


class Backbone(nn.Module, ABC):
    """No pass changes it, so any number of them may share one backbone.

    A delta that it has no place for raises `UnfitError`, an `InputError`.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self, shape: BackboneShape, fingerprint: str, colours: Colours, precision: Precision
    ) -> None:
        super().__init__()
        self.shape, self.fingerprint, self._precision = shape, fingerprint, precision
        for name, values in zip(("mean", "std"), colours, strict=True):
            self.register_buffer(name, torch.tensor(values).view(-1, 1, 1))

    @property
    def device(self) -> torch.device:
        return self.mean.device

    @property
    def in_bfloat16(self) -> bool:
        """Whether the blocks multiply in bfloat16. Tokens and features stay float32 either way."""
        if self._precision == "auto":  # On CUDA cards that have it in hardware.
            device = self.device
            return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8
        return self._precision == "bfloat16"

    def shape_for(self, *, is_volume: bool) -> BackboneShape:
        """`shape` is that for images. Volumes have another grid of patches."""
        if is_volume:
            raise InputError(
                "These cases are volumes, and this backbone reads only 2D images. Set "
                "backbone.name to a ViT with learnt positions, such as facebook/dinov2-small."
            )
        return self.shape

    def bulk(self, *, is_volume: bool) -> int:
        """How many numbers pass from block to block for one case. It sets the size of a batch."""
        shape = self.shape_for(is_volume=is_volume)
        return max(shape.tokens, math.prod(shape.grid)) * shape.width

    @abstractmethod
    def encode(
        self, cases: Tensor, blocks: int | None = None, styled: Container[int] | None = None
    ) -> Frozen:
        """One unadapted pass, over values from 0 to 1.

        `cases` are RGB images [n, 3, rows, columns] or volumes [n, 1, slices, rows, columns].
        Given `blocks`, it stops after so many, or after the trunk, and `final` is [n, 0].
        Given `styled`, the style after any other block, counted from 1, is NaN.
        """

    @abstractmethod
    def top(self, tokens: Tensor, deltas: Sequence[BlockDelta]) -> Tensor:
        """Features [n, d] from the trunk's tokens, with one delta for each block of the top.

        The tokens may be `thinned`. In a ViT, others may follow them. Given fewer deltas, it stops
        after so many blocks, and pools what they leave.
        """

    @abstractmethod
    def top_prompts(self, tokens: Tensor, deltas: Sequence[BlockDelta]) -> Tensor:
        """As `top`, but the mean of what becomes of the deltas' prompts."""

    @abstractmethod
    def top_patches(self, tokens: Tensor, deltas: Sequence[BlockDelta]) -> Tensor:
        """As `top`, but every patch's token: [n, patches, d]."""

    @abstractmethod
    def patches(self, tokens: Tensor) -> Tensor:
        """[n, patches, d] out of [n, s, t, d], in the order of the grid."""

    @abstractmethod
    def thinned(self, frozen: Frozen, share: float, generator: torch.Generator) -> Frozen:
        """With only a `share` of each sequence's patches, drawn at random: patch dropout.

        Its tokens are for the backbone's own methods. They may have one more channel, which says
        which patches were kept.
        """

    @abstractmethod
    def attention(self, tokens: Tensor, deltas: Sequence[BlockDelta]) -> Tensor:
        """[n, patches]: where the last block looks. Each case's weights add up to 1."""

    def _autocast(self) -> AbstractContextManager[Any]:
        return (
            torch.autocast(self.device.type, torch.bfloat16) if self.in_bfloat16 else nullcontext()
        )

    def _in_own_channels(self, images: Tensor) -> Tensor:
        if len(self.mean) > 1:
            return images
        return (images * images.new_tensor(_LUMA).view(3, 1, 1)).sum(1, keepdim=True)
