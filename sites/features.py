"""Frozen features, computed once and kept on the site's disk in half precision.

An entry is found by the fingerprints of the weights, the preprocessing and the file's content.
Features are always read back from their entry, so a cold cache gives what a warm one does.
"""

from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError

from fedsim.config import ImageSettings
from fedsim.files import write_atomically
from fedsim.fingerprints import file_fingerprint, fingerprint
from fedsim.model.backbone import Backbone, Frozen
from fedsim.tensors import Tensors, from_bytes, to_bytes
from sites.errors import DataChangedError
from sites.imaging import read_scan
from sites.preprocessing import preprocess, preprocessing_fingerprint

Source = tuple[Path, str]
"""An image file, and the fingerprint of its content."""

_BATCH = 16


class FeatureCache:
    def __init__(self, folder: Path, backbone: Backbone, settings: ImageSettings) -> None:
        self._backbone, self._settings = backbone, settings
        key = fingerprint(
            backbone.fingerprint, backbone.shape.top_blocks, preprocessing_fingerprint(settings)
        )
        self._folder = folder / key[:16]

    def holds(self, digest: str) -> bool:
        return self._entry(digest).is_file()

    def fill(self, sources: Sequence[Source]) -> None:
        """Compute what is missing. Batches are the same however much was there, and so are sums."""
        for start in range(0, len(sources), _BATCH):
            batch = sources[start : start + _BATCH]
            if not all(self.holds(digest) for _, digest in batch):
                self._compute(batch)

    def load(self, sources: Sequence[Source]) -> Frozen:
        entries = [self._read(source) for source in sources]
        fields = (torch.stack([entry[name] for entry in entries]) for name in Frozen._fields)
        return Frozen(*(field.to(self._backbone.device).float() for field in fields))

    def _read(self, source: Source) -> Tensors:
        entry = self._entry(source[1])
        try:
            return from_bytes(entry.read_bytes())
        except (FileNotFoundError, SafetensorError):
            self._compute([source])
            return from_bytes(entry.read_bytes())

    def _compute(self, sources: Sequence[Source]) -> None:
        images = torch.stack([self._image(*source) for source in sources])
        frozen = self._backbone.encode(images.to(self._backbone.device))
        for index, (_, digest) in enumerate(sources):
            entry = {name: field[index].half() for name, field in frozen._asdict().items()}
            if not all(field.isfinite().all() for field in entry.values()):
                raise FloatingPointError("the backbone's features are not finite")
            write_atomically(self._entry(digest), to_bytes(entry), durable=False)

    def _image(self, path: Path, digest: str) -> torch.Tensor:
        if not path.is_file() or file_fingerprint(path) != digest:
            raise DataChangedError(f"{path} has changed or gone since the run began.")
        return preprocess(read_scan(path), self._settings)

    def _entry(self, digest: str) -> Path:
        return self._folder / digest[:2] / f"{digest}.safetensors"
