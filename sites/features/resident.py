"""What a process remembers of the cache for as long as its backbone lives. No result needs it."""

from collections import OrderedDict
from collections.abc import Hashable
from pathlib import Path
from weakref import WeakKeyDictionary

from fedsim.backbone import Backbone, free_memory
from fedsim.tensors import Tensors
from sites.cache.shards import Shards

_SHARE_OF_A_GPU = 0.25
_WITHOUT_A_GPU = 2**26


class Resident:
    """Whole tables of rows, so that an epoch need not fetch them from the disk again.

    Keeps up to `budget` bytes, and lets the least recently used go first.
    """

    def __init__(self, budget: int) -> None:
        self.budget, self._bytes = budget, 0
        self.written = 0
        """Bytes that this process has added to the cache."""
        self._tables: OrderedDict[Hashable, Tensors] = OrderedDict()
        self._shards: dict[Path, Shards] = {}

    def shards(self, folder: Path) -> Shards:
        if folder not in self._shards:
            self._shards[folder] = Shards(folder)
        return self._shards[folder]

    def get(self, name: Hashable) -> Tensors | None:
        if name in self._tables:
            self._tables.move_to_end(name)
        return self._tables.get(name)

    def make_room(self, size: int) -> bool:
        """Whether there is any for so many bytes."""
        while size <= self.budget < self._bytes + size:
            self._bytes -= size_of(self._tables.popitem(last=False)[1])
        return size <= self.budget

    def put(self, name: Hashable, table: Tensors) -> None:
        self._tables[name] = table
        self._bytes += size_of(table)


_residents: WeakKeyDictionary[Backbone, Resident] = WeakKeyDictionary()


def resident_with(backbone: Backbone) -> Resident:
    if backbone not in _residents:
        free = free_memory(backbone.device)
        budget = _WITHOUT_A_GPU if free is None else int(_SHARE_OF_A_GPU * free)
        _residents[backbone] = Resident(budget)
    return _residents[backbone]


def size_of(table: Tensors) -> int:
    return sum(rows.nbytes for rows in table.values())
