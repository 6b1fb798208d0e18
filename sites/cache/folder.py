"""Where a site keeps features and training state, and the limit on their size."""

import math
import os
import shutil
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import platformdirs
from filelock import FileLock, Timeout

from fedsim.errors import InputError

# The Cache Directory Tagging standard: backup tools pass such a folder by, and so does fedsim.
_TAG = "Signature: 8a477f597d28d172789f06886806bc55\n"
REPLACEABLE = {"features": "Features of images", "demos": "Demo data"}
PARTS = REPLACEABLE | {
    "runs": "Case lists, training state and statistics",
    "splits": "Each patient's split",
    "accounts": "What simulated sites have spent",
    "scores": "Scores for each case",
    "tables": "Tables that were given from Python",
}
"""A cache's own sub-folders, and what each holds."""
_VARIABLE, _DEFAULT_GB = "FEDSIM_CACHE_GB", 20
# Some file systems keep times to two seconds.
_CLOCK_SLACK = 2


def cache_path(given: Path | None = None) -> Path:
    """`given`, else FEDSIM_CACHE, else the user's cache folder. It may not exist."""
    chosen = given or os.environ.get("FEDSIM_CACHE") or platformdirs.user_cache_dir("fedsim")
    return Path(chosen).expanduser().resolve()


def cache_folder(given: Path | None = None) -> Path:
    """`cache_path`, made if need be, for its user alone."""
    folder = cache_path(given)
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not any(folder.iterdir()):
            (folder / "CACHEDIR.TAG").write_text(_TAG, encoding="ascii")
            with suppress(OSError):  # It is another user's, or on a disk without permissions.
                folder.chmod(0o700)
    except OSError as error:
        raise InputError(
            f"Cannot make the cache folder {folder}: {error.strerror}. Name another with --cache."
        ) from error
    return folder


@contextmanager
def in_use(cache: Path) -> Iterator[None]:
    """Keep `fedsim cache` from erasing anything. Any number of runs may do so at once."""
    own = cache / "locks" / f"{uuid.uuid4().hex}.user"
    with _gate(cache):
        held = FileLock(own).acquire()
    try:
        with held:
            yield
    finally:
        with suppress(OSError):
            own.unlink()


@contextmanager
def unused(cache: Path) -> Iterator[None]:
    """Refuse if a run uses the cache, and make new ones wait. A killed run holds no lock."""
    with _gate(cache):
        for user in (cache / "locks").glob("*.user"):
            try:
                FileLock(user).acquire(timeout=0).lock.release()
            except Timeout:
                raise InputError(
                    f"A run or a site's node is using {cache}, so nothing was erased. "
                    "Wait for it to end, or stop it first."
                ) from None
            user.unlink(missing_ok=True)
        yield


@contextmanager
def _gate(cache: Path) -> Iterator[None]:
    try:
        held = FileLock(cache / "locks" / "gate").acquire()
    except OSError as error:
        raise InputError(
            f"Cannot write to the cache folder {cache}: {error.strerror}. "
            "Name another with --cache."
        ) from error
    with held:
        yield


def measure_and_erase(given: Path | None, erased: Collection[str]) -> tuple[Path, dict[str, int]]:
    """The cache's folder, and the bytes that each part held before those `erased` went."""
    if given and not given.expanduser().is_dir():
        raise InputError(f"{given} is not a folder. Give the one that runs were given as --cache.")
    folder = cache_folder(given)
    if not (folder / "CACHEDIR.TAG").exists():
        raise InputError(
            f"{folder} held other files before fedsim used it, or is no cache, so nothing in it "
            f"is touched. A cache's own sub-folders are {', '.join(PARTS)}: erase them by hand."
        )
    with unused(folder) if erased else nullcontext():
        sizes = {part: sum(f.st_size for f in _files_in(folder / part).values()) for part in PARTS}
        for part in erased:
            _erase(folder / part)
    return folder, sizes


def _erase(folder: Path) -> None:
    try:
        if folder.exists():
            shutil.rmtree(folder)
    except OSError as error:
        raise InputError(
            f"Cannot erase all of {folder}: {error.strerror or error}. Erase the rest by hand."
        ) from error


def limit() -> float:
    """In bytes."""
    text = os.environ.get(_VARIABLE) or str(_DEFAULT_GB)
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text) * 1e9
    raise InputError(f"{_VARIABLE} is '{text}'. Set it to a number of gigabytes, such as 20.")


def _files_in(folder: Path) -> dict[Path, os.stat_result]:
    found = {}
    for parent, _, names in os.walk(folder):
        for path in (Path(parent, name) for name in names):
            with suppress(FileNotFoundError):  # Another run may be trimming too.
                found[path] = path.lstat()
    return found


def trim(folder: Path, most: float, spare_since: float) -> None:
    """Remove the files that were used longest ago, but none used since the time `spare_since`."""
    files = _files_in(folder)
    excess = sum(facts.st_size for facts in files.values()) - most
    for path, facts in sorted(files.items(), key=lambda file: file[1].st_mtime):
        if excess <= 0 or facts.st_mtime >= spare_since - _CLOCK_SLACK:
            return
        with suppress(OSError):  # It is gone, or on Windows another run has it open.
            path.unlink()
        excess -= facts.st_size
