"""Files that are either whole or absent, whenever the process dies."""

import os
import sys
import time
import uuid
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

_PAUSES = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 1, 2)


def write_atomically(
    path: Path, content: bytes, *, durable: bool = True, secret: bool = False
) -> None:
    """Replace `path` in one step. `durable` also waits for the disk, to survive a power cut.

    Only its owner can read a `secret`, from its first byte.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    folder, mode = path.parent, 0o600 if secret else 0o666
    with ExitStack() as stack:
        if secret and sys.platform == "win32":
            # There a file has no mode. It takes the rights of the folder that it is made in, and
            # keeps them when it moves. A temporary folder is private from Python 3.12.4.
            folder = Path(stack.enter_context(TemporaryDirectory(prefix=".", dir=folder)))
        partial = folder / f".{uuid.uuid4().hex}.partial"
        stack.callback(remove, partial)
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        move(partial, path)


def move(source: Path, target: Path) -> None:
    """In place of any file at `target`."""
    _once_closed(lambda: source.replace(target))


def remove(file: Path) -> None:
    """If it is there."""
    _once_closed(lambda: file.unlink(missing_ok=True))


def _once_closed(change: Callable[[], object]) -> None:
    """Windows refuses while a file is open, be it in the dashboard or in a virus scanner."""
    for pause in _PAUSES if sys.platform == "win32" else ():
        with suppress(PermissionError):
            change()
            return
        time.sleep(pause)
    change()
