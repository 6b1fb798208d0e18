"""Answers as a table for people, and flat for a spreadsheet."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from rich.text import Text

from fedsim.errors import first_few
from fedsim.hosting.console import new_table, plain_console, print_whole
from fedsim.tasks.findings.counting import REPORTED_FROM
from sites.inference.predict.rows import Row

_FLAGS = ("positive", "unfamiliar")
_JOINED_BY = {"notes": " ", "findings": "|", "files": "|", "attention": "|"}
_COLUMN_PREFIXES = {
    "probabilities": "probability_",
    "site_weights": "weight_",
    "frame_labels": "frames_",
    "structures": "pixels_",
    "millilitres": "ml_",
}


def print_rows(rows: Sequence[Row]) -> None:
    """Those without an error."""
    if not (rows := [row for row in rows if not row["error"]]):
        return
    first, console = rows[0], plain_console()
    scored = "probabilities" if first["probabilities"] else "structures"
    series = any(row["series"] for row in rows)
    joined = "files" in first
    words = ["Case" if joined else "File", *["Series"] * series, *["Label"] * bool(first["label"])]
    words += ["Findings"] * ("findings" in first)
    numbers = [*first[scored], *["Most like"] * bool(first["site_weights"])]
    flags = [flag.capitalize() for flag in _FLAGS if first.get(flag) is not None]
    table = new_table(words, numbers + flags + ["Images"] * joined)
    for row in rows:
        cells = [_name(row), *[row["series"] or "-"] * series, *_cells(row)]
        cells += [str(len(row["files"]))] if joined else []
        table.add_row(*map(Text, cells), style="yellow" if row["unfamiliar"] else None)
    print_whole(console, table)
    console.print(
        "Probabilities in %."
        if first["probabilities"]
        else "The pixels or voxels of each structure.",
        "For research, not for diagnosis.",
    )
    if "findings" in first:
        console.print(
            f"A finding is reported from {REPORTED_FROM:.0%}. Its probability is that among cases "
            "of which half have it, so the true risk of a rare one is lower."
        )
    noted = defaultdict(list)
    for row in rows:
        for note in row["notes"]:
            noted[note].append(_name(row))
    for note, files in noted.items():
        console.print(f"{first_few(files, 3)}: {note}")
    if "positive" in first:
        console.print(
            "Positive: at or above the threshold that the model card gives, or --threshold."
        )
    if flagged := sum(bool(row["unfamiliar"]) for row in rows):
        what = "a case" if joined else "an image"
        console.print(
            f"Unfamiliar: {flagged} of {len(rows)}. Such {what} resembles no site that taught "
            "the model, so do not rely on its answer."
        )


def flat_rows(rows: Sequence[Row]) -> tuple[list[str], list[list[Any]]]:
    """A header and the rows, with one column for each class, site and structure."""
    flat = [dict(_flat(row)) for row in rows]
    header = list(dict.fromkeys(key for row in (max(flat, key=len), *flat) for key in row))
    return header, [[row.get(column) for column in header] for row in flat]


def _name(row: Row) -> str:
    return str(row.get("case_id") or row["file"])


def _cells(row: Row) -> Iterator[str]:
    if row["probabilities"]:
        yield row["label"] or ", ".join(row["findings"]) or "none"
        yield from (f"{100 * value:.1f}" for value in row["probabilities"].values())
    elif volumes := row.get("millilitres"):
        yield from (f"{size} ({volumes[name]:.2f} ml)" for name, size in row["structures"].items())
    else:
        yield from map(str, row["structures"].values())
    if weights := row["site_weights"]:
        site = max(weights, key=weights.get)
        yield "none" if row["unfamiliar"] else f"{site} {weights[site]:4.0%}"
    yield from ("yes" if row[flag] else "no" for flag in _FLAGS if row.get(flag) is not None)


def _flat(row: Row) -> Iterator[tuple[str, Any]]:
    for key, value in row.items():
        if key in _COLUMN_PREFIXES:
            yield from ((_COLUMN_PREFIXES[key] + name, v) for name, v in (value or {}).items())
        elif key in _JOINED_BY and isinstance(value, list):
            yield key, _JOINED_BY[key].join(value)
        else:
            yield key, int(value) if isinstance(value, bool) else value
