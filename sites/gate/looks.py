"""What decoding an image shows of it. It is kept with the features, so that one decoding does."""

import os
import uuid
from collections.abc import Collection
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

import fedsim
from fedsim.fingerprints import fingerprint
from fedsim.settings.sections import ImageSettings
from sites.cache.entry import Entry
from sites.cases.intensities import scaling, unmet_window
from sites.cases.likeness import Picture, picture_of
from sites.cases.splits.memory import Barred
from sites.imaging import Scan

_FOLDER = "features/looks"
_PLAIN_VALUES = 8
_SAMPLED = (200, 20_000)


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


class Onlooker(Protocol):
    """Gets something out of the images while they are decoded. It has no say in the result."""

    ahead: int
    """How many of its glances may wait in memory."""

    def glance(self, digest: str, scan: Scan) -> Any:
        """On a reader's thread. What it returns must not hold the scan."""

    def take(self, digest: str, glanced: Any, *, is_volume: bool) -> None:
        """For each readable case in turn. `glanced` is None if it needed no decoding."""

    def finish(self) -> None: ...


class _Pack(BaseModel):
    looks: list[Look]


class LookCache:
    """In a few packs for each site's folder."""

    def __init__(self, cache: Path, settings: ImageSettings) -> None:
        reading = settings.model_dump(exclude={"size", "fit"})
        self._cache, self._folder = cache, cache / _FOLDER
        self._rules = fedsim.__version__, reading

    def read(self, site: Path) -> dict[str, Look]:
        """By digest."""
        own, looks = self._own(site), dict[str, Look]()
        for file in (self._folder / own).glob("*.json"):
            with suppress(OSError):
                os.utime(file)  # The cache's limit spares what was used last.
            if pack := Entry(self._folder, f"{own}/{file.name}").record(_Pack):
                looks |= {look.digest: look for look in pack.looks}
        return looks

    def add(self, site: Path, looks: list[Look]) -> None:
        entry = Entry(self._folder, f"{self._own(site)}/{uuid.uuid4().hex}.json")
        entry.save_record(_Pack(looks=looks), durable=False)

    def barred(self, site: Path) -> set[str]:
        """The patients whose images are not to be looked at again."""
        return Barred(self._cache, site).read()

    def _own(self, site: Path) -> str:
        return fingerprint(*self._rules, str(site))[:16]


def forget_looks(cache: Path, digests: Collection[str]) -> None:
    """At every site, and under any rules of reading."""
    for file in (folder := cache / _FOLDER).glob("*/*.json"):
        entry = Entry(folder, file.relative_to(folder).as_posix())
        if not (pack := entry.record(_Pack)):
            file.unlink()
        elif len(left := [k for k in pack.looks if k.digest not in digests]) < len(pack.looks):
            entry.save_record(_Pack(looks=left))


def _is_plain(pixels: NDArray[np.float32]) -> bool:
    """A sample settles it for nearly every image."""
    samples = (pixels.flat[:: pixels.size // size + 1] for size in _SAMPLED)
    return all(len(np.unique(values)) <= _PLAIN_VALUES for values in chain(samples, [pixels]))
