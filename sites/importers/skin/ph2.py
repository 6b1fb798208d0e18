"""PH2: 200 lesions, each a naevus or a melanoma."""

from pathlib import Path

from fedsim.errors import InputError
from fedsim.text import read_text
from sites.importers.download import Download, stem
from sites.importers.rows import read_rows
from sites.importers.skin.listing import Listed, diagnosis

TABLES = ("PH2_dataset.txt", "PH2_dataset.xlsx")

_PUBLISHED_IN = "latin-1"
_KINDS = {"0": "common nevus", "1": "atypical nevus", "2": "melanoma"}


def read(download: Download, pictures: dict[str, Path]) -> list[Listed]:
    table = download.find(*TABLES)
    if not table:
        return []
    kinds = (_in_text if table.suffix.lower() == ".txt" else _in_workbook)(download, table)
    if not kinds:
        raise InputError(f"{table} has no row for an image such as IMD002. Download it again.")
    return [
        Listed(
            name,
            pictures.get(stem(name)),
            diagnosis(kind),
            "",
            mask=pictures.get(f"{stem(name)}_lesion"),
            extras={"subtype": kind},
        )
        for name, kind in kinds
    ]


def _in_text(download: Download, table: Path) -> list[tuple[str, str]]:
    lines = read_text(table, download.encoding or _PUBLISHED_IN).splitlines()
    rows = [[cell.strip() for cell in line.replace("||", "|").split("|")[1:]] for line in lines]
    return [
        (row[0], _KINDS.get(row[2], "")) for row in rows if len(row) > 2 and row[0][:3] == "IMD"
    ]


def _in_workbook(download: Download, table: Path) -> list[tuple[str, str]]:
    found = []
    for row in read_rows(download, table, "image name", *_KINDS.values()):
        if row["image name"].startswith("IMD"):
            marked = [kind for kind in _KINDS.values() if row[kind].lower() == "x"]
            found.append((row["image name"], marked[0] if len(marked) == 1 else ""))
    return found
