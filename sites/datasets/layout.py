"""Write the tables and the federation.toml of a synthetic federation."""

import csv
from collections.abc import Mapping, Sequence
from datetime import date
from pathlib import Path

import tomli_w

from fedsim.config import Task


def write_labels(site: Path, rows: Sequence[Mapping[str, object]]) -> None:
    with (site / "labels.csv").open("w", encoding="utf-8", newline="") as table:
        writer = csv.DictWriter(table, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


def write_synthetic_toml(
    folder: Path, name: str, joined: Mapping[str, date], task: Task = "classification"
) -> None:
    sites = {site: {"joined": day} for site, day in joined.items()}
    settings = {} if task == "classification" else {"settings": {"task": task}}
    content = tomli_w.dumps({"name": name, "synthetic": True, **settings, "sites": sites})
    (folder / "federation.toml").write_text(content, encoding="utf-8")
