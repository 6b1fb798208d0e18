"""Which files each site reads, for a deployment that shows it no others."""

from collections.abc import Iterator, Sequence
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from sites.catalogue.case import Case, Listing
from sites.catalogue.spec import SiteSpec


class Reach(NamedTuple):
    files: dict[str, Path]
    """Each as the site names it from its folder, and where it really lies."""
    table: Path | None
    is_contained: bool
    """Whether its folder would serve it anywhere, and holds nothing of another site."""


def reach_of(sites: Sequence[SiteSpec], task: str) -> dict[str, Reach]:
    files = {site.name: _files(site, task) for site in sites}
    folders = {site.name: site.path.resolve() for site in sites}
    used = {
        name: {folders[name], *folders[name].parents}.union(*(f.parents for f in own.values()))
        for name, own in files.items()
    }
    reach = {}
    for site in sites:
        own, folder = files[site.name], folders[site.name]
        is_shared = any(folder in theirs for name, theirs in used.items() if name != site.name)
        is_contained = not is_shared and all(_stays_in(folder, name) for name in own)
        reach[site.name] = Reach(own, _table(site, task), is_contained)
    return reach


def _files(site: SiteSpec, task: str) -> dict[str, Path]:
    from sites.catalogue.survey import survey

    names = (name for case in survey(site, task).cases for name in _names(site.path, case))
    return {name: (site.path / name).resolve() for name in names}


def _names(site: Path, case: Case) -> Iterator[str]:
    """With the slices in a series' folder, and the voxels beside a header."""
    from sites.imaging.formats import folder_files, scan_files

    yield from case.parts
    for name in filter(None, ("" if case.parts else case.file, case.mask)):
        if (path := site / name).is_dir():
            yield from (f"{name}/{f.relative_to(path).as_posix()}" for f in folder_files(path))
        elif path.exists():
            yield from (Path(name).with_name(file.name).as_posix() for file in scan_files(path))


def _stays_in(folder: Path, name: str) -> bool:
    """Also once `folder` has moved, which breaks a link that holds a full path."""
    path = folder / name
    if name.startswith("../") or not path.resolve().is_relative_to(folder):
        return False
    steps = takewhile(lambda step: step != folder, (path, *path.parents))
    return not any(step.is_symlink() and step.readlink().is_absolute() for step in steps)


def _table(site: SiteSpec, task: str) -> Path | None:
    from fedsim.tasks import TASKS
    from sites.catalogue.tables.cases import list_table

    table, _ = list_table(site, Listing(TASKS[task]))
    return table.path.resolve() if table else None
