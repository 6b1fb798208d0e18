"""Frozen features, computed once and kept on the site's disk in half precision.

An entry is found by the fingerprints of the weights, the preprocessing and the case's content.
Features are always read back from their entry, so a cold cache gives what a warm one does.
"""

import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError

from fedsim.config import Settings
from fedsim.errors import InputError
from fedsim.files import write_atomically
from fedsim.fingerprints import fingerprint
from fedsim.model.backbone import Backbone, Frozen
from fedsim.model.device import upload
from fedsim.tensors import Tensors, from_bytes, to_bytes
from sites.cache_limit import limit, trim
from sites.case import Case
from sites.decoding import READERS
from sites.errors import DataChangedError
from sites.imaging import Scan
from sites.preprocessing import preprocess, preprocessing_fingerprint
from sites.reading import case_fingerprint, read_case
from sites.resident import resident_on

_BATCH = 16
_KEPT = ("tokens", "style", "final")


class Source(NamedTuple):
    case: Case
    digest: str
    is_volume: bool


class FeatureCache:
    def __init__(self, folder: Path, root: Path, backbone: Backbone, settings: Settings) -> None:
        """Keeps in `folder` the features of cases whose files lie under `root`."""
        self._root, self._backbone, self._settings = root, backbone, settings
        parts = backbone.fingerprint, backbone.shape.top_blocks, preprocessing_fingerprint(settings)
        key = fingerprint(*parts, "bfloat16") if backbone.in_bfloat16 else fingerprint(*parts)
        self._folder, self._opened = folder / key[:16], time.time()
        self._resident, self._limit = resident_on(backbone, self._folder), limit()

    def known(self, digest: str) -> bool | None:
        """Whether the case with this fingerprint is a volume; None if it is not here."""
        return next((kind for kind in (False, True) if self._entry(digest, kind).is_file()), None)

    def fill(self, sources: Sequence[Source]) -> None:
        """Compute what is missing. Batches are the same however much was there, and so are sums."""
        batches = [sources[start : start + _BATCH] for start in range(0, len(sources), _BATCH)]
        missing = [batch for batch in batches if not all([*map(self._mark_used, batch)])]
        for batch in missing:
            self._compute(batch)
        if missing:
            trim(self._folder.parent, self._limit, spare_since=self._opened)

    def load(self, sources: Sequence[Source]) -> Frozen:
        entries = [self._resident.get(s.digest, partial(self._read, s)) for s in sources]
        fields = (torch.stack([entry[name] for entry in entries]) for name in _KEPT)
        tokens, style, final = (upload(field, self._backbone.device).float() for field in fields)
        return Frozen(tokens, style, final, pixels=final[:, :0])

    def _mark_used(self, source: Source) -> bool:
        """Whether its entry is there."""
        try:
            os.utime(self._entry(source.digest, source.is_volume))
        except FileNotFoundError:
            return False
        return True

    def _read(self, source: Source) -> Tensors:
        entry = self._entry(source.digest, source.is_volume)
        try:
            return from_bytes(entry.read_bytes())
        except (FileNotFoundError, SafetensorError):
            self._compute([source])
            return from_bytes(entry.read_bytes())

    def _compute(self, sources: Sequence[Source]) -> None:
        with ThreadPoolExecutor(READERS) as readers:
            inputs = list(readers.map(lambda s: preprocess(self.scan(s), self._settings), sources))
        frozen = self._backbone.encode(upload(torch.stack(inputs), self._backbone.device))
        fields = {name: getattr(frozen, name).half().cpu() for name in _KEPT}
        for index, (_, digest, is_volume) in enumerate(sources):
            entry = {name: field[index] for name, field in fields.items()}
            if not all(field.isfinite().all() for field in entry.values()):
                raise FloatingPointError("the backbone's features are not finite")
            write_atomically(self._entry(digest, is_volume), to_bytes(entry), durable=False)

    def scan(self, source: Source) -> Scan:
        """The case's image, if it is still the one that the run began with."""
        try:
            if case_fingerprint(self._root, source.case) != source.digest:
                raise InputError(
                    f"{self._root / source.case.file} has changed since the run began."
                )
            return read_case(self._root, source.case, self._settings.image)
        except InputError as error:
            raise DataChangedError(str(error)) from error

    def _entry(self, digest: str, is_volume: bool) -> Path:
        return self._folder / digest[:2] / f"{digest}.{'3d' if is_volume else '2d'}.safetensors"
