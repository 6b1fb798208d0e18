"""The runs in a workspace, read cheaply enough to ask every few seconds, and which one is shown."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

from sqlalchemy import func, select

from fedsim.methods.registry import KEEPING, POOLING
from fedsim.settings.files import flatten
from fedsim.settings.sections import ADDED_SETTINGS
from server.compare.validation.record import latest_validation
from server.reporting.hospitals import ALONE, OutOfFold
from server.reporting.reports import Report, build_report, compare_runs, list_runs, results_of
from server.store import Workspace
from server.store.tables import Gap, Metric, Round, Run, Site, Stage

_YARDSTICKS = (ALONE, *POOLING, *KEEPING)
OF_THE_INPUT = ("backbone.name", "image.", "volume.", "region.", "by_case")
OF_TRAINING = ("backbone.", "train.", "adapter.", "head.", "decoder.")


@dataclass(frozen=True)
class Entry:
    """A run's scores are read again once its entry has changed."""

    run: str
    federation: str | None
    status: str
    error: str | None
    begun: bool
    evaluations: int
    gaps: int
    worse: bool
    steps: int = field(compare=False)
    """The descriptions, rounds and calibrations on record. They change no score."""
    on_the_side: bool = field(compare=False)
    """Whether a validation or a search made it, and nobody asked for its model."""
    parent: str | None = field(compare=False)
    change: dict[str, Any] | None = field(compare=False)
    options: dict[str, Any] = field(compare=False)
    settings: dict[str, Any] = field(compare=False)

    @property
    def method(self) -> str | None:
        """Known from the start, if it was asked for."""
        method: str | None = (self.settings or self.options.get("values", {})).get("method")
        return method


class Gain(NamedTuple):
    """From a run in which each hospital trained alone to one in which they taught one model."""

    alone: str
    together: str
    changes: Report
    unlike: list[str]
    """The settings of training in which they differ."""
    within: Report
    """The change in the headline, at the `sites` and in their `mean`."""
    folds: int
    """How many pairs of runs that rests on: all folds that both have done, or just these two."""


def settings_of(run: Report) -> dict[str, Any]:
    """By dotted name, with those that were added after it was stored."""
    return ADDED_SETTINGS | flatten(run["settings"])


class Runs:
    """The workspace at one moment. The reports are shared between viewers: do not change them."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.entries = {entry.run: entry for entry in _entries(workspace)}
        self.steps = [entry.steps for entry in self.entries.values()]

    def default(self) -> str | None:
        """The latest run; or, if that is only a yardstick, the latest that it measures.

        In place of one that an update made worse, it is the nearest before it that none did.
        """
        entries = sorted(self.entries.values(), key=lambda entry: entry.on_the_side)
        if not (latest := next(iter(entries), None)):
            return None
        models = (
            entry.run
            for entry in entries
            if entry.method not in _YARDSTICKS and latest.federation in (entry.federation, None)
        )
        entry = self.entries[next(models, latest.run)]
        while entry.worse and entry.parent in self.entries:
            entry = self.entries[entry.parent]
        return entry.run

    def children(self, run_id: str) -> list[Entry]:
        """Oldest first."""
        return [entry for entry in reversed(self.entries.values()) if entry.parent == run_id]

    def watches(self, run_id: str) -> list[Report]:
        if not any(self.workspace.run_folder(run_id).glob("monitoring/*.json")):
            return []
        from server.reporting.monitoring import stored_watches  # It loads torch.

        return stored_watches(self.workspace, run_id)

    def validation(self, run_id: str) -> Report | None:
        """The latest of the same method and data set."""
        files = self.workspace.folder.glob("validations/*.json")
        written = tuple(sorted(file.stat().st_mtime_ns for file in files))
        if not written:
            return None
        return _validation(self.workspace.folder, run_id, written, tuple(self.entries))

    def report(self, run_id: str, *, every_round: bool = False) -> Report:
        """As of the latest evaluation; with `every_round`, what was sent since counts too."""
        entry = self.entries[run_id]
        steps = entry.steps if every_round or entry.status != "running" else None
        report = _report(self.workspace.folder, entry, steps)
        return report | {"hospitals_before": self._hospitals_before(entry)}

    def _hospitals_before(self, entry: Entry) -> list[list[str]]:
        """Those of each older run of its federation, oldest first."""
        names = defaultdict(list)
        with self.workspace.reading() as session:
            for run, name in session.execute(select(Site.run_id, Site.name)):
                names[run].append(name)
        older = takewhile(lambda each: each.run != entry.run, reversed(self.entries.values()))
        return [names[each.run] for each in older if each.federation == entry.federation]

    def finished(self) -> list[Report]:
        """As `list_runs` gives them, each with its `settings` and `parent`."""
        done = tuple(entry for entry in self.entries.values() if entry.status == "finished")
        return _finished(self.workspace.folder, done)

    def against(self, run_id: str, other: str) -> Report | None:
        return _against(self.workspace.folder, self.entries[run_id], self.entries[other])

    def gain(self, report: Report) -> Gain | None:
        """With the latest run that has the same cases and input, and trained the other way."""
        methods = {entry.method for entry in self.entries.values()}
        if report["status"] != "finished" or ALONE not in methods:
            return None
        own, is_alone = settings_of(report), report["method"] == ALONE
        for other in reversed(self.finished()):
            unlike = [k for k, value in settings_of(other).items() if own.get(k, value) != value]
            if (
                (other["method"] not in _YARDSTICKS if is_alone else other["method"] == ALONE)
                and (other["fingerprints"], other["task"])
                == (report["fingerprints"], report["task"])
                and not any(key.startswith(OF_THE_INPUT) for key in unlike)
            ):
                alone, together = (report, other) if is_alone else (other, report)
                changes = self.against(together["run"], alone["run"])
                training = [key for key in unlike if key.startswith(OF_TRAINING)]
                if not changes:
                    return None
                old, new = self._folds(alone), self._folds(together)
                pairs = tuple((old[split], new[split]) for split in new if split in old)
                within = _gain(self.workspace.folder, pairs)
                return Gain(alone["run"], together["run"], changes, training, within, len(pairs))
        return None

    def _folds(self, run: Report) -> dict[str, Entry]:
        """This run, and one for each other fold of its cross-validation, by their splits."""

        def kind(each: Report) -> tuple[object, ...]:
            settings = settings_of(each) | {"split.fold": None}
            return settings, each["fingerprints"]["data"], bool(each["parent"])

        alike = [each for each in self.finished() if run["fold"] and kind(each) == kind(run)]
        folds = {settings_of(each)["split.fold"]: each for each in (*alike, run)}
        return {each["fingerprints"]["split"]: self.entries[each["run"]] for each in folds.values()}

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
    counts = (
        select(func.count()).where(table.run_id == Run.id).scalar_subquery()
        for table in (Metric, Gap, Round, Site, Stage)
    )
    query = select(Run, *counts).order_by(Run.created.desc(), Run.id.desc())
    with workspace.reading() as session:
        rows = session.execute(query).all()
    return [
        Entry(
            run=run.id,
            federation=run.federation.get("name"),
            status=workspace.status(run),
            error=run.error,
            begun=rounds > 0,
            evaluations=evaluations,
            gaps=gaps,
            steps=rounds + sites + stages,
            on_the_side=not run.parent and bool(run.federation.get("validation")),
            parent=run.parent,
            change=run.change,
            worse=run.is_worse,
            options=run.options,
            settings=run.settings,
        )
        for run, evaluations, gaps, rounds, sites, stages in rows
    ]


@lru_cache(maxsize=8)
def _report(folder: Path, entry: Entry, _steps: int | None) -> Report:
    return build_report(Workspace(folder), entry.run)


@lru_cache(maxsize=8)
def _against(folder: Path, entry: Entry, other: Entry) -> Report | None:
    return compare_runs(Workspace(folder), entry.run, other.run)


@lru_cache(maxsize=8)
def _gain(folder: Path, pairs: tuple[tuple[Entry, Entry], ...]) -> Report:
    alone, together = (
        OutOfFold([results_of(Workspace(folder), entry.run) for entry in side])
        for side in zip(*pairs, strict=True)
    )
    return together.gain(alone)


@lru_cache(maxsize=8)
def _validation(folder: Path, run_id: str, *_state: object) -> Report | None:
    return latest_validation(Workspace(folder), run_id)


@lru_cache(maxsize=1)
def _finished(folder: Path, done: tuple[Entry, ...]) -> list[Report]:
    more = {entry.run: {"settings": entry.settings, "parent": entry.parent} for entry in done}
    return [
        head | more[head["run"]] for head in list_runs(Workspace(folder)) if head["run"] in more
    ]


@dataclass
class Following:
    """One viewer's memory. The run on the screen is never swapped without a word."""

    known: set[str]
    """The runs that are no news."""
    default: str | None = None
    """What is shown while the address names no run."""
    untrained: set[str] = field(default_factory=set)
    """Those last seen without any result. Such a run is deleted if its input is refused."""
    refused: str | None = None
    """A run that went in that way while it was shown, until the next one starts."""

    def pick(self, runs: Runs, asked: str | None) -> str | None:
        """The run to show, which may not exist. None if there is none yet."""
        wanted = asked or self.default
        if wanted in self.untrained - runs.entries.keys():
            self.refused, self.default, wanted = wanted, None, None
        if self.refused and (news := self.news(runs)):
            self.refused = None
            wanted = wanted or news[0]
        self.untrained = {run for run, entry in runs.entries.items() if not entry.evaluations}
        if wanted is None:
            wanted = runs.default()
        if not self.refused and wanted != asked:
            self.default = wanted
        self.known |= {wanted} if wanted else set()
        return wanted

    def news(self, runs: Runs) -> list[str]:
        """Newest first."""
        return [run for run in runs.entries if run not in self.known]
