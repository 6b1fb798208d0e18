"""Where a site keeps features and training state. It is patient data, so not in the workspace."""

import os
from contextlib import suppress
from pathlib import Path

import platformdirs

from fedsim.errors import InputError

# The Cache Directory Tagging standard: backup tools pass such a folder by, and so does fedsim.
_TAG = "Signature: 8a477f597d28d172789f06886806bc55\n"


def cache_folder(given: Path | None = None) -> Path:
    """`given`, else FEDSIM_CACHE, else the user's cache folder; made if need be, for them alone."""
    chosen = given or os.environ.get("FEDSIM_CACHE") or platformdirs.user_cache_dir("fedsim")
    folder = Path(chosen).expanduser().resolve()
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
