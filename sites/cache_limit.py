"""Keep the cached features under a size."""

import math
import os
from contextlib import suppress
from pathlib import Path

from fedsim.errors import InputError

_VARIABLE, _DEFAULT_GB = "FEDSIM_CACHE_GB", 20
# Some file systems keep times to two seconds.
_CLOCK_SLACK = 2


def limit() -> float:
    """In bytes."""
    text = os.environ.get(_VARIABLE) or str(_DEFAULT_GB)
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text) * 1e9
    raise InputError(f"{_VARIABLE} is '{text}'. Set it to a number of gigabytes, such as 20.")


def files_in(folder: Path) -> dict[Path, os.stat_result]:
    found = {}
    for parent, _, names in os.walk(folder):
        for path in (Path(parent, name) for name in names):
            with suppress(FileNotFoundError):  # Another run may be trimming too.
                found[path] = path.lstat()
    return found


def trim(folder: Path, most: float, spare_since: float) -> None:
    """Remove the files that were used longest ago, but none used since the time `spare_since`."""
    files = files_in(folder)
    excess = sum(facts.st_size for facts in files.values()) - most
    for path, facts in sorted(files.items(), key=lambda file: file[1].st_mtime):
        if excess <= 0 or facts.st_mtime >= spare_since - _CLOCK_SLACK:
            return
        with suppress(OSError):  # It is gone, or on Windows another run has it open.
            path.unlink()
        excess -= facts.st_size
