"""The files in a site's folder, and which of them are masks or clutter."""

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath

from fedsim.errors import InputError
from sites.imaging.formats import DICOM_SUFFIXES, IMAGE_SUFFIXES

TABLE_NAMES = ("labels.csv", "labels.tsv", "labels.xlsx")

_DEEPEST = 100
_NOT_DATA = {"__macosx", "__pycache__", "@eadir", "fedsim-runs", "lost+found", "$recycle.bin"}
_NOT_DATA |= {"thumbs.db", "desktop.ini", "dicomdir", "system volume information"}
_OUR_FOLDERS = ("fedsim.db", "CACHEDIR.TAG")  # These mark a workspace and a cache.
_SUFFIX = re.compile(rf"(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))})\Z", re.IGNORECASE)
_MASK = r"masks?|segs?|segmentations?|gt|ground[ _-]?truths?"
_MASK_FOLDER = re.compile(rf"{_MASK}|labels(tr|ts)?|annotations?|.*[ _-](masks|segmentations)")
_MIXED_FOLDER = re.compile(r".*(images|[ _-](and|with|&))[ _-]+(masks|segmentations)")
_MASK_NAME = re.compile(rf"(.*[ _.-])?({_MASK})([ _-]?\d+)?|mask[ _-].*|labels?[ _-]?\d*")
# These also occur in the names of images and classes, so they mark a mask only beside its image.
_COMPANIONS = (
    re.compile(r"(.+)[ _-](?:labels?|lesion|tumou?r|other|roi|annotation|superpixels)[ _-]?\d*"),
    re.compile(rf"(.+?)[ _.-]?(?:{_MASK})(?:[^a-z/][^/]*)?"),
    re.compile(rf"(.*/)?(?:{_MASK}|labels?)[ _-]([^/]+)"),
    re.compile(rf"(.+)[ _-](?:{_MASK}|labels?)(/.+)"),
)


def is_clutter(path: Path) -> bool:
    """Whether an operating system or a tool left `path` behind."""
    return _is_clutter_name(path.name) or any(os.path.lexists(path / n) for n in _OUR_FOLDERS)


def _is_clutter_name(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in _NOT_DATA


def site_files(folder: Path, *, unreadable: Callable[[str], None] | None = None) -> Iterator[str]:
    """Every file at any depth, from `folder` and with forward slashes. Links are followed.

    What cannot be looked into raises `OSError`, or else is handed to `unreadable`.
    """

    def walk(below: str, above: tuple[str, ...]) -> Iterator[str]:
        if (real := os.path.realpath(folder / below)) in above:
            return
        if len(above) > _DEEPEST:
            raise InputError(
                f"{folder / below.partition('/')[0]} holds folders that are nested over "
                f"{_DEEPEST} deep, which is the limit. Move the images higher up."
            )
        with os.scandir(folder / below) as found:
            entries = sorted(found, key=lambda entry: entry.name)
        for entry in (entry for entry in entries if not _is_clutter_name(entry.name)):
            try:
                if not _is_folder(entry):
                    yield below + entry.name
                elif not is_clutter(Path(entry)):
                    yield from walk(f"{below}{entry.name}/", (*above, real))
            except OSError:
                if not unreadable:
                    raise
                unreadable(below + entry.name)

    return walk("", ())


def _is_folder(entry: os.DirEntry[str]) -> bool:
    # A link that leads in a circle is no folder, and only `Path` says so without an error.
    return Path(entry).is_dir() if entry.is_symlink() else entry.is_dir()


def without_suffix(file: str) -> str:
    """Only an image's suffix is cut, both parts of .nii.gz included: 'scan.01' stays whole."""
    return _SUFFIX.sub("", file)


def may_be_dicom(file: str) -> bool:
    return without_suffix(file) == file or file.lower().endswith(DICOM_SUFFIXES)


def looks_like_mask(file: str) -> bool:
    *folders, stem = without_suffix(file).lower().split("/")
    return bool(_MASK_NAME.fullmatch(stem)) or any(
        _MASK_FOLDER.fullmatch(name) and not _MIXED_FOLDER.fullmatch(name) for name in folders
    )


def masks_among(files: list[str]) -> set[str]:
    stems = {file: without_suffix(file).lower() for file in files}
    images = {stem.removesuffix("_image") for stem in stems.values()}
    return {
        file
        for file, stem in stems.items()
        if looks_like_mask(file) or not images.isdisjoint(_owners(stem))
    }


def _owners(stem: str) -> Iterator[str]:
    """The images that `stem` could be a mask of."""
    for pattern in _COMPANIONS:
        if match := pattern.fullmatch(stem):
            yield "".join(match.groups(""))


def folder_of(file: str) -> str:
    return str(PurePosixPath(file).parent)


def is_outside(file: str) -> bool:
    """Whether the path leaves the site's folder, whose surroundings may have any names."""
    return file.startswith("../") or Path(file).is_absolute()
