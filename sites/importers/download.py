"""The files below SOURCE, listed once, and its publisher's tables by their columns' names."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice, zip_longest
from pathlib import Path

from fedsim.errors import InputError, first_few
from sites.catalogue.files import is_clutter
from sites.catalogue.tables.sheets import UNCALCULATED, Line, read_sheets
from sites.catalogue.values.labels import is_blank

PICTURES = (".png", ".jpg", ".jpeg", ".bmp")
VOLUMES = (".nii.gz", ".nii")

_ARCHIVES = (".zip", ".tar", ".tar.gz", ".tgz", ".rar", ".7z")
_HEADER_WITHIN = 100
_DEEPEST = 8
_MOST_FILES = 2_000_000


class Download:
    """Names match without regard to letter case, which tables and archives rarely agree on."""

    def __init__(self, root: Path, encoding: str | None = None) -> None:
        self.root = root
        self.encoding = encoding
        """Of its text files, where the user stated one."""
        self.files = _list_files(root)
        """Shallowest first, and by name within a folder."""
        self.notes: list[str] = []

    def find(self, *names: str) -> Path | None:
        """The shallowest file with the first of `names` that any file has."""
        for name in map(str.lower, names):
            if found := [file for file in self.files if file.name.lower() == name]:
                if len(found) > 1:
                    others = first_few(map(str, found[1:]))
                    self.notes.append(f"Read {found[0]}, and not its namesake {others}.")
                return found[0]
        return None

    def require(self, *names: str) -> Path:
        if path := self.find(*names):
            return path
        raise self.lacks(" or ".join(names))

    def index(
        self,
        suffixes: tuple[str, ...],
        *,
        near: Path | None = None,
        where: Callable[[Path], bool] = lambda _: True,
        key: Callable[[Path], str] = lambda file: stem(file.name),
    ) -> dict[str, Path]:
        """One file for each key. Of several copies, the closest to the file `near` is kept."""
        index: dict[str, Path] = {}
        for file in self.files:
            if file.name.lower().endswith(suffixes) and where(file):
                known = index.setdefault(name := key(file), file)
                if near and known is not file and _shared(file, near) > _shared(known, near):
                    index[name] = file
        return index

    def rows(self, path: Path, *needed: str) -> list[dict[str, str]]:
        """The rows below the header that has the `needed` columns. Names are in lower case."""
        header, *rows = self.grid(path, *needed)
        return [dict(zip_longest(header, row[: len(header)], fillvalue="")) for row in rows]

    def grid(self, path: Path, *needed: str) -> list[list[str]]:
        """The first row with several cells, the `needed` among them, and the rows below it."""
        widest: list[str] = []
        for sheet in read_sheets(path, self.encoding, "with --encoding"):
            for line in _top(sheet.lines):
                header = [" ".join(cell.lower().split()) for cell in line.cells]
                if sum(map(bool, header)) > 1 and set(needed) <= set(header):
                    return [header, *(_cells(path, below) for below in sheet.lines)]
                widest = max(widest, header, key=len)
        lacking = [name for name in needed if name not in widest] or ["of labels"]
        raise InputError(
            f"{path} has no column {', '.join(lacking)}, only: "
            f"{first_few(filter(None, widest), 15)[:300] or 'none'}. "
            "Use the table as it was published."
        )

    def lacks(self, wanted: str) -> InputError:
        packed = [file.name for file in self.files if file.name.lower().endswith(_ARCHIVES)]
        fix = f"Unpack {first_few(packed, 3)}, or give" if packed else "Give"
        return InputError(
            f"Looked in and below {self.root} for {wanted}, and found none. "
            f"{fix} the folder that holds the whole download."
        )


def stem(name: str) -> str:
    """In lower case and without an image's suffix, which tables give for some rows only."""
    name = name.lower()
    for suffix in (*PICTURES, *VOLUMES):
        if name.endswith(suffix):
            return name.removesuffix(suffix)
    return name


def folder_and_stem(file: Path) -> str:
    """A key for layouts in which file names repeat from folder to folder."""
    return f"{folder_name(file)}/{stem(file.name)}"


def folder_name(file: Path) -> str:
    return file.parts[-2].lower()


def in_mask_folder(file: Path) -> bool:
    return folder_name(file) in ("mask", "masks")


def outside_mask_folder(file: Path) -> bool:
    return not in_mask_folder(file)


def pick(row: Mapping[str, str], **columns: str) -> dict[str, str]:
    """Optional cells under new names."""
    cells = {name: row.get(column, "") for name, column in columns.items()}
    return {name: "" if is_blank(cell) else cell for name, cell in cells.items()}


def _cells(path: Path, line: Line) -> list[str]:
    if UNCALCULATED in line.doubts.values():
        raise InputError(f"{path}, line {line.number}: a cell {UNCALCULATED}.")
    return line.cells


def _top(lines: Iterator[Line]) -> Iterator[Line]:
    try:
        yield from islice(lines, _HEADER_WITHIN)
    except InputError:
        # Under the wrong delimiter, quotation marks need not pair up.
        return


def _shared(one: Path, other: Path) -> int:
    return len(os.path.commonpath([one, other]))


def _list_files(root: Path) -> list[Path]:
    files: list[Path] = []
    level, seen = [root], {root}
    for _ in range(_DEEPEST):
        below = []
        for folder in level:
            for entry in _entries(folder, must_open=folder == root):
                if is_clutter(path := folder / entry.name):
                    continue
                if entry.is_file():
                    files.append(path)
                # Linked folders are followed, as big downloads often live on another disk.
                elif entry.is_dir() and (real := path.resolve()) not in seen:
                    seen.add(real)
                    below.append(path)
            if len(files) > _MOST_FILES:
                raise InputError(
                    f"{root} holds more than {_MOST_FILES:,} files. Give the download's own folder."
                )
        level = below
    return files


def _entries(folder: Path, *, must_open: bool) -> Iterable[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return sorted(entries, key=lambda entry: entry.name)
    except OSError as error:
        if must_open:
            raise InputError(
                f"Cannot read {folder}: {error.strerror}. Check its permissions."
            ) from error
        # It may have nothing to do with the data set. If it has, its images count as not found.
        return []
