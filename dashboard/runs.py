"""The runs in a workspace, read so cheaply that a page can ask every few seconds."""

from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

from sqlalchemy import func, select

from server.reports import Report, build_report, compare_runs, list_runs
from server.store.tables import Metric, Round, Run
from server.store.workspace import Workspace

_ALONE = "local"


@dataclass(frozen=True)
class Entry:
    """A run's report is read again once its entry has changed."""

    run: str
    federation: str | None
    status: str
    begun: bool
    evaluations: int
    settings: dict[str, Any] = field(compare=False)


class Runs:
    """The workspace at one moment. The reports are shared between viewers: do not change them."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.entries = {entry.run: entry for entry in _entries(workspace)}

    def report(self, run_id: str) -> Report:
        return _report(self.workspace.folder, self.entries[run_id])

    def finished(self) -> list[Report]:
        """As `list_runs` gives them, each with its `settings`."""
        done = tuple(entry for entry in self.entries.values() if entry.status == "finished")
        return _finished(self.workspace.folder, done)

    def against(self, run_id: str, other: str) -> Report | None:
        return _against(self.workspace.folder, self.entries[run_id], self.entries[other])

    def against_alone(self, report: Report) -> Report | None:
        """Against the latest run in which each hospital trained alone, on the same split."""
        methods = [entry.settings.get("method") for entry in self.entries.values()]
        if report["method"] == _ALONE or _ALONE not in methods:
            return None
        for other in reversed(self.finished()):
            if other["method"] == _ALONE and other["fingerprints"] == report["fingerprints"]:
                return self.against(report["run"], other["run"])
        return None

    def latest_round(self, run_id: str) -> tuple[int, int] | None:
        """The stage and number of the round that was last committed."""
        latest = select(Round.stage, Round.number).where(Round.run_id == run_id)
        with self.workspace.reading() as session:
            row = session.execute(latest.order_by(Round.stage.desc(), Round.number.desc())).first()
        return (row.stage, row.number) if row else None


def _entries(workspace: Workspace) -> list[Entry]:
    """Newest first."""
    if not workspace.run_ids():
        return []
    begun = select(Round.run_id).where(Round.run_id == Run.id).exists()
    evaluations = select(func.count()).where(Metric.run_id == Run.id).scalar_subquery()
    query = select(Run, begun, evaluations).order_by(Run.created.desc(), Run.id.desc())
    with workspace.reading() as session:
        rows = session.execute(query).all()
    return [
        Entry(run.id, run.federation.get("name"), workspace.status(run), any_, count, run.settings)
        for run, any_, count in rows
    ]


@lru_cache(maxsize=8)
def _report(folder: Path, entry: Entry) -> Report:
    return build_report(Workspace(folder), entry.run)


@lru_cache(maxsize=8)
def _against(folder: Path, entry: Entry, other: Entry) -> Report | None:
    return compare_runs(Workspace(folder), entry.run, other.run)


@lru_cache(maxsize=1)
def _finished(folder: Path, done: tuple[Entry, ...]) -> list[Report]:
    settings = {entry.run: entry.settings for entry in done}
    heads = (head for head in list_runs(Workspace(folder)) if head["run"] in settings)
    return [head | {"settings": settings[head["run"]]} for head in heads]
