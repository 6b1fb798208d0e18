"""Each case's answer as a table. It names files and patients, so it is for the hospital alone."""

import os
from collections.abc import Sequence
from pathlib import Path

from fedsim.errors import InputError
from fedsim.io.files import write_atomically
from fedsim.io.spreadsheets import to_csv
from sites.inference.evaluate.judging import Judged


def check_place(file: Path) -> None:
    """Before the work is done: whether `write_case_scores` may write there."""
    if file.suffix.lower() != ".csv":
        raise InputError(f"Give --case-scores a file whose name ends in .csv, not {file}.")
    if os.path.lexists(file):
        raise InputError(f"{file} exists already. Give --case-scores another name.")
    if not (os.path.isdir(file.parent) and os.access(file.parent, os.W_OK)):  # noqa: PTH112
        raise _unwritable(file)


def write_case_scores(file: Path, sites: Sequence[Judged], subgroups: Sequence[str]) -> None:
    check_place(file)
    header = ["site", "file", "patient_id", *sites[0].header, "unfamiliar", *subgroups]
    rows = [
        [
            *(site.spec.name, "|".join(c.file for c in each.images), each.case.patient_id, *row),
            None if each.unfamiliar is None else int(each.unfamiliar),
            *map(dict(each.case.subgroups).get, subgroups),
        ]
        for site, answered, _, _, by_case in sites
        for each, own in zip(answered, by_case, strict=True)
        for row in own
    ]
    try:
        write_atomically(file, to_csv(header, rows).encode("utf-8-sig"), secret=True)
    except OSError as error:
        raise _unwritable(file) from error


def _unwritable(file: Path) -> InputError:
    return InputError(
        f"Cannot write {file}. Give --case-scores a file in a folder that you may write to."
    )
