"""Find the file or series folder that a table's cell names."""

import os
import re
import unicodedata
from collections import defaultdict
from functools import cached_property
from pathlib import Path, PurePosixPath

from fedsim.errors import first_few
from sites.catalogue.files import looks_like_mask, site_files, without_suffix
from sites.imaging.formats import detect_format


class FileFinder:
    """A name may lack its extension or its leading folders, and be in any letter case."""

    def __init__(self, site: Path) -> None:
        self._site = site

    def find(self, typed: str, *, mask: bool = False) -> str:
        """From the site's folder; as typed if nothing fits. Raises ValueError if several do."""
        name = PurePosixPath(typed.replace("\\", "/")).as_posix()
        if self.has(name) and not ((self._site / name).is_dir() and name in self._wrappers):
            return name
        if re.match(r"/|[A-Za-z]:/", name) or name.startswith(f"{self._site.name}/"):
            return self._moved(name, mask)
        if not (found := self.matches(name)):
            return name
        fitting = [file for file in found if looks_like_mask(file) == mask]
        if not fitting and (mask or looks_like_mask(name)):
            fitting = found
        if len(fitting) > 1:
            raise ValueError(
                f"'{typed}' could be {first_few(fitting)}. Give its folder and its extension."
            )
        return fitting[0] if fitting else name

    def has(self, name: str) -> bool:
        # Unlike Path.exists, this takes a name that is too long for one that is not there.
        return os.path.lexists(os.path.join(self._site, name))  # noqa: PTH118 (for speed)

    def matches(self, name: str) -> list[str]:
        return self._index.get(_key(name), [])

    def _moved(self, name: str, mask: bool) -> str:
        """A path from another computer, or from above the site, holds the site's own name."""
        _, found, rest = f"/{name}".rpartition(f"/{self._site.name}/")
        return self.find(rest, mask=mask) if found else name

    @cached_property
    def _files(self) -> list[str]:
        return list(site_files(self._site))

    @cached_property
    def _folders(self) -> dict[str, list[str]]:
        """Each with the files at any depth below it."""
        folders = defaultdict(list)
        for file in self._files:
            for folder in PurePosixPath(file).parents[:-1]:
                folders[str(folder)].append(file)
        return folders

    @cached_property
    def _wrappers(self) -> set[str]:
        """Folders that are named for an image, and hold no DICOM besides it, so are no series."""
        stems = {_stem(file) for file in self._files if not looks_like_mask(file)}
        return {
            folder
            for folder, files in self._folders.items()
            if (name := folder.rpartition("/")[2]) in stems
            and not any(
                _stem(file) != name and detect_format(self._site / file) == "DICOM"
                for file in files
            )
        }

    @cached_property
    def _index(self) -> dict[str, list[str]]:
        """Every file and folder, under each ending of its path. One walk serves all rows."""
        index = defaultdict(list)
        for file in (*self._files, *sorted(self._folders.keys() - self._wrappers)):
            for name in {_key(file), _key(without_suffix(file))}:
                while name:
                    index[name].append(file)
                    name = name.partition("/")[2]
        return dict(index)


def _key(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _stem(file: str) -> str:
    return without_suffix(file).rpartition("/")[2]
