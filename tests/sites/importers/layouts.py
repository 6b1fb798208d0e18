"""Downloads with empty files for images: importers do not decode them."""

import csv
import shutil

from tests.helpers import shared


def touch(folder, names):
    paths = [folder / name for name in names]
    for parent in {path.parent for path in paths}:
        parent.mkdir(parents=True, exist_ok=True)
    for path in paths:
        path.write_bytes(b"")


def write(path, *lines, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(lines) + "\n", encoding=encoding)


def real_table(relative, folder, delimiter=","):
    """Put a real table into the download, and return its rows."""
    folder.mkdir(parents=True, exist_ok=True)
    table = shared(f"label-tables/{relative}")
    shutil.copyfile(table, folder / table.name)
    with table.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file, delimiter=delimiter))


def real_listing(relative):
    return shared(f"label-tables/{relative}").read_text(encoding="utf-8").splitlines()


def workbook(path, rows):
    from openpyxl import Workbook

    book = Workbook()
    for row in rows:
        book.active.append(row)
    path.parent.mkdir(parents=True, exist_ok=True)
    book.save(path)


def small_bus_bra(folder, *rows):
    """Each row is (id, patient, pathology, device, histology)."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "bus_data.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("ID", "Case", "Pathology", "Device", "Histology"), *rows])
    touch(folder / "Images", [f"{row[0]}.png" for row in rows])
