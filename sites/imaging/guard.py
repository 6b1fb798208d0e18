"""Load the medical libraries on first need, keep them quiet, and make their failures one error."""

import importlib
import logging
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Literal

from fedsim.errors import InputError
from sites.imaging.limits import OutOfMemoryError, is_out_of_memory

_importing = threading.Lock()


@cache
def load(package: Literal["gdcm", "highdicom", "nibabel", "pydicom"]) -> None:
    """Call this before importing any part of `package`.

    Each of the others imports GDCM, which imports whatever is named `dl` and fails if that is a
    user's own script or folder. The lock keeps threads from meeting in circular imports.
    """
    with _importing:
        own = sys.modules.get("dl")
        sys.modules["dl"] = None  # type: ignore[assignment]
        try:
            importlib.import_module(package)
        finally:
            del sys.modules["dl"]
            if own is not None:
                sys.modules["dl"] = own


_reading = ContextVar("reading", default=False)


class _MatchWhileReading(type):
    def __subclasscheck__(cls, subclass: type) -> bool:
        return _reading.get()


class _AnyWarningWhileReading(Warning, metaclass=_MatchWhileReading):
    """Stands for every warning in a thread that is reading, and for none elsewhere.

    `warnings.catch_warnings` swaps state that all threads share, so readers cannot use it.
    """


for _name in (
    "nibabel.global",
    "pydicom",
    "pydicom.pixels.decoders.base",
    "pydicom.pixels.utils",
    "tifffile",
    "imagecodecs",
):
    logging.getLogger(_name).addFilter(lambda _: not _reading.get())


def absent(path: Path | str) -> str:
    return f"{path} does not exist. Restore the file, or correct its name."


@contextmanager
def quiet() -> Iterator[None]:
    """Inside, this thread shows no warning."""
    if not warnings.filters or warnings.filters[0][2] is not _AnyWarningWhileReading:
        warnings.simplefilter("ignore", _AnyWarningWhileReading)
    token = _reading.set(True)
    try:
        yield
    finally:
        _reading.reset(token)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Inside, no warning is shown and every fault of the file is an `InputError` naming it."""
    try:
        with quiet():
            yield
    except (InputError, OutOfMemoryError):
        raise
    except FileNotFoundError as error:
        raise InputError(absent(path)) from error
    except PermissionError as error:
        raise InputError(f"{path} may not be read. Give this user read permission.") from error
    # Parsers meet damaged bytes with nearly every type of exception.
    except Exception as error:
        if is_out_of_memory(error):
            raise OutOfMemoryError.reading(path) from error
        cause = " ".join(str(error).split())[:200].rstrip(".") or type(error).__name__
        raise InputError(
            f"{path} is damaged or incomplete ({cause}). Replace it, or leave it out."
        ) from error
