"""What decoding an image shows of it. It is kept with the features, so that one decoding does."""

import os
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

import fedsim
from fedsim.fingerprints import fingerprint
from fedsim.settings.sections import ImageSettings
from sites.cache.entry import Entry
from sites.cases.intensities import scaling, unmet_window
from sites.cases.likeness import Picture, picture_of
from sites.imaging import Scan

_PLAIN_VALUES = 8
_SAMPLED = 20_000


class Look(BaseModel):
    digest: str
    """Of the files' bytes."""
    picture: Picture
    is_volume: bool
    is_loop: bool
    is_plain: bool
    """Whether it has as few values as a mask."""
    format: str
    modality: str
    scaling: str
    unmet_window: tuple[float, float] | None
    scanner: str


def look_at(scan: Scan, digest: str, settings: ImageSettings) -> Look:
    return Look(
        digest=digest,
        picture=picture_of(scan),
        is_volume=scan.is_volume,
        is_loop=scan.frames > 1,
        is_plain=_is_plain(scan.pixels),
        format=scan.format,
        modality=scan.modality,
        scaling=scaling(scan, settings),
        unmet_window=unmet_window(scan, settings),
        scanner=scan.scanner,
    )


class LookCache:
    def __init__(self, cache: Path, settings: ImageSettings) -> None:
        reading = settings.model_dump(exclude={"size", "fit"})
        self._folder = cache / "features" / "looks"
        self._rules = fingerprint(fedsim.__version__, reading)[:16]

    def get(self, digest: str) -> Look | None:
        entry = self._entry(digest)
        with suppress(OSError):
            os.utime(entry.path)  # The cache's limit spares what was used last.
        return entry.record(Look)

    def put(self, look: Look) -> None:
        self._entry(look.digest).save_record(look, durable=False)

    def _entry(self, digest: str) -> Entry:
        return Entry(self._folder, f"{self._rules}/{digest[:2]}/{digest}.json")


def _is_plain(pixels: NDArray[np.float32]) -> bool:
    """A sample settles it for nearly every image."""
    sample = pixels.flat[:: pixels.size // _SAMPLED + 1]
    return all(len(np.unique(values)) <= _PLAIN_VALUES for values in (sample, pixels))
