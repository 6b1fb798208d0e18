"""An evaluation as one HTML page, which names no file or patient and loads nothing."""

import os
from datetime import UTC, datetime
from itertools import count
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from fedsim.errors import InputError
from fedsim.io.files import write_atomically
from fedsim.metrics.intervals import Scores
from sites.inference.evaluate import verdict

_MARK = b'<meta name="generator" content="fedsim evaluate">'
"""By this line of page.html an earlier page is known."""


def check_place(file: Path) -> None:
    """Before the work is done: whether `write_page` may write there."""
    if file.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"Give --to a file whose name ends in .html, not {file}.")
    try:
        if file.is_dir() or not (file.parent.is_dir() and os.access(file.parent, os.W_OK)):
            raise _unwritable(file)
        if os.path.lexists(file) and _MARK not in file.read_bytes():
            raise InputError(
                f"{file} exists already, and is no evaluation. Give --to another name."
            )
    except OSError as error:
        raise _unwritable(file) from error


def write_page(file: Path, result: Scores) -> Path | None:
    """An earlier page that differs is kept under another name, which is returned."""
    check_place(file)
    page, kept = _page(result).encode(), None
    try:
        if file.exists() and file.read_bytes() != page:
            names = (file.with_stem(f"{file.stem}-{number}") for number in count(1))
            kept = file.rename(next(name for name in names if not os.path.lexists(name)))
        write_atomically(file, page)
    except OSError as error:
        raise _unwritable(file) from error
    return kept


def _page(result: Scores) -> str:
    loader = PackageLoader("sites.inference", "evaluate")
    day = datetime.now(UTC).astimezone().date()
    pages = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    return pages.get_template("page.html").render(result=result, verdict=verdict, day=day)


def _unwritable(file: Path) -> InputError:
    return InputError(f"Cannot write {file}. Give --to a file in a folder that you may write to.")
