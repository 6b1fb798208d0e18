"""Write a plan as a federation, whole or not at all."""

import csv
import os
import re
import shutil
import textwrap
import unicodedata
import uuid
from collections.abc import Iterable
from pathlib import Path

import tomli_w

from fedsim.errors import InputError
from sites.catalogue.spec import FILE_NAME
from sites.catalogue.values.labels import names_no_class
from sites.importers.plan import Entry, Plan

_LONGEST = 60
_FORMULA = re.compile(r"[=@]|[+-](?!\d+(\.\d+)?$)")
_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|(com|lpt)[0-9¹²³])(\..*)?", re.IGNORECASE)


def folder_names(names: Iterable[str]) -> dict[str, str]:
    """A folder for each name. No two differ by letter case alone, which many disks ignore."""
    taken = {FILE_NAME, "labels.csv"}
    folders = {}
    for name in names:
        base = re.sub(r"[^\w.+]+", "-", unicodedata.normalize("NFC", name))
        base = base[:_LONGEST].strip("-._+") or "site"
        if _WINDOWS_DEVICE.fullmatch(base):
            base = f"site-{base}"
        folder, number = base, 1
        while folder.casefold() in taken:
            number += 1
            folder = f"{base}-{number}"
        taken.add(folder.casefold())
        folders[name] = folder
    return folders


def check_destination(dest: Path, source: Path) -> None:
    if dest.is_relative_to(source):
        raise InputError(
            f"{dest} is inside {source}, which is only ever read. Give a DEST outside it."
        )
    if dest.exists() and (not dest.is_dir() or any(dest.iterdir())):
        raise InputError(f"{dest} exists and is not an empty folder. Give a new or empty one.")


def write_federation(plan: Plan, dest: Path) -> dict[str, str]:
    """Returns the folder of each site that has cases."""
    folders = folder_names(site for site, entries in plan.sites.items() if entries)
    # An existing DEST may be a mount point or a shell's working folder, so it is never replaced.
    existed = dest.exists()
    partial = (dest if existed else dest.parent) / f".{uuid.uuid4().hex}.partial"
    try:
        for site, folder in folders.items():
            (partial / folder).mkdir(parents=True)
            _write_table(
                partial / folder / "labels.csv", plan.sites[site], plan.export or dest / folder
            )
        description = _description(plan, folders, dest)
        (partial / FILE_NAME).write_text(description, encoding="utf-8")
        if existed:
            _move_all([FILE_NAME, *folders.values()], partial, dest)
        else:
            partial.rename(dest)
    except UnicodeEncodeError as error:
        raise InputError(
            f"A file's name is not valid Unicode: {error.object.strip()!a}. Rename it."
        ) from error
    except OSError as error:
        raise InputError(f"Cannot write {dest}: {error.strerror}. Give another DEST.") from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return folders


def _move_all(names: list[str], partial: Path, dest: Path) -> None:
    try:
        for name in names:
            (partial / name).rename(dest / name)
    except BaseException:
        for name in names:
            if not (partial / name).exists():
                (dest / name).rename(partial / name)
        raise


def _description(plan: Plan, folders: dict[str, str], dest: Path) -> str:
    comment = [
        "Written by `fedsim import`. The paths lead from here to the original images: move both "
        "together, or import again.",
        plan.order_note,
    ]
    lines = [f"# {line}\n" for text in comment for line in textwrap.wrap(_printable(text), 98)]
    labels = sorted({entry.label for entry in plan.entries} - {""})
    content = {
        "name": _printable(plan.name)[:200],
        "order": plan.ordered and [*folders.values()],
        "synthetic": plan.synthetic,
        "aliases": {label: label for label in labels if names_no_class(label)},
        "structures": plan.structures,
        "settings": plan.settings,
        "sites": {
            folder: keys
            for site, folder in folders.items()
            if (
                keys := _site_keys(plan, plan.sites[site], folder, dest)
                | plan.own_keys.get(site, {})
            )
        },
    }
    return "".join(lines) + tomli_w.dumps({key: value for key, value in content.items() if value})


def _site_keys(plan: Plan, entries: list[Entry], site: str, dest: Path) -> dict[str, object]:
    keys = dict(plan.site_keys)
    if plan.hospital:
        keys["hospital"] = _printable(plan.hospital)[:200]
    if plan.export:
        keys |= {"path": _relative(plan.export, dest), "table": f"{site}/labels.csv"}
    off = {"label", "mask", "acquired", "split"}.intersection(plan.no_columns)
    columns: dict[str, object] = dict.fromkeys(sorted(off), "")
    if findings := [*entries[0].findings]:  # So that no further column of 0 and 1 passes for one.
        columns["label"] = findings
    return keys | ({"columns": columns} if columns else {})


def _printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in text)


def _write_table(path: Path, entries: list[Entry], site: Path) -> None:
    rows = [_cells(entry, site) for entry in entries]
    filled = {column for row in rows for column, cell in row.items() if cell}
    filled |= {"file", "patient_id"}
    columns = [name for name in dict.fromkeys(n for row in rows for n in row) if name in filled]
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, columns, extrasaction="ignore")
        writer.writeheader()
        writer.writerows(rows)


def _relative(path: Path, folder: Path) -> str:
    try:
        name = Path(os.path.relpath(path, folder)).as_posix()
    except ValueError:  # Windows has no way from one drive to another.
        return path.as_posix()
    return _as_text(name, "./")


def _cells(entry: Entry, site: Path) -> dict[str, str]:
    cells = {
        "file": _relative(entry.file, site) if entry.file and not entry.series_uid else "",
        # fedsim strips the space on reading, whereas an apostrophe would change a class or an id.
        "label": _as_text(entry.label, " "),
        "patient_id": _as_text(entry.patient_id, " "),
        "together": _as_text(entry.together, " "),
        "case_id": _as_text(entry.case_id, " "),
        "box": _as_text(entry.box, " "),
        "mask": _relative(entry.mask, site) if entry.mask else "",
        "acquired": _as_text(entry.acquired, " "),
        "split": entry.split,
        "series_uid": entry.series_uid,
    }
    cells |= {_as_text(name, " "): mark for name, mark in entry.findings.items()}
    return cells | {_as_text(name, "'"): _as_text(cell, "'") for name, cell in entry.extras.items()}


def _as_text(cell: str, guard: str) -> str:
    """So that a spreadsheet shows the cell, and does not run it as a formula."""
    cell = cell.strip()
    return guard + cell if _FORMULA.match(cell) else cell
