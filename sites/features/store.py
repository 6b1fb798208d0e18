"""Tensors that are derived from each case once, and from then on read from the site's cache.

They are always read back from there, so a cold cache gives what a warm one does. What is missing or
damaged is derived again.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Generic, TypeVar

import torch

from fedsim.backbone import halving, upload
from fedsim.errors import InputError
from fedsim.tensors import Tensors
from sites.cache.entry import Entry
from sites.cache.folder import limit, trim
from sites.errors import DataChangedError
from sites.features.resident import Resident, size_of
from sites.imaging.limits import decode_each

Item = TypeVar("Item")
Loader = Callable[[Sequence[int]], Tensors]

_READ_AT_ONCE = 2**25
"""Bytes."""


@dataclass(frozen=True)
class Recipe(Generic[Item]):
    name: str
    """Of its folder. It changes with anything that would change the rows."""
    key: Callable[[Item], str]
    prepare: Callable[[Item], Tensors]
    """From the case's files, on a reader's thread. Raises DataChangedError without them."""
    older: Callable[[Item], Entry]
    """Where an earlier release kept its row. That file goes once a shard has taken its place."""
    rescue: Callable[[Item, Entry, DataChangedError], Tensors]
    """From there, the row of a case whose files are gone. It raises if there is none."""
    finish: Callable[[Tensors], Tensors] = lambda batch: batch
    """From a batch of what was prepared to its rows, on the CPU."""
    batch_size: int = 16


class Store(Generic[Item]):
    def __init__(self, folder: Path, resident: Resident, recipe: Recipe[Item]) -> None:
        """`folder` is the one that the cache's limit holds for."""
        self._folder, self._resident, self.recipe = folder, resident, recipe
        self.shards, self._opened = resident.shards(folder / recipe.name), time.time()
        self._limit = limit()

    def loader(
        self,
        items: Sequence[Item],
        fields: Sequence[str],
        device: torch.device,
        among: Callable[[], Sequence[Item | None]] | None = None,
    ) -> Loader:
        """From places in `items` to their rows. If all of them fit, they stay on the `device`.

        What is missing is derived now, in the batches that `among` falls into, by default `items`.
        So a row's last bits do not depend on what else was wanted or missing. None there only
        keeps a place.
        """
        keys = [*map(self.recipe.key, items)]
        name = self._folder, self.recipe.name, device, hash((*fields, *keys)), len(keys)

        def fill() -> None:
            if lacking := self.shards.lacking(keys):
                self._derive(among() if among else items, lacking)

        def read(chosen: Sequence[str]) -> Tensors:
            if (rows := self.shards.read(chosen, fields)) is None:
                for part in _parts(keys, self.recipe.batch_size):  # Damage seldom comes alone.
                    self.shards.read(part, fields)
                fill()
                if (rows := self.shards.read(chosen, fields)) is None:
                    raise InputError(
                        f"{self._folder / self.recipe.name} does not read back as it was written. "
                        "Check that disk, or name another cache with --cache."
                    )
            return {field: upload(own, device) for field, own in rows.items()}

        def load(places: Sequence[int]) -> Tensors:
            if (table := self._resident.get(name)) is None:
                return read([keys[place] for place in places])
            chosen = upload(torch.tensor(places, dtype=torch.long), device)
            return {field: rows.index_select(0, chosen) for field, rows in table.items()}

        if keys and self._resident.get(name) is None:
            fill()
            first = read(keys[:1])
            if self._resident.make_room(len(keys) * size_of(first)):
                self._resident.put(name, _table(keys, first, read))
        return load

    def add(self, keys: Sequence[str], prepared: Sequence[Tensors | None]) -> None:
        """Finish one batch. Blanks keep the places of those that were not prepared."""
        if not (wanted := [place for place, each in enumerate(prepared) if each]):
            return
        like = prepared[wanted[0]] or {}
        filled = [each or {k: torch.zeros_like(v) for k, v in like.items()} for each in prepared]
        parts = [*halving(lambda part: self.recipe.finish(_stacked(part)), filled)]
        rows = parts[0]
        if len(parts) > 1 or len(wanted) < len(filled):
            rows = {name: torch.cat([part[name] for part in parts])[wanted] for name in rows}
        self.shards.add([keys[place] for place in wanted], rows)
        self._resident.written += size_of(rows)

    @property
    def is_crowded(self) -> bool:
        """Whether more rows would soon push out those that this process has just derived."""
        return 2 * self._resident.written > self._limit

    def close(self) -> None:
        """After `add`."""
        self.shards.flush()
        trim(self._folder, self._limit, spare_since=self._opened)

    def _derive(self, items: Sequence[Item | None], lacking: set[str]) -> None:
        """The `lacking` keys, and whatever else is missing from their batches and can be had."""
        recipe = self.recipe

        def key_of(item: Item | None) -> str:
            return "" if item is None else recipe.key(item)

        every = _parts(items, recipe.batch_size)
        batches = [batch for batch in every if not lacking.isdisjoint(map(key_of, batch))]
        todo = [item for batch in batches for item in batch]
        missing = {key for key in map(key_of, todo) if key not in self.shards}

        def attempt(item: Item | None) -> Tensors | DataChangedError | None:
            try:
                return recipe.prepare(item) if item and key_of(item) in missing else None
            except DataChangedError as error:
                return DataChangedError(str(error))  # Its traceback would keep the pixels alive.

        results = decode_each(todo, attempt, ahead=2 * recipe.batch_size)
        try:
            for batch in batches:
                keys, found = [*map(key_of, batch)], [*islice(results, len(batch))]
                self.add(keys, [each if isinstance(each, dict) else None for each in found])
                for item, key, each in zip(batch, keys, found, strict=True):
                    if item and isinstance(each, DataChangedError) and key in lacking:
                        row = recipe.rescue(item, recipe.older(item), each)
                        self.shards.add([key], _stacked([row]))
        finally:
            self.shards.flush()
            older = (
                recipe.older(item).path for item in todo if item and key_of(item) in self.shards
            )
            replaced = [path for path in older if path.exists()]
            for path in replaced:
                path.unlink(missing_ok=True)
            if not replaced:  # Or the limit could take the only copy of rows still to be moved.
                self.close()


def _parts(items: Sequence[Item], size: int) -> Iterator[Sequence[Item]]:
    return (items[start : start + size] for start in range(0, len(items), size))


def _stacked(rows: Sequence[Tensors]) -> Tensors:
    return {name: torch.stack([row[name] for row in rows]) for name in rows[0]}


def _table(
    keys: Sequence[str], first: Tensors, read: Callable[[Sequence[str]], Tensors]
) -> Tensors:
    table = {name: row.new_empty(len(keys), *row.shape[1:]) for name, row in first.items()}
    step = _READ_AT_ONCE // size_of(first) + 1
    for start in range(0, len(keys), step):
        for name, rows in read(keys[start : start + step]).items():
            table[name][start : start + step] = rows
    return table
