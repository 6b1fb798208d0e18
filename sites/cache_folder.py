"""Where a site keeps features and training state. It is patient data, so not in the workspace."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs
from filelock import FileLock, Timeout

from fedsim.errors import InputError

# The Cache Directory Tagging standard: backup tools pass such a folder by, and so does fedsim.
_TAG = "Signature: 8a477f597d28d172789f06886806bc55\n"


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
