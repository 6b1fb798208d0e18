"""What a site's container is shown of this machine: its own files, where its table looks for them.

Nothing is copied. A folder is mounted whole if all that it holds is the site's, and otherwise each
file is mounted by itself.
"""

import os
import posixpath
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from fedsim.errors import InputError
from server.embedded import Reach

MOST_MOUNTS = 4000
"""For one container. The time that Docker takes to start it grows faster than their number."""

_Mounts = dict[PurePosixPath, Path]

_MIRROR = PurePosixPath("/mirror")
_TAKEN = {"bin", "dev", "etc", "kit", "lib", "mirror", "models", "proc", "root", "sbin", "sys"}
_TAKEN |= {"table", "turns", "usr", "weights"}
_ABOUT_THE_FOLDER = {".ds_store", "desktop.ini", "dicomdir", "thumbs.db"}


class View(NamedTuple):
    spec: dict[str, Any]
    """The site as its container sees it."""
    mounts: dict[str, Path]
    foreign: int
    """How many files of others `whole_folders` lets it see."""


def view_of(spec: Mapping[str, Any], reach: Reach, *, whole_folders: bool) -> View:
    """With `whole_folders`, a site that needs too many mounts sees other files beside its own."""
    folder, moved = Path(spec["path"]), dict(spec)
    # A table may name files by a path through the site's folder, so that keeps its name.
    home = PurePosixPath("/data", folder.name) if reach.is_contained else _home(folder, reach)
    mounts = {home: folder} if reach.is_contained else _placed(spec["name"], home, reach)
    if table := reach.table:
        if inside := table.is_relative_to(folder.resolve()):
            moved["table"] = table.relative_to(folder.resolve()).as_posix()
        elif any(target.is_relative_to(home) for target in mounts):
            moved["table"] = f"/table/{table.name}"
        else:  # A site must find its folder, and a mount makes the folders above it.
            moved["table"] = table.name
        if not (reach.is_contained and inside):
            mounts[home / moved["table"]] = table
    mounts, foreign = _gathered(mounts), 0
    if len(mounts) > MOST_MOUNTS and whole_folders:
        mounts = _widened(mounts)
        foreign = _count_foreign(mounts, reach)
    if len(mounts) > MOST_MOUNTS:
        advice = "" if whole_folders else " Or let it see those others too, with --whole-folders."
        raise InputError(
            f"Site '{spec['name']}' has files that lie among others, or behind links, such as "
            f"{max(mounts.values(), key=lambda path: len(path.parts))}. To show its container only "
            f"its own would take {len(mounts):,} mounts, and the limit is {MOST_MOUNTS:,}. Give "
            f"each site's files a folder of their own, and name them there in its table.{advice}"
        )
    named = {str(target): source for target, source in sorted(mounts.items())}
    return View(moved | {"path": str(home)}, named, foreign)


def _home(folder: Path, reach: Reach) -> PurePosixPath:
    """With as many of the folders above it as its table climbs out of."""
    climbs = (posixpath.normpath(name).split("/").count("..") for name in reach.files)
    names = [*folder.resolve().parts[1:-1], folder.name]
    return _MIRROR.joinpath(*names[-1 - max(climbs, default=0) :])


def _placed(site: str, home: PurePosixPath, reach: Reach) -> _Mounts:
    mounts = {}
    for name, source in reach.files.items():
        target = PurePosixPath(posixpath.normpath(home / name))
        if name.startswith("/") and target.parts[1] in _TAKEN:
            raise InputError(
                f"The table of site '{site}' names {name}, but its container has a "
                f"/{target.parts[1]} of its own. Write the path from the site's folder, with ../"
            )
        mounts[target] = source
    return mounts


def _gathered(mounts: _Mounts) -> _Mounts:
    """With each folder in place of its content, where all of that is mounted anyway."""
    for depth in _depths(mounts):
        for folder, (source, targets) in _folders(mounts, depth).items():
            names = {target.name for target in targets if target.parent == folder}
            if len(names) == len(targets) and _holds_only(source, names):
                _replace(mounts, targets, folder, source)
    return mounts


def _holds_only(folder: Path, names: set[str]) -> bool:
    try:
        others = {entry.name for entry in folder.iterdir()} - names
    except PermissionError:  # As a home folder may be passed through, but not listed.
        return False
    return {name.lower() for name in others} <= _ABOUT_THE_FOLDER


def _widened(mounts: _Mounts) -> _Mounts:
    """The innermost and fullest folders first, and no more of them than it takes."""
    for depth in _depths(mounts):
        fullest = sorted(_folders(mounts, depth).items(), key=lambda each: -len(each[1][1]))
        for folder, (source, targets) in fullest:
            if len(mounts) > MOST_MOUNTS and len(targets) > 1:
                _replace(mounts, targets, folder, source)
    return mounts


def _depths(mounts: _Mounts) -> range:
    """Of the folders that may be mounted, in parts. One at the top may be the container's own."""
    return range(max(len(target.parts) for target in mounts) - 1, 2, -1)


def _folders(mounts: _Mounts, depth: int) -> dict[PurePosixPath, tuple[Path, list[PurePosixPath]]]:
    """Those whose mounts all lie, under the same names, in one folder of this machine."""
    below = defaultdict(list)
    for target in mounts:
        if len(target.parts) > depth:
            below[PurePosixPath(*target.parts[:depth])].append(target)
    found = {}
    for folder, targets in below.items():
        source = Path(*mounts[targets[0]].parts[: depth - len(targets[0].parts)])
        if all(mounts[each] == source.joinpath(*each.parts[depth:]) for each in targets):
            found[folder] = source, targets
    return found


def _replace(
    mounts: _Mounts, targets: list[PurePosixPath], folder: PurePosixPath, source: Path
) -> None:
    for target in targets:
        del mounts[target]
    mounts[folder] = source


def _count_foreign(mounts: _Mounts, reach: Reach) -> int:
    own = {*reach.files.values(), reach.table}
    walks = (step for source in mounts.values() for step in os.walk(source))
    return sum(Path(parent, name) not in own for parent, _, names in walks for name in names)
