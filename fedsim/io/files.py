"""Files that are either whole or absent, whenever the process dies."""

import os
import uuid
from pathlib import Path


def write_atomically(
    path: Path, content: bytes, *, durable: bool = True, secret: bool = False
) -> None:
    """Replace `path` in one step. `durable` also waits for the disk, to survive a power cut.

    Only its owner can read a `secret`, from its first byte.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    mode = 0o600 if secret else 0o666
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
