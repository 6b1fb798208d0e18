"""Give every row the same few learning rates, and choose among them on validation cases.

A patient who validates under one split is tested under another. So each split has a choice of its
own, and only runs with the very same split share one.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import inf, log

from fedsim.errors import InputError
from fedsim.methods.resolving import acting, changed
from fedsim.settings.files import flatten
from fedsim.settings.sections import Settings
from fedsim.tasks import TASKS
from server.compare.design import RATE, Row
from server.compare.jobs import Job, ValidationRoster
from server.reporting.reports import Report
from server.store import Workspace

_LOSS = "log_loss"
"""Far steadier than an accuracy, and weighted alike for all runs on one split."""


def trains(settings: Settings) -> bool:
    return RATE in acting(flatten(settings.model_dump()))


def criterion(task: str) -> str:
    """The validation score that chooses."""
    names = TASKS[task].validation
    return _LOSS if _LOSS in names else names[0]


def candidate_rows(rows: Sequence[Row], factors: Sequence[float]) -> list[Row]:
    """In place of each row that trains, one for each factor. The nearest to 1 comes first."""
    if not factors:
        return list(rows)
    if any(row.runs[0].privacy.guarded for row in rows):
        raise InputError(
            "With privacy.epsilon or privacy.exact_counts=false, sites send no validation scores, "
            "so --search has nothing to choose by. Leave out --search, or those settings."
        )
    searched = [row.label for row in rows if trains(row.runs[0])]
    if not searched:
        raise InputError(f"None of these methods has a {RATE} to search. Leave out --search.")
    nearest = sorted(factors, key=lambda factor: abs(log(factor)))
    return [
        each
        for row in rows
        for each in ([_scaled(row, f) for f in nearest] if row.label in searched else [row])
    ]


def _scaled(row: Row, factor: float) -> Row:
    rate = row.runs[0].train.learning_rate
    rate = rate if factor == 1 else float(f"{rate * factor:.9g}")
    return row._replace(runs=[changed(run, {RATE: rate}) for run in row.runs], factor=factor)


@dataclass(frozen=True)
class _Place:
    """One run of the table."""

    candidates: list[Job]
    tried: list[Job]
    """Those of the first seed with this split, in the same order. They decide."""

    @property
    def searches(self) -> bool:
        return self.candidates is self.tried and len(self.tried) > 1

    @property
    def waits(self) -> bool:
        return self.candidates is not self.tried and len(self.tried) > 1


class Search:
    """Which of the planned jobs stand in the table. Without factors, all do."""

    def __init__(self, jobs: Sequence[Job], workspace: Workspace) -> None:
        self._workspace = workspace
        groups: dict[tuple[str, int, int], list[Job]] = {}
        for job in jobs:
            groups.setdefault((job.row, job.settings.seed, job.settings.split.fold), []).append(job)
        firsts: dict[tuple[str, str], list[Job]] = {}
        self._places = [
            _Place(own, firsts.setdefault((own[0].row, own[0].split), own))
            for own in groups.values()
        ]
        for place in (place for place in self._places if place.searches):
            if not any(site["validation"] for site in place.tried[0].cases.values()):
                raise InputError(
                    f"--search needs validation cases, and seed {place.tried[0].settings.seed} "
                    "leaves none. Raise split.validation, or leave out --search."
                )
            hopeless = all(job.diverged for job in place.tried)
            for job in place.tried:
                job.roster = ValidationRoster(**job.roster.model_dump())
                job.may_lose, job.diverged = True, job.diverged and not hopeless

    def opening(self) -> list[Job]:
        """Those that wait for no choice."""
        return [job for place in self._places if not place.waits for job in place.candidates]

    def following(self) -> list[Job]:
        """After those, the runs that take over an earlier seed's choice."""
        chosen = (self._chosen(place) for place in self._places if place.waits)
        return [job for job in chosen if job]

    def standing(self) -> list[Job]:
        """One for each row, seed and fold, where a rate could be chosen."""
        return [job for job in map(self._chosen, self._places) if job]

    def failed(self) -> list[str]:
        """The titles of what is lacking. A candidate that diverged beside a sound one just lost."""
        titles = []
        for place in self._places:
            if not (chosen := self._chosen(place)):
                titles.append(place.candidates[0].repeat)
            elif place.searches:
                titles += [job.title for job in place.tried if not (job.finished or job.lost)]
            elif not chosen.finished:
                titles.append(chosen.title)
        return titles

    def plan(self) -> Iterator[Report]:
        for place in self._places:
            if not place.waits:
                yield from (job.as_json() for job in place.candidates)
            elif all(job.finished or job.lost for job in place.tried):
                yield (self._chosen(place) or place.candidates[0]).as_json()
            else:
                unknown = place.candidates[0].as_json()
                unknown["settings"]["train"]["learning_rate"] = None
                yield unknown | {"state": "new", "run": None, "factor": None}

    def offer(self) -> None:
        """A candidate's run is passed over as a workspace's latest, unless it stands in a table."""
        for job in (job for job in self.standing() if job.finished):
            roster = dict(self._workspace.load(str(job.run)).federation)
            if roster.pop("validation", False):
                self._workspace.update(str(job.run), federation=roster)

    def record(self) -> Mapping[str, list[Report]]:
        """For each row that was searched, its searches: one for each split."""
        searches: dict[str, list[Report]] = {}
        for place in (place for place in self._places if place.searches):
            settings, chosen = place.tried[0].settings, self._chosen(place)
            candidates = [
                {
                    "factor": job.factor,
                    "learning_rate": job.settings.train.learning_rate,
                    "run": job.run if job.finished else None,
                    "score": self._score(job),
                    "diverged": job.lost,
                }
                for job in sorted(place.tried, key=lambda job: job.factor or 1)
            ]
            searches.setdefault(place.tried[0].row, []).append(
                {
                    "seed": settings.seed,
                    "fold": settings.split.fold if settings.split.folds else None,
                    "factor": chosen and chosen.factor,
                    "candidates": candidates,
                }
            )
        return searches

    def _chosen(self, place: _Place) -> Job | None:
        """Of equals, the first."""
        if len(place.candidates) == 1:
            return place.candidates[0]
        sign = 1 if criterion(place.tried[0].settings.task) == _LOSS else -1
        losses = {
            index: inf if (score := self._score(job)) is None else sign * score
            for index, job in enumerate(place.tried)
            if job.finished
        }
        return place.candidates[min(losses, key=losses.__getitem__)] if losses else None

    def _score(self, job: Job) -> float | None:
        if job.finished and job.validation is None:
            job.validation = self._workspace.load(str(job.run)).stages[-1].calibration["scores"]
        return (job.validation or {}).get(criterion(job.settings.task))
