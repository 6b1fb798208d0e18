"""Run GDCM in child processes, one for each thread that needs it at the same moment.

GDCM is the one permissively licensed decoder here for lossless and 12-bit JPEG. It prints to the
terminal on sound 12-bit files and aborts its process on some damaged ones.
"""

import atexit
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress

from sites.imaging import gdcm_worker
from sites.imaging.gdcm_worker import REPLY, REQUEST

# After these GDCM fills in the rest of the frame, and reports success.
_DAMAGE = re.compile(r"premature end|bad Huffman|instead of RST", re.IGNORECASE)
_KILLED = -9
"""How a process ends when the system takes its memory back."""


class _Worker:
    def __init__(self) -> None:
        self.log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (lives as long as the worker)
        # -P keeps this package's file names from shadowing modules that GDCM imports.
        self.process = subprocess.Popen(
            [sys.executable, "-P", gdcm_worker.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
        )

    def decode(self, request: bytes) -> bytes:
        assert self.process.stdin
        assert self.process.stdout
        with suppress(OSError):
            self.process.stdin.write(request)
            self.process.stdin.flush()
        reply = self.process.stdout.read(REPLY.size)
        pixels = self.process.stdout.read(REPLY.unpack(reply)[0]) if reply else b""
        self.log.seek(0)
        printed = self.log.read().decode(errors="replace").strip()
        self.log.seek(0)
        self.log.truncate()
        if not reply and self.process.wait() == _KILLED:
            raise MemoryError
        if not pixels or _DAMAGE.search(printed):
            last_line = printed.rpartition("\n")[2]
            raise ValueError(f"the JPEG decoder failed: {last_line}")
        return pixels

    def stop(self) -> None:
        self.process.kill()
        with suppress(OSError):
            self.process.communicate()
        self.log.close()


# A list's append and pop are atomic, so no two threads get the same worker.
_idle: list[_Worker] = []


def decode_with_gdcm(frame: bytes, syntax: str, layout: Sequence[int]) -> bytes:
    """The samples of one frame, pixel by pixel. `layout` is the first six fields of `REQUEST`."""
    worker = _take()
    try:
        pixels = worker.decode(REQUEST.pack(*layout, len(frame), syntax.encode()) + frame)
    except BaseException:
        worker.stop()
        raise
    _idle.append(worker)
    return pixels


def _take() -> _Worker:
    with suppress(IndexError):
        # Ctrl-C reaches idle workers too.
        while (worker := _idle.pop()).process.poll() is not None:
            worker.stop()
        return worker
    return _Worker()


@atexit.register
def _stop_all() -> None:
    while _idle:
        _idle.pop().stop()
