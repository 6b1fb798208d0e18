"""What may be decoded: the largest scan, checked from headers, and the memory that there is."""

import errno
import re
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from contextvars import ContextVar
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import TypeVar

import psutil

from fedsim.cores import usable_cores
from fedsim.errors import InputError, RunError

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_PIXELS = 150_000_000
"""In one picture, frame or slice. A mammogram has up to about 30 million."""
MAX_FRAMES = 20_000
"""Frames or slices in one scan."""
MAX_VOXELS = 1_000_000_000
"""In one scan, each colour channel counted. As float32 they take 4 GB."""


def check_size(path: Path, rows: int, columns: int, frames: int = 1, channels: int = 1) -> None:
    if min(rows, columns, frames, channels) < 1:
        raise InputError(
            f"{path} is damaged: its header gives no size. Replace it, or leave it out."
        )
    for count, limit, unit in (
        (rows * columns, MAX_PIXELS, "pixels in a frame"),
        (frames, MAX_FRAMES, "frames or slices"),
        (rows * columns * frames * channels, MAX_VOXELS, "voxels"),
    ):
        if count > limit:
            raise InputError(
                f"{path} is too large: it has {count:,} {unit}, and the limit is {limit:,}. "
                "Crop or downsample it, or leave it out."
            )


_BYTES = 8
"""For each voxel: its float32, and as much again in the decoder or in one working copy."""
_ALWAYS_FITS = 2**24
_SMALL_SHARE = 1 / 4
"""Of the free memory, for all the scans that are decoded side by side."""
_OWN_GROUPS = Path("/proc/self/cgroup")
_GROUPS = Path("/sys/fs/cgroup")
# By the controller's name, which is empty in cgroup v2: the limit, the use, and what is only cache.
_GROUP_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}
# Decoders and torch pass a failed allocation on as words, under an exception of another type.
_NO_MEMORY = re.compile(
    r"(out of|enough|insufficient) memory|(to|can't) allocate|bad_alloc|MemoryError", re.I
)

_large = threading.RLock()
_work: ContextVar[ExitStack | None] = ContextVar("work", default=None)


class OutOfMemoryError(RunError, MemoryError):
    """The machine's fault and not the file's, so the file is never skipped for it."""

    @classmethod
    def reading(cls, path: Path, figures: str = "") -> "OutOfMemoryError":
        return cls(
            f"There is not enough memory to read {path}{figures}. "
            "Close other programs, give fedsim more memory, or save the image smaller."
        )


def is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, InputError):
        return False
    if isinstance(error, OSError) and error.errno:  # Its text holds the file's name.
        return error.errno == errno.ENOMEM
    return isinstance(error, MemoryError) or bool(_NO_MEMORY.search(str(error)))


def decode_each(
    items: Iterable[Item], work: Callable[[Item], Result], ahead: int = 128
) -> Iterator[Result]:
    """The results in order, within the memory that there is. They must not hold the scans.

    Every usable core works on the items `ahead` while the caller is busy with a result. Work that
    runs out of memory beside other work is done again alone, so the results never depend on what
    was decoded at the same moment.
    """

    def attempt(item: Item) -> list[Result]:
        """If its scan proves large, other large ones wait until all the work on it has ended."""
        try:
            with ExitStack() as held:
                _work.set(held)  # For this reader's thread alone.
                return [work(item)]
        except Exception as error:
            if is_out_of_memory(error):
                return []
            raise

    readers = ThreadPoolExecutor(usable_cores())
    begun = ((item, readers.submit(attempt, item)) for item in items)
    try:
        queue = deque(islice(begun, max(ahead, usable_cores())))
        while queue:
            item, future = queue.popleft()
            if not (done := future.result()):
                wait([other for _, other in queue])
                done = [work(item)]
            queue.extend(islice(begun, 1))
            yield done[0]
    finally:
        readers.shutdown(cancel_futures=True)


def make_room(path: Path, voxels: int) -> None:
    """Call before decoding. A container's limit kills without a word, so it is checked first."""
    need = voxels * _BYTES
    if need <= _ALWAYS_FITS:
        return
    machine = psutil.virtual_memory()
    held = _work.get()
    share = _SMALL_SHARE / max(usable_cores(), 4)
    if held is not None and need > share * min([machine.available, *_room_under_limits()]):
        held.enter_context(_large)
    # The machine as a whole can swap.
    if need > (room := min([machine.total, *_room_under_limits()])):
        figures = f": it takes about {need / 1e9:.2f} GB, and {max(room, 0) / 1e9:.2f} GB is free"
        raise OutOfMemoryError.reading(path, figures)


def _room_under_limits() -> Iterator[int]:
    """Bytes left under each limit: `ulimit`, and those of a container or a batch system's job."""
    process = psutil.Process()
    if psutil.LINUX:
        used = process.memory_info()
        for kind, taken in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                yield limit - taken
    with suppress(OSError):
        for line in _OWN_GROUPS.read_text(encoding="utf-8").splitlines():
            _, controller, name = line.split(":", 2)
            if controller in _GROUP_FILES:
                group = PurePosixPath(name.lstrip("/"))
                for level in (group, *group.parents):
                    yield from _room_in_group(_GROUPS / controller / level, controller)


def _room_in_group(folder: Path, controller: str) -> Iterator[int]:
    limit, used, prefix = _GROUP_FILES[controller]
    with suppress(OSError, ValueError):  # No limit is written as "max".
        room = int((folder / limit).read_bytes()) - int((folder / used).read_bytes())
        counts = dict(map(str.split, (folder / "memory.stat").read_text("utf-8").splitlines()))
        yield room + sum(
            int(counts.get(f"{prefix}{age}_file", 0)) for age in ("active", "inactive")
        )
