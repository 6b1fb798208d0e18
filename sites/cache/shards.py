"""Rows of tensors in a few large files, found by key and read back exactly or not at all.

A shard is plain safetensors: `keys` [n, 32], each field [n, ...], and `FIELD.crc` [n], the checksum
of each row with its key. Of two rows for a key, the later counts. Only an erasure changes one.
Shards are mapped only while a batch is read, so a process's memory does not grow with them.
"""

import os
import time
import uuid
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fedsim.backbone import memory_errors
from fedsim.io.files import remove, write_atomically
from fedsim.tensors import Tensors, to_bytes

_SHARD_BYTES = 2**25
_UNREADABLE = (SafetensorError, OSError, RuntimeError, IndexError)


class Shards:
    """Keys are SHA-256 digests in hexadecimal. Several processes may share the folder."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._seen = folder, set[str]()
        self._places: dict[str, tuple[str, int]] = {}
        self._keys: list[str] = []
        self._batches: list[Tensors] = []

    def __contains__(self, key: str) -> bool:
        return key in self._places

    def lacking(self, keys: Collection[str]) -> set[str]:
        """Those that have no row. The others' shards count as used, for the cache's limit."""
        if not all(map(self.__contains__, keys)):
            self.look_again()
        for shard in {self._places[key][0] for key in keys if key in self._places}:
            with suppress(OSError):  # If it has gone, reading will tell.
                os.utime(self._folder / shard)
        return {key for key in keys if key not in self._places}

    def look_again(self) -> None:
        for shard in sorted({file.name for file in self._folder.glob("*.shard")} - self._seen):
            with suppress(*_UNREADABLE), safe_open(self._folder / shard, "pt") as file:
                self._note(shard, [row.tobytes().hex() for row in file.get_tensor("keys").numpy()])

    def add(self, keys: Sequence[str], batch: Tensors) -> None:
        """Rows [len(keys), ...] on the CPU. They are found once `flush` has been called."""
        if self._batches and _layout(batch) != _layout(self._batches[0]):
            self.flush()
        self._keys += keys
        self._batches.append(batch)
        if sum(field.nbytes for each in self._batches for field in each.values()) >= _SHARD_BYTES:
            self.flush()

    def flush(self) -> None:
        keys, batches, self._keys, self._batches = self._keys, self._batches, [], []
        if not keys:
            return
        packed = torch.frombuffer(bytearray.fromhex("".join(keys)), dtype=torch.uint8)
        tensors = {"keys": packed.view(len(keys), -1)}
        for name in batches[0]:
            tensors[name] = rows = torch.cat([batch[name] for batch in batches]).contiguous()
            tensors[f"{name}.crc"] = torch.tensor(self._checksums(keys, name, rows))
        shard = f"{time.time_ns():020}-{uuid.uuid4().hex[:8]}.shard"
        write_atomically(self._folder / shard, to_bytes(tensors))
        self._note(shard, keys)

    def read(self, keys: Sequence[str], fields: Sequence[str]) -> Tensors | None:
        """[len(keys), ...] for each field. None if a row is damaged, which is then `lacking`."""
        by_shard = defaultdict(list)
        for place, key in enumerate(keys):
            by_shard[self._places.get(key, ("",))[0]].append(place)
        parts = [self._rows(s, [keys[p] for p in own], fields) for s, own in by_shard.items()]
        if not all(parts):
            return None
        if len(parts) == 1:
            return parts[0]
        order = torch.tensor([place for own in by_shard.values() for place in own]).argsort()
        return {name: torch.cat([part[name] for part in parts])[order] for name in fields}

    def _rows(self, shard: str, keys: list[str], fields: Sequence[str]) -> Tensors:
        """Empty unless all are sound."""
        found, damaged = Tensors(), set[str]()
        try:
            places = torch.tensor([self._places[key][1] for key in keys])
            with memory_errors(), safe_open(self._folder / shard, "pt") as file:
                for name in fields:
                    found[name] = rows = file.get_tensor(name).index_select(0, places)
                    stored = file.get_tensor(f"{name}.crc")[places].tolist()
                    sums = zip(keys, stored, self._checksums(keys, name, rows), strict=True)
                    damaged |= {key for key, old, new in sums if old != new}
        except (KeyError, *_UNREADABLE):
            damaged = {*keys}
        for key in damaged:
            self._places.pop(key, None)
        return {} if damaged else found

    def _checksums(self, keys: Sequence[str], name: str, rows: Tensor) -> list[int]:
        """They also cover the folder's name, which says how the rows were made."""
        start = zlib.crc32(f"{self._folder.name} {name} {rows.dtype} {[*rows.shape[1:]]}".encode())
        content = rows.view(len(rows), -1).view(torch.uint8).numpy()
        return [
            zlib.crc32(row, zlib.crc32(key.encode(), start))
            for key, row in zip(keys, content, strict=True)
        ]

    def _note(self, shard: str, keys: Iterable[str]) -> None:
        self._seen.add(shard)
        self._places |= {key: (shard, row) for row, key in enumerate(keys)}


def forget_rows(folder: Path, keys: Collection[str]) -> None:
    """From every shard below `folder`, which no process may be using. A damaged one goes whole."""
    for path in (*folder.glob("*/*.shard"), *folder.glob("*/.*.partial")):
        try:
            with safe_open(path, "pt") as file:
                held = [row.tobytes().hex() for row in file.get_tensor("keys").numpy()]
                kept = torch.tensor([key not in keys for key in held])
                if kept.all():
                    continue
                tensors = {name: file.get_tensor(name)[kept] for name in file.keys()}  # noqa: SIM118
        except _UNREADABLE:
            tensors = {}
        if len(tensors.get("keys", ())):
            write_atomically(path, to_bytes(tensors))
        else:
            remove(path)


def _layout(batch: Tensors) -> dict[str, object]:
    return {name: (rows.dtype, rows.shape[1:]) for name, rows in batch.items()}
