"""Sites that are folders of images, named for their classes."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from sites.case import SPLIT_NAMES, Case, Split
from sites.errors import DataError
from sites.imaging.pictures import SUFFIXES
from sites.labels import class_name

_NOT_DATA = {"__MACOSX", "__pycache__", "@eaDir", "fedsim-runs", "lost+found"}


def is_clutter(path: Path) -> bool:
    """Whether an operating system or a tool left `path` behind."""
    return path.name.startswith(".") or path.name in _NOT_DATA


def cases_in_folders(site: Path, aliases: Mapping[str, str]) -> list[Case]:
    """Cases from CLASS/image.png, or from train/CLASS/image.png beside test/ and validation/."""
    files = [path.relative_to(site) for path in _images(site)]
    if not any(len(file.parts) > 1 for file in files):
        raise DataError(
            [
                f"{site} has neither a labels.csv nor class folders with images. Add a table "
                "with the columns file and label, or put each class's images in a sub-folder."
            ]
        )
    by_split = all(file.parts[0].lower() in SPLIT_NAMES for file in files)
    cases, problems = [], []
    for file in files:
        split: Split | None = SPLIT_NAMES[file.parts[0].lower()] if by_split else None
        folders = file.parts[1:-1] if by_split else file.parts[:-1]
        if folders:
            cases.append(Case(file.as_posix(), class_name(folders[0], aliases), split=split))
        else:
            problems.append(f"{site / file} is in no class folder. Move it into one.")
    if {case.label for case in cases} in ({"images"}, {"images", "masks"}):
        problems.append(f"{site} has images but no labels. Add a labels.csv with file and label.")
    if problems:
        raise DataError(problems)
    return cases


def _images(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if is_clutter(path):
            continue
        if path.is_dir():
            yield from _images(path)
        elif path.suffix.lower() in SUFFIXES:
            yield path
