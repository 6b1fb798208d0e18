"""What a tracker is told. All of it is read from the report, so it is nothing new of any site."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from fedsim.io.paths import last_names
from fedsim.settings.files import flatten
from fedsim.tasks import TASKS
from server.reporting.reports import Report


class Point(NamedTuple):
    name: str
    step: int
    value: float


def settings_of(report: Report) -> dict[str, Any]:
    """By dotted name, and without full paths."""
    return flatten(last_names(report["settings"])) | {"federation": report["federation"]}


def remarks_of(report: Report) -> str:
    """What must be read with the scores, as a code block of Markdown, so that names stay text."""
    privacy = report["privacy"]
    said = filter(None, [privacy["statement"], privacy["counts"], *report["caveats"]])
    return "\n".join(f"    {line}" for text in said for line in text.splitlines())


def points_of(report: Report) -> Iterator[Point]:
    """Training goes by the round, counted through the run, and all else by the stage."""
    task, stages = TASKS[report["task"]], report["stages"]
    rounds = (figures for stage in stages for figures in stage["rounds"])
    for step, figures in enumerate(rounds, 1):
        yield from _numbers("train", step, figures)
    for step, stage in enumerate(stages, 1):
        yield from _numbers("validation", step, stage["validation"])
        cells = {f"site/{_plain(site)}": cell for site, cell in stage["sites"].items()}
        for prefix, cell in ({"test": stage["pooled"]} | cells).items():
            yield from _numbers(prefix, step, {key: (cell or {}).get(key) for key in task.metrics})
    if report["status"] != "finished":
        return
    last, summary = len(stages), report["summary"]
    pooled = stages[-1]["pooled"] | report["details"]["pooled"]
    yield from _numbers("results", last, summary)
    for key, ends in summary["intervals"].items():
        if ends:
            yield from _numbers("results", last, {f"{key}_low": ends[0], f"{key}_high": ends[1]})
    yield from _numbers("screening", last, pooled.get("screening") or {})
    for name, row in pooled[task.rows.key].items():
        scores = {column.key: row.get(column.key) for column in task.rows.columns}
        yield from _numbers(f"{task.rows.key}/{_plain(name)}", last, scores)


def _numbers(prefix: str, step: int, values: Mapping[str, Any]) -> Iterator[Point]:
    """An undefined score gets no point."""
    for key, value in values.items():
        if type(value) in (int, float) and math.isfinite(value):
            yield Point(f"{prefix}/{_plain(key)}", step, float(value))


def _plain(name: str) -> str:
    """MLflow refuses most signs. Their code points stand in, which keeps two names apart."""
    return re.sub(r"^\.|[^\w .-]", lambda sign: f"_{ord(sign[0]):x}_", name)
