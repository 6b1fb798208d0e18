"""The synthetic federations behind `--demo`, generated once into the cache folder."""

import shutil
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from fedsim.errors import InputError, suggest
from sites.datasets.hospitals import write_hospitals

DEFAULT_DEMO = "lesions"

# A generator whose output changes needs a new folder name, or old copies would stay in use.
_DEMOS: dict[str, tuple[str, Callable[[Path], None]]] = {
    "lesions": ("lesions-1", write_hospitals),
}


def demo_folder(name: str, cache: Path) -> Path:
    if name not in _DEMOS:
        raise InputError(f"Unknown demo '{name}'. {suggest(name, _DEMOS)}")
    folder_name, write = _DEMOS[name]
    folder = cache / "demos" / folder_name
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            partial = folder.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            write(partial)
            partial.rename(folder)
    return folder
