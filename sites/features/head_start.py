"""Make features of the images that the gate is decoding anyway, so that none is decoded twice."""

from time import monotonic

from fedsim.tensors import Tensors
from sites.cases.regions import Marked
from sites.features.frozen import FeatureCache
from sites.imaging import Scan

_GRACE_SECONDS, _MOST_SHARE = 1.0, 0.75


class HeadStart:
    """The gate's `Onlooker`. What it leaves undone is done when the features are first wanted.

    Bad data must be reported soon. So it gives up once the backbone takes most of the check's time,
    as a large one does on a CPU. Decoding again then costs little beside it.
    """

    def __init__(self, features: FeatureCache) -> None:
        self._features, self._store = features, features.store(is_volume=False)
        self._store.shards.look_again()
        self.ahead = 2 * self._store.recipe.batch_size
        self._keys: list[str] = []
        self._batch: list[Tensors | None] = []
        self._is_volume: bool | None = None
        self._active, self._busy, self._since = not self._store.is_crowded, 0.0, 0.0

    def glance(self, digest: str, scan: Scan) -> Tensors | None:
        # A crop's features go by its mask too, of which an onlooker is not told.
        wanted = self._active and digest not in self._store.shards and not isinstance(scan, Marked)
        return self._features.input_of(scan) if wanted else None

    def take(self, digest: str, glanced: Tensors | None, *, is_volume: bool) -> None:
        if self._is_volume is None:
            self._is_volume, self._store = is_volume, self._features.store(is_volume=is_volume)
            self._store.shards.look_again()
        self._active &= is_volume == self._is_volume  # The gate will refuse such a site.
        if self._active:
            self._keys.append(digest)
            self._batch.append(None if digest in self._store.shards else glanced)
            if len(self._batch) == self._store.recipe.batch_size:
                self._encode()

    def finish(self) -> None:
        if self._active:
            self._encode()
        if self._since:
            self._store.close()

    def _encode(self) -> None:
        keys, batch, self._keys, self._batch = self._keys, self._batch, [], []
        if not any(batch):
            return
        started = monotonic()
        try:
            self._store.add(keys, batch)
        except (FloatingPointError, MemoryError):  # They come again, where a run expects them.
            self._active = False
        now = monotonic()
        if self._since:
            self._busy += now - started
        self._since = self._since or now  # The first batch also warms a GPU up.
        slow = self._busy > _GRACE_SECONDS + _MOST_SHARE * (now - self._since)
        self._active &= not (slow or self._store.is_crowded)
