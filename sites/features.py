"""Frozen features, computed once and kept on the site's disk in half precision.

An entry is found by the fingerprints of the weights, the preprocessing and the case's content.
Features are always read back from their entry, so a cold cache gives what a warm one does.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError

from fedsim.config import Settings
from fedsim.errors import InputError
from fedsim.files import write_atomically
from fedsim.fingerprints import fingerprint
from fedsim.model.backbone import Backbone, Frozen
from fedsim.tensors import Tensors, from_bytes, to_bytes
from sites.case import Case
from sites.errors import DataChangedError
from sites.imaging import Scan
from sites.preprocessing import preprocess, preprocessing_fingerprint
from sites.reading import case_fingerprint, read_case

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
        key = fingerprint(
            backbone.fingerprint, backbone.shape.top_blocks, preprocessing_fingerprint(settings)
        )
        self._folder = folder / key[:16]

    def known(self, digest: str) -> bool | None:
        """Whether the case with this fingerprint is a volume; None if it is not here."""
        return next((kind for kind in (False, True) if self._entry(digest, kind).is_file()), None)

    def fill(self, sources: Sequence[Source]) -> None:
        """Compute what is missing. Batches are the same however much was there, and so are sums."""
        for start in range(0, len(sources), _BATCH):
            batch = sources[start : start + _BATCH]
            if any(self.known(source.digest) is None for source in batch):
                self._compute(batch)

    def load(self, sources: Sequence[Source]) -> Frozen:
        entries = [self._read(source) for source in sources]
        fields = (torch.stack([entry[name] for entry in entries]) for name in _KEPT)
        tokens, style, final = (field.to(self._backbone.device).float() for field in fields)
        return Frozen(tokens, style, final, pixels=final[:, :0])

    def _read(self, source: Source) -> Tensors:
        entry = self._entry(source.digest, source.is_volume)
        try:
            return from_bytes(entry.read_bytes())
        except (FileNotFoundError, SafetensorError):
            self._compute([source])
            return from_bytes(entry.read_bytes())

    def _compute(self, sources: Sequence[Source]) -> None:
        inputs = torch.stack([preprocess(self.scan(source), self._settings) for source in sources])
        frozen = self._backbone.encode(inputs.to(self._backbone.device))
        for index, (_, digest, is_volume) in enumerate(sources):
            entry = {name: getattr(frozen, name)[index].half() for name in _KEPT}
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
