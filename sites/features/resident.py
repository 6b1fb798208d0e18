"""Cached features that stay on a GPU, so that an epoch need not fetch them from the disk again."""

from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from weakref import WeakKeyDictionary

import torch

from fedsim.backbone.device import upload
from fedsim.backbone.vit import Backbone
from fedsim.tensors import Tensors

_SHARE_OF_THE_CARD = 0.25


class Resident:
    """Keeps up to `budget` bytes on `device`, and lets the least recently used go first."""

    def __init__(self, device: torch.device, budget: int) -> None:
        self._device, self._budget, self._bytes = device, budget, 0
        self._entries: OrderedDict[str, Tensors] = OrderedDict()

    def get(self, key: str, read: Callable[[], Tensors]) -> Tensors:
        if not self._budget:
            return read()
        entry = self._entries.pop(key, None)
        if entry is None:
            entry = {name: upload(tensor, self._device) for name, tensor in read().items()}
            self._bytes += _size(entry)
        self._entries[key] = entry
        while self._bytes > self._budget:
            self._bytes -= _size(self._entries.popitem(last=False)[1])
        return entry


_residents: WeakKeyDictionary[Backbone, tuple[Path, Resident]] = WeakKeyDictionary()


def resident_on(backbone: Backbone, folder: Path) -> Resident:
    """For the entries of `folder`, as long as `backbone` lives. On the CPU it keeps nothing."""
    if backbone not in _residents or _residents[backbone][0] != folder:
        device = backbone.device
        card = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 0
        _residents[backbone] = folder, Resident(device, int(_SHARE_OF_THE_CARD * card))
    return _residents[backbone][1]


def _size(entry: Tensors) -> int:
    return sum(tensor.nbytes for tensor in entry.values())
