"""Frozen features, computed once and kept on the site's disk in half precision.

An entry is found by the fingerprints of the weights, the preprocessing and the case's content.
Features are always read back from their entry, so a cold cache gives what a warm one does. A
damaged entry is computed again, and so is one from fedsim 0.2 if its summaries are wanted.
"""

import os
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch

from fedsim.backbone import Backbone, Frozen, upload
from fedsim.errors import InputError
from fedsim.fingerprints import fingerprint
from fedsim.settings.sections import Settings
from fedsim.tensors import Tensors
from sites.cache.entry import Entry
from sites.cache.folder import limit, trim
from sites.cases.reading import case_fingerprint, reread_case
from sites.catalogue.case import Case
from sites.errors import DataChangedError
from sites.features.preprocessing import preprocess, preprocessing_fingerprint
from sites.imaging import Scan
from sites.imaging.limits import decode_each

_BATCH = 16
_ALWAYS, _SUMMARIES = ("tokens", "style", "final"), "summaries"
_KEPT = (*_ALWAYS, _SUMMARIES)
_SHARE_OF_THE_CARD = 0.25


class Source(NamedTuple):
    case: Case
    digest: str
    is_volume: bool


class Resident:
    """Entries that stay on a GPU, so that an epoch need not fetch them from the disk again.

    Keeps up to `budget` bytes on `device`, and lets the least recently used go first.
    """

    def __init__(self, device: torch.device, budget: int) -> None:
        self._device, self._budget, self._bytes = device, budget, 0
        self._entries: OrderedDict[Hashable, Tensors] = OrderedDict()

    def get(self, key: Hashable, read: Callable[[], Tensors]) -> Tensors:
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


def _resident_on(backbone: Backbone, folder: Path) -> Resident:
    """For the entries of `folder`, as long as `backbone` lives. On the CPU it keeps nothing."""
    if backbone not in _residents or _residents[backbone][0] != folder:
        device = backbone.device
        card = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 0
        _residents[backbone] = folder, Resident(device, int(_SHARE_OF_THE_CARD * card))
    return _residents[backbone][1]


def _size(entry: Tensors) -> int:
    return sum(tensor.nbytes for tensor in entry.values())


class FeatureCache:
    def __init__(self, folder: Path, root: Path, backbone: Backbone, settings: Settings) -> None:
        """Keeps in `folder` the features of cases whose files lie under `root`."""
        self._root, self._backbone, self._settings = root, backbone, settings
        parts = backbone.fingerprint, backbone.shape.top_blocks, preprocessing_fingerprint(settings)
        key = fingerprint(*parts, "bfloat16") if backbone.in_bfloat16 else fingerprint(*parts)
        self._folder, self._key, self._opened = folder, key[:16], time.time()
        self._resident, self._limit = _resident_on(backbone, folder / self._key), limit()
        self._batches: dict[str, Sequence[Source]] = {}
        self._wanted = _KEPT if settings.reads_summaries else _ALWAYS

    def fill(self, sources: Sequence[Source]) -> None:
        """Compute what is missing. Batches are the same however much was there, and so are sums."""
        batches = [sources[start : start + _BATCH] for start in range(0, len(sources), _BATCH)]
        self._batches |= {source.digest: batch for batch in batches for source in batch}
        missing = [batch for batch in batches if not all([*map(self._mark_used, batch)])]
        for batch in missing:
            self._compute(batch)
        if missing:
            trim(self._folder, self._limit, spare_since=self._opened)

    def load(self, sources: Sequence[Source]) -> Frozen:
        device, wanted = self._backbone.device, self._wanted
        entries = [self._resident.get((s.digest, wanted), partial(self._read, s)) for s in sources]
        stacked = {name: torch.stack([entry[name] for entry in entries]) for name in wanted}
        fields = {name: upload(field, device).float() for name, field in stacked.items()}
        return Frozen(**dict.fromkeys(Frozen._fields, fields["final"][:, :0]) | fields)

    def _mark_used(self, source: Source) -> bool:
        """Whether its entry is there."""
        try:
            os.utime(self._entry(source).path)
        except FileNotFoundError:
            return False
        return True

    def _read(self, source: Source) -> Tensors:
        entry = self._entry(source)
        if (tensors := self._whole(entry.tensors())) is None:
            self._compute(self._batches.get(source.digest, [source]))
            if (tensors := self._whole(entry.tensors())) is None:
                raise InputError(
                    f"{entry.path} does not read back as it was written. Check that disk, or "
                    "name another cache with --cache."
                )
        return tensors

    def _whole(self, tensors: Tensors | None) -> Tensors | None:
        return tensors if tensors and tensors.keys() >= {*self._wanted} else None

    def _compute(self, batch: Sequence[Source]) -> None:
        """Those that have no sound entry. Blanks keep the others' places, and so the last bits."""
        inputs = list(decode_each(batch, self._input))
        if not (needed := [index for index, each in enumerate(inputs) if each is not None]):
            return
        blank = torch.zeros_like(next(each for each in inputs if each is not None))
        stacked = torch.stack([blank if each is None else each for each in inputs])
        frozen = self._backbone.encode(upload(stacked, self._backbone.device))
        fields = {name: getattr(frozen, name).half().cpu() for name in _KEPT}
        for index in needed:
            tensors = {name: field[index] for name, field in fields.items()}
            if not all(field.isfinite().all() for field in tensors.values()):
                raise FloatingPointError("the backbone's features are not finite")
            self._entry(batch[index]).save_tensors(tensors, durable=False)

    def _input(self, source: Source) -> torch.Tensor | None:
        """For the backbone, or None if the case's entry is sound or must serve."""
        entry = self._entry(source)
        if self._whole(entry.tensors()):
            return None
        try:
            return preprocess(self.scan(source), self._settings)
        except DataChangedError as error:
            # A run of 0.2 may outlive its images, and its entries have no checksum.
            old = self._whole(entry.tensors(unchecked=self._settings.image.version == 1))
            if old is None or not _plausible(old):
                state = "damaged" if entry.path.exists() else "missing"
                raise DataChangedError(
                    f"The cached features of {source.case.file} are {state}, and cannot be "
                    f"computed again: {error}"
                ) from error
            entry.save_tensors(old)
            return None

    def scan(self, source: Source) -> Scan:
        """The case's image, if it is still the one that the run began with."""
        try:
            if case_fingerprint(self._root, source.case) != source.digest:
                raise InputError(
                    f"{self._root / source.case.file} has changed since the run began."
                )
            return reread_case(self._root, source.case, self._settings.image)
        except InputError as error:
            raise DataChangedError(str(error)) from error

    def _entry(self, source: Source) -> Entry:
        file = f"{source.digest}.{'3d' if source.is_volume else '2d'}.safetensors"
        return Entry(self._folder, f"{self._key}/{source.digest[:2]}/{file}")


def _plausible(tensors: Tensors) -> bool:
    """No backbone gives a token of zeros, and a failing disk often does."""
    sound = (field.isfinite().all() and field.any(-1).all() for field in tensors.values())
    return all(sound)
