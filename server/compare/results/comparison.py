"""Gather a comparison's finished runs into one record."""

from collections.abc import Sequence

from server.compare.design import Row
from server.compare.jobs import Job
from server.compare.results.analysis import curve, score_names, side_by_side
from server.compare.results.notes import on_data, on_runs, on_screening, on_test_scores
from server.compare.results.published import published
from server.planning.schedules import Roster
from server.reporting.reports import Report, build_report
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
        entry["split_by_image"] = any(report["split_by_image"] for report in groups[row.label])
        entry["published"] = {name: figures[name] for name in names if name in figures}
        entry["curve"] = [] if validation else curve(groups[row.label])
    reports = [report for group in groups.values() for report in group]
    failed = [job.title for job in jobs if not job.finished]
    notes = on_runs(rows, table, failed, score)
    notes += [] if validation else on_test_scores(table, score, study) + on_screening(reports)
    notes += on_data(groups)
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
