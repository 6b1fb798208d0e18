"""The frozen network: its trunk, its top, and the cases that have passed through the trunk."""

from fedsim.backbone.base import Backbone, Frozen
from fedsim.backbone.batching import batch_size_for, halving
from fedsim.backbone.blocks import BlockDelta, Product, UnfitError
from fedsim.backbone.cases import Cases, joined
from fedsim.backbone.clip import Clip, exact_name
from fedsim.backbone.device import choose_device, choose_devices, free_memory, memory_errors, upload
from fedsim.backbone.loading import load_backbone
from fedsim.backbone.loading.files import find_checkpoint

__all__ = [
    "Backbone",
    "BlockDelta",
    "Cases",
    "Clip",
    "Frozen",
    "Product",
    "UnfitError",
    "batch_size_for",
    "choose_device",
    "choose_devices",
    "exact_name",
    "find_checkpoint",
    "free_memory",
    "halving",
    "joined",
    "load_backbone",
    "memory_errors",
    "upload",
]
