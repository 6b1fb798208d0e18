"""Decode JPEG frames with GDCM in child processes, because some damaged files abort it.

A crash breaks a whole executor, so each has one process, and one frame at a time. They are loky's,
as the standard library's would run a user's script again unless it has a `__main__` guard.
"""

import multiprocessing
import os
import re
import signal
import tempfile
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from multiprocessing.util import Finalize
from pathlib import Path

from sites.imaging.guard import load

# After these GDCM fills in the rest of the frame, and reports success.
_DAMAGE = re.compile(r"premature end|bad Huffman|instead of RST", re.IGNORECASE)
_LONGEST_SECONDS = 300
_ENVIRONMENT = {
    "PYTHONSAFEPATH": "1",  # Nothing is imported from the current folder, which may be the data.
    "PYTHONWARNINGS": "ignore",  # Else loky reports the locks that it frees for a killed parent.
    "PYTHONFAULTHANDLER": "",  # The last line of a crash must be GDCM's.
    "LOKY_MAX_MEMORY_LEAK_SIZE": "1e18",  # A large frame is no leak.
}
_starting = threading.Lock()


class _Worker:
    def __init__(self) -> None:
        from loky import ProcessPoolExecutor

        self._log = tempfile.NamedTemporaryFile(buffering=0, delete=False)  # noqa: SIM115
        # Nothing is sent along it: the child only learns that we have ended.
        self._lifeline, lifeline = multiprocessing.Pipe()
        with lifeline, _fit_to_start():
            self._pool = ProcessPoolExecutor(
                1, initializer=_prepare, initargs=(self._log.name, lifeline)
            )
            # Not `atexit`, which a process of `multiprocessing` skips, to wait for its children.
            self.stop = Finalize(None, self._stop, exitpriority=20)
            self._pool.submit(int)  # The first task starts the process.

    def decode(self, frame: bytes, syntax: str, layout: Sequence[int], *, fresh: bool) -> bytes:
        try:
            task = self._pool.submit(_decode, frame, syntax, layout)
            pixels: bytes = task.result(_LONGEST_SECONDS)
        except TimeoutError:
            raise ValueError(f"the JPEG decoder hung for {_LONGEST_SECONDS} seconds") from None
        except BrokenExecutor as error:
            if not fresh:
                raise
            if "SIGKILL" in str(error):  # How a process ends when the system takes its memory back.
                raise MemoryError("out of memory") from None  # pydicom passes on only the words.
            pixels = b""
        self._log.seek(0)
        printed = self._log.read().decode(errors="replace").strip()
        self._log.truncate(0)
        if not pixels or _DAMAGE.search(printed):
            last_line = printed.rpartition("\n")[2]
            raise ValueError(f"the JPEG decoder failed: {last_line}")
        return pixels

    def _stop(self) -> None:
        self._pool.shutdown(kill_workers=True)
        self._log.close()
        with suppress(OSError):
            Path(self._log.name).unlink()


# By process, as a fork cannot use its parent's. No two threads pop the same worker from a list.
_idle: dict[int, list[_Worker]] = defaultdict(list)


def decode_with_gdcm(frame: bytes, syntax: str, layout: Sequence[int]) -> bytes:
    """The samples of one frame, pixel by pixel.

    `layout` is columns, rows, samples, bits allocated, bits stored and whether they are signed.
    """
    idle = _idle[os.getpid()]

    def decode(worker: _Worker, *, fresh: bool) -> bytes:
        try:
            pixels = worker.decode(frame, syntax, layout, fresh=fresh)
        except BaseException:
            worker.stop()
            raise
        idle.append(worker)
        return pixels

    # An idle one may have been ended by anything, so only a fresh one's end is the frame's fault.
    with suppress(IndexError, BrokenExecutor):
        return decode(idle.pop(), fresh=False)
    return decode(_Worker(), fresh=True)


@contextmanager
def _fit_to_start() -> Iterator[None]:
    """The environment is set here, and not by loky, so that its helper processes get it too.

    A daemon, such as a `DataLoader`'s worker, may start no child lest it be orphaned. Ours is not.
    """
    with _starting:
        own = multiprocessing.current_process()
        daemon, before = own.daemon, {name: os.environ.get(name) for name in _ENVIRONMENT}
        own.daemon = False
        os.environ.update(_ENVIRONMENT)
        try:
            yield
        finally:
            own.daemon = daemon
            for name, value in before.items():
                if value is None:
                    del os.environ[name]
                else:
                    os.environ[name] = value


def _prepare(log: str, lifeline: Connection) -> None:
    """In the child: print to `log`, and end when the parent does, however that ends."""

    def end_with_parent() -> None:
        with suppress(OSError):
            lifeline.poll(None)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to act on.
    os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), 1)
    os.dup2(1, 2)
    with suppress(OSError):  # Windows keeps the name of a file that is open.
        Path(log).unlink()
    threading.Thread(target=end_with_parent, daemon=True).start()


def _decode(frame: bytes, syntax: str, layout: Sequence[int]) -> bytes:
    load("gdcm")
    import gdcm

    columns, rows, samples, allocated, stored, signed = layout
    piece = gdcm.Fragment()
    piece.SetByteStringValue(frame)
    pieces = gdcm.SequenceOfFragments.New()
    pieces.AddFragment(piece)
    pixel_data = gdcm.DataElement(gdcm.Tag(0x7FE0, 0x0010))
    pixel_data.SetValue(pieces.__ref__())

    # RGB here asks for the samples as stored: colour is converted later, and once.
    colour = gdcm.PhotometricInterpretation
    image = gdcm.Image()
    image.SetNumberOfDimensions(2)
    image.SetDimensions((columns, rows, 1))
    image.SetPixelFormat(gdcm.PixelFormat(samples, allocated, stored, stored - 1, signed))
    image.SetPhotometricInterpretation(colour(colour.RGB if samples == 3 else colour.MONOCHROME2))
    image.SetTransferSyntax(gdcm.TransferSyntax(gdcm.TransferSyntax.GetTSType(syntax)))
    image.SetDataElement(pixel_data)
    # The binding hands bytes over as text.
    pixels: str = image.GetBuffer() or ""
    return pixels.encode("utf-8", "surrogateescape")
