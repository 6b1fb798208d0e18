"""Match the runs that a comparison needs with those that the workspace has already."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import fedsim
from fedsim.fingerprints import fingerprint
from fedsim.methods.resolving import changed
from fedsim.protocol import Description, SplitName
from fedsim.settings.files import flatten
from fedsim.settings.sections import Settings
from fedsim.tasks import TASKS
from server.compare.design import Row
from server.embedded import Embedded
from server.errors import can_resume
from server.planning.options import Options
from server.planning.plan import Plan
from server.planning.schedules import Roster, order_sites
from server.store import Workspace
from server.store.tables import Run

_AS_LISTED = {"schedule": "listed", "rotation": 0}
_LOADING = {"backbone", "image", "volume"}
_DIVERGENCE = ("values that are not finite", "has blown up", "absurdly large values")
"""In a run's error: found by a site, or by the server in a reply."""


class ValidationRoster(Roster):
    """That of a run which a validation or a search made, and nobody asked for as a model."""

    validation: bool = True


@dataclass
class Job:
    row: str
    settings: Settings
    options: Options
    run: str | None
    """One with these very settings, data and software, if there is any."""
    finished: bool
    subject: str
    """A fingerprint of its settings and its data."""
    split: str
    """One of its cases and their split, which a run whose counts have noise does not record."""
    roster: Roster
    factor: float | None
    cases: Mapping[str, Mapping[SplitName, int]]
    """By site and split."""
    diverged: bool
    """Whether a run with these very settings, data and software did."""
    may_lose: bool = False
    """Whether it is one of several candidates."""
    validation: dict[str, Any] | None = None
    """Its scores after the last stage, once a search has read them."""

    @property
    def lost(self) -> bool:
        """Such a job is not tried again."""
        return self.may_lose and self.diverged

    @property
    def title(self) -> str:
        rate = f", learning rate {self.settings.train.learning_rate:g}" if self.factor else ""
        return self.repeat + rate

    @property
    def repeat(self) -> str:
        fold = f", fold {self.settings.split.fold}" if self.settings.split.folds else ""
        return f"{self.row}, seed {self.settings.seed}{fold}"

    def as_json(self) -> dict[str, Any]:
        state = "finished" if self.finished else "stopped" if self.run else "new"
        return {
            "row": self.row,
            "state": "diverged" if self.lost else state,
            "run": self.run,
            "factor": self.factor,
            "settings": self.settings.model_dump(mode="json"),
        }


def has_diverged(error: str | None) -> bool:
    return any(words in (error or "") for words in _DIVERGENCE)


def plan_jobs(
    rows: Sequence[Row], options: Options, federation: Embedded, workspace: Workspace, device: str
) -> list[Job]:
    """Seed by seed, so that a comparison which is stopped has whole pairs.

    Raises whatever any of the runs would raise before it trains.
    """
    candidates: dict[str, list[str]] = {}
    for run_id, stored in workspace.settings_of_runs().items():
        candidates.setdefault(fingerprint(stored | _AS_LISTED), []).append(run_id)
    tested = TASKS[rows[0].runs[0].task].tested.model_fields.keys()

    def serves(run: Run, settings: Settings, sites: Mapping[str, Description]) -> bool:
        if run.version != fedsim.__version__ or run.parent or run.gaps:
            return False
        own = Options.model_validate(run.options)
        return (
            all(getattr(own, key) == getattr(options, key) for key in ("data", "demo"))
            and all(row.counts.keys() == tested for row in run.metrics)
            and _began_with(run, sites, settings, federation)
        )

    lists = _public_lists(rows, federation)
    planned = [
        (row, changed(row.runs[repeat], own) if own else row.runs[repeat])
        for repeat in range(len(rows[0].runs))
        for row, own in zip(rows, lists, strict=True)
    ]
    described = _described(planned, federation, device)
    jobs = []
    for (row, settings), sites in zip(planned, described, strict=True):
        roster, order = federation.roster, _order(row, settings, federation.roster, sites)
        if row.last is not None:
            roster = ValidationRoster(**roster.model_dump())
        if order:
            settings = changed(settings, _AS_LISTED)
            roster = roster.model_copy(update={"sites": order, "ordered": True})
        record = settings.model_dump(mode="json")
        runs = map(workspace.load, reversed(candidates.get(fingerprint(record | _AS_LISTED), [])))
        alike = (run for run in runs if _goes_alike(run, record, roster, by_turns=bool(order)))
        same = [run for run in alike if serves(run, settings, sites)]
        usable = (run for run in same if can_resume(run.error))
        best = max(usable, key=lambda run: run.status == "finished", default=None)
        own = options.model_copy(update={"values": flatten(record), "preset": None})
        finished = best is not None and best.status == "finished"
        data = {
            name: [site.data, site.grouping, site.group, str(site.joined)]
            for name, site in sites.items()
        }
        subject = fingerprint(record, data, *order)
        split = fingerprint({name: site.data for name, site in sites.items()})
        job = Job(
            *(
                row.label,
                settings,
                own,
                best.id if best else None,
                finished,
                subject,
                split,
                roster,
            ),
            factor=row.factor,
            cases={name: site.splits for name, site in sites.items()},
            diverged=not finished and any(has_diverged(run.error) for run in same),
        )
        jobs.append(job)
    return jobs


def _described(
    planned: Sequence[tuple[Row, Settings]], federation: Embedded, device: str
) -> list[dict[str, Description]]:
    """Once for all learning rates, and in an order that loads each backbone once."""
    keys = [each.model_dump_json(exclude={"train": {"learning_rate"}}) for _, each in planned]
    runs = {key: (each, row.given) for key, (row, each) in zip(keys, planned, strict=True)}
    loads = {key: each.model_dump_json(include=_LOADING) for key, (each, _) in runs.items()}
    order = sorted(runs, key=loads.__getitem__)
    said = dict(zip(order, federation.describe([runs[key] for key in order], device), strict=True))
    return [said[key] for key in keys]


def _order(
    row: Row, settings: Settings, roster: Roster, sites: Mapping[str, Description]
) -> list[str]:
    """That of the schedule, with the row's `last` sites moved to the end. Empty if it has none."""
    if not (last := row.last):
        return []
    dates = {name: site.joined for name, site in sites.items()}
    order = order_sites(settings.schedule, roster, dates, settings.seed)
    shift = settings.rotation % len(order)
    return sorted(order[shift:] + order[:shift], key=last.__contains__)


def _goes_alike(run: Run, record: Mapping[str, Any], roster: Roster, *, by_turns: bool) -> bool:
    """`by_turns`, any schedule will do that gave the roster's order."""
    if by_turns and run.turns:
        plan = Plan.of(run)
        return plan.sequence == roster.sites and not plan.joint
    same = all(run.settings[key] == record[key] for key in _AS_LISTED)
    return same and Roster(**run.federation) == Roster(**roster.model_dump())


def _public_lists(rows: Sequence[Row], federation: Embedded) -> list[dict[str, list[str]]]:
    """Those that each row's runs will have on record. Rows that differ in epsilon share them."""
    found: dict[tuple[bool, str], dict[str, list[str]]] = {}
    lists = []
    for settings in (row.runs[0] for row in rows):
        way = settings.privacy.guarded, settings.model_dump_json(exclude={"privacy": {"epsilon"}})
        if way not in found:
            found[way] = federation.public_lists(settings)
        lists.append(found[way])
    return lists


def _began_with(
    run: Run, sites: Mapping[str, Description], settings: Settings, federation: Embedded
) -> bool:
    """A guarded run's record is not exact, so the sites' cache tells what their data was."""
    told = Plan.of(run).sites
    if told and settings.privacy.guarded:
        dates = {spec.name: spec.joined for spec in federation.sites if spec.joined}
        told = {
            name: told[name].model_copy(update=dict(held) | {"group": told[name].group})
            for name, held in federation.holdings_in(run.id, settings).items()
            if name in told and dates.get(name, told[name].joined) == told[name].joined
        }
        return _essence(told) == _essence(sites)
    return _essence(told) in ({}, _essence(sites))


def _essence(sites: Mapping[str, Description]) -> dict[str, Any]:
    """Data, patients, dates, weights, preprocessing, method file and version."""
    return {name: site.model_dump(exclude={"libraries"}) for name, site in sites.items()}
