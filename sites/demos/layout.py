"""Write the tables and the federation.toml of a synthetic federation."""

import csv
from collections.abc import Mapping, Sequence
from datetime import date
from pathlib import Path

import tomli_w

from fedsim.settings.sections import Task

# The synthetic images are too small to gain from the size that segmentation has by default.
_FOR_MASKS = {"task": "segmentation", "image": {"size": 112}}


def write_labels(site: Path, rows: Sequence[Mapping[str, object]]) -> None:
    with (site / "labels.csv").open("w", encoding="utf-8", newline="") as table:
        writer = csv.DictWriter(table, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


def write_synthetic_toml(
    folder: Path,
    name: str,
    joined: Mapping[str, date],
    task: Task = "classification",
    positive: Sequence[str] = (),
) -> None:
    sites = {site: {"joined": day} for site, day in joined.items()}
    screening = {"settings": {"positive": positive}} if positive else {}
    settings = screening if task == "classification" else {"settings": _FOR_MASKS}
    content = tomli_w.dumps({"name": name, "synthetic": True, **settings, "sites": sites})
    (folder / "federation.toml").write_text(content, encoding="utf-8")
