"""A pydicom decoding plugin for lossy and lossless JPEG."""

import atexit
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from io import BytesIO
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from sites.imaging.dicom import gdcm_worker
from sites.imaging.dicom.gdcm_worker import REPLY, REQUEST

if TYPE_CHECKING:
    from pydicom.pixels.decoders.base import DecodeRunner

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


_BASELINE = "1.2.840.10008.1.2.4.50"
_LOSSY = (_BASELINE, "1.2.840.10008.1.2.4.51")
_LOSSLESS = ("1.2.840.10008.1.2.4.57", "1.2.840.10008.1.2.4.70")


def is_available(uid: str) -> bool:
    return uid in _LOSSY + _LOSSLESS


def decode_frame(frame: bytes, runner: "DecodeRunner") -> bytes:
    # Both decoders return samples pixel by pixel, whatever the header says.
    runner.set_option("planar_configuration", 0)
    if runner.transfer_syntax == _BASELINE and runner.bits_allocated == 16:
        return np.frombuffer(_decode_with_pillow(frame, runner), np.uint8).astype("<u2").tobytes()
    if runner.transfer_syntax in _LOSSY and runner.bits_allocated == 8:
        return _decode_with_pillow(frame, runner)
    layout = (
        runner.columns,
        runner.rows,
        runner.samples_per_pixel,
        runner.bits_allocated,
        runner.bits_stored,
        runner.pixel_representation,
    )
    return decode_with_gdcm(frame, runner.transfer_syntax, layout)


def _decode_with_pillow(frame: bytes, runner: "DecodeRunner") -> bytes:
    with Image.open(BytesIO(frame), formats=["JPEG"]) as image:
        if image.mode == "RGB":
            transform = image.info.get("adobe_transform")
            components = bytes(layer[0] for layer in getattr(image, "layer", ()))
            if transform or "jfif" in image.info or components == b"RGB":
                # The stream names its own colour space, so Pillow converts and pydicom must not.
                runner.set_option("photometric_interpretation", "RGB")
            elif transform is None:
                # Pillow would guess. This keeps the samples as stored, for the header to decide.
                image.draft("YCbCr", image.size)
        return image.tobytes()
