"""The synthetic federations behind `--demo`, generated once into the cache folder."""

import shutil
from pathlib import Path
from pkgutil import resolve_name

from filelock import FileLock

from fedsim.errors import InputError, suggest
from sites.imaging.guard import load

# A generator whose output changes needs a new folder name, or old copies would stay in use.
_DEMOS = {
    "lesions": ("lesions-3", "sites.demos.hospitals:write_hospitals"),
    "lesion-masks": ("lesion-masks-1", "sites.demos.hospitals:write_masked_hospitals"),
    "lesion-views": ("lesion-views-1", "sites.demos.views:write_views"),
    "lesion-findings": ("lesion-findings-1", "sites.demos.relabelled:write_findings"),
    "lesion-grades": ("lesion-grades-1", "sites.demos.relabelled:write_grades"),
    "cyst-3d": ("cyst-3d-1", "sites.demos.centres:write_centres"),
}


def demo_folder(name: str, cache: Path) -> Path:
    if name not in _DEMOS:
        raise InputError(f"Unknown demo '{name}'. {suggest(name, _DEMOS)}")
    folder_name, generator = _DEMOS[name]
    folder = cache / "demos" / folder_name
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            partial = folder.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            load("pydicom")
            load("nibabel")
            resolve_name(generator)(partial)
            partial.rename(folder)
    return folder
