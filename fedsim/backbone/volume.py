"""Tokens for a volume, from MONAI's `PatchEmbeddingBlock` (DK-DDIL's supplement, 10.4).

The embedding is frozen with the trunk, so how it starts is how it stays:

- `inflated`: a patch is embedded as the pretrained 2D layer would embed its mean along z, and each
  layer of patches (a slab) repeats the pretrained positions;
- `slices`: the same tokens, but each slab passes through the ViT alone, as a 2D image;
- `random`: a seeded draw, the same at every site.
"""

import math
import threading

import torch
from timm.layers import resample_patch_embed
from torch import Tensor, nn
from torch.nn.functional import interpolate

from fedsim.settings.sections import VolumeSettings

# MONAI draws from the generator that all threads share.
_DRAWING = threading.Lock()


class VolumeEmbedding(nn.Module):
    def __init__(
        self,
        settings: VolumeSettings,
        weight: Tensor,
        bias: Tensor,
        positions: Tensor,
        norm: nn.Module | None,
    ) -> None:
        """From the 2D layer for grey images, `weight` [d, 1, p, p] and `bias` [d], the `norm` that
        may follow it, and the pretrained `positions` [g * g, d] of a square of patches."""
        from monai.networks.blocks.patchembedding import PatchEmbeddingBlock  # Takes seconds.

        super().__init__()
        size, patch, width = settings.size[::-1], settings.patch[::-1], len(bias)
        slabs, rows, columns = (voxels // step for voxels, step in zip(size, patch, strict=True))
        self._sequences = slabs if settings.embedding == "slices" else 1
        self._norm = norm
        with _DRAWING, torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            self.block = PatchEmbeddingBlock(1, size, patch, width, num_heads=1)
        if settings.embedding != "random":
            kernel = resample_patch_embed(weight, list(patch[1:]))[:, :, None]
            side = math.isqrt(len(positions))
            plane = positions.T.reshape(1, width, side, side)
            plane = interpolate(plane, (rows, columns), mode="bicubic").flatten(2).mT
            state = {
                "patch_embeddings.weight": kernel.repeat(1, 1, patch[0], 1, 1) / patch[0],
                "patch_embeddings.bias": bias,
                "position_embeddings": plane.repeat(1, slabs, 1),
            }
            self.block.load_state_dict(state)
        self.requires_grad_(False).eval()

    def forward(self, volumes: Tensor) -> Tensor:
        """[n, 1, slices, rows, columns] -> [n, sequences, patches, d]."""
        tokens: Tensor = self.block(volumes)
        if self._norm is not None:
            positions = self.block.position_embeddings
            tokens = self._norm(tokens - positions) + positions
        return tokens.reshape(len(tokens), self._sequences, -1, tokens.shape[2])
