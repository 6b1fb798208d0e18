"""Gather a comparison's finished runs into one record, and write its files."""

import json
from collections.abc import Sequence
from pathlib import Path

from fedsim.errors import InputError
from fedsim.files import write_atomically
from server.compare import tables
from server.compare.analysis import curve, score_names, side_by_side
from server.compare.design import Row
from server.compare.jobs import Job
from server.compare.notes import on_runs, on_screening, on_test_scores
from server.compare.published import published
from server.reports import Report, build_report
from server.schedules import Roster
from server.store.workspace import Workspace

FORMAT = 1


def gather(
    workspace: Workspace,
    rows: Sequence[Row],
    jobs: Sequence[Job],
    roster: Roster,
    *,
    study: str | None,
    score: str,
    validation: bool,
) -> Report:
    groups: dict[str, list[Report]] = {row.label: [] for row in rows}
    for job in (job for job in jobs if job.finished):
        groups[job.row].append(build_report(workspace, job.run))
    task, papers = rows[0].runs[0].task, published(roster.name, study)
    names = score_names([row.runs[0] for row in rows], validation=validation)
    table = side_by_side(groups, score, names)
    for row, entry in zip(rows, table, strict=True):
        method = row.runs[0].method
        figures = {} if row.variant is None else papers.figures.get((method, row.variant), {})
        entry["method"] = method
        entry["published"] = {name: figures[name] for name in names if name in figures}
        entry["curve"] = [] if validation else curve(groups[row.label])
    reports = [report for group in groups.values() for report in group]
    failed = [job.title for job in jobs if not job.finished]
    notes = on_runs(rows, table, failed, score)
    notes += [] if validation else on_test_scores(table, score, study) + on_screening(reports)
    notes += dict.fromkeys(caveat for report in reports for caveat in report["caveats"])
    if any(entry["published"] for entry in table):
        notes.append(
            f"Published figures are the paper's, on its '{papers.data_set}' data with its own "
            "backbone, settings and split. They were not reproduced here."
        )
    return {
        "format": FORMAT,
        "federation": roster.name,
        "synthetic": roster.synthetic,
        "task": task,
        "study": study,
        "validation": validation,
        "score": score,
        "rows": table,
        "failed": failed,
        "notes": notes,
    }


def prepare_folder(folder: Path) -> None:
    """Before the runs, so that hours of them do not end in a wrong path."""
    try:
        write_atomically(probe := folder / ".probe", b"", durable=False)
        probe.unlink()
    except OSError as error:
        raise InputError(
            f"Cannot write to {folder}: {error.strerror}. Give --to another folder."
        ) from error


def write_files(comparison: Report, folder: Path) -> None:
    from server.compare.figures import figures

    texts = {
        "comparison.json": json.dumps(comparison, indent=2) + "\n",
        "comparison.txt": tables.as_text(comparison),
        "comparison.csv": tables.as_csv(comparison),
        "comparison.md": tables.as_markdown(comparison),
        "comparison.tex": tables.as_latex(comparison),
        "comparison-runs.csv": tables.runs_csv(comparison),
    }
    for name, text in texts.items():
        write_atomically(folder / name, text.encode())
    for old in ("comparison-stages.svg", "comparison-stages.pdf"):
        (folder / old).unlink(missing_ok=True)
    for name, content in figures(comparison).items():
        write_atomically(folder / f"comparison-{name}", content)
