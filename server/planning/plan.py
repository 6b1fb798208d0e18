"""Who does what in each stage of a run, read from its stored list of turns.

A site may have several turns, each for a batch of its training cases. Its first is when it joins:
that fixes its place among the model's sites and classes, and its scores are followed from there. A
later batch adds to the earlier ones, but for those that it replaces. So no case counts twice.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property
from itertools import groupby
from typing import Self

from fedsim.protocol import Batch, Description, Scope
from server.store.tables import Batch as BatchRow
from server.store.tables import OfRun, Run, Site, Turn


@dataclass(frozen=True)
class Plan:
    turns: dict[int, list[str]]
    """The sites that teach in each stage, counted from 1."""
    sites: dict[str, Description]
    """Those that have a turn, in the order of their first."""
    joint: bool
    absent: frozenset[str]
    """Those that are asked nothing more."""
    every: int
    batches: dict[tuple[int, str], Batch]
    """By stage and site, as each was when it was taught."""
    updates: dict[int, str]
    """The run whose update added a stage."""

    @classmethod
    def of(cls, run: Run) -> Self:
        """A site that stays away loses the turns that it has not had, and later stages move up."""
        absent = frozenset(gap.site for gap in run.gaps)
        had = {(row.stage, row.site) for row in run.rounds}
        turns: dict[int, list[str]] = {}
        moved = {}
        for own, planned in groupby(run.turns, lambda turn: turn.stage):
            stage, names = len(turns) + 1, {turn.site for turn in planned}
            names -= {name for name in absent if (stage, name) not in had}
            if teachers := [row.name for row in run.sites if row.name in names]:
                turns[stage], moved[own] = teachers, stage
        said = {row.name: Description.model_validate(row.description) for row in run.sites}
        rows = [row for row in run.batches if row.stage in moved]
        return cls(
            turns=turns,
            sites={name: said[name] for names in turns.values() for name in names},
            joint=any(turn.joint for turn in run.turns),
            absent=absent,
            every=run.settings.get("evaluation", {}).get("every", 1),
            batches={(moved[row.stage], row.site): Batch(**row.record) for row in rows},
            updates={moved[row.stage]: row.added_by for row in rows if row.added_by},
        )

    @property
    def stages(self) -> range:
        return range(1, 1 + len(self.turns))

    @property
    def sequence(self) -> list[str]:
        """The site of every turn."""
        return [name for names in self.turns.values() for name in names]

    @cached_property
    def every_turn(self) -> list[tuple[int, str]]:
        return [(stage, site) for stage, sites in self.turns.items() for site in sites]

    def batch(self, stage: int, site: str) -> Batch:
        if (stage, site) not in self.batches:
            self.batches[stage, site] = self.sites[site].lessons[0]
        return self.batches[stage, site]

    def standing(self, stage: int) -> list[tuple[int, str]]:
        """The turns so far whose batches no later one has replaced."""
        turns = [(own, site) for own, site in self.every_turn if own <= stage]
        gone = {(site, number) for own, site in turns for number in self.batch(own, site).replaces}
        return [(own, s) for own, s in turns if (s, self.batch(own, s).number) not in gone]

    def latest_batches(self, stage: int) -> dict[str, int]:
        return {s: self.batch(own, s).number for s, own in self.latest_turn(stage).items()}

    def described(self, stage: int) -> dict[str, Description]:
        """The sites that have joined, with the classes and the validation cases of that day."""
        classes, numbers = self.scope(stage).classes, self.latest_batches(stage)
        return {name: self.sites[name].as_of(number, classes) for name, number in numbers.items()}

    def period(self, stage: int) -> date | None:
        """The first day of the latest one that any turn has reached."""
        reached = (self.batch(own, site).period for own, site in self.every_turn if own <= stage)
        return max(filter(None, reached), default=None)

    def is_return(self, stage: int) -> bool:
        return stage in self.turns and not self.newcomers(stage)

    def has_returns(self, stage: int) -> bool:
        return any(map(self.is_return, self.stages[:stage]))

    def is_scored(self, stage: int) -> bool:
        """Of several returns in one period or one update, only the last leaves a model to use."""
        if not (self.is_return(stage) and self.is_return(stage + 1)):
            return True
        now, then = ((self.updates.get(own), self.period(own)) for own in (stage, stage + 1))
        return now != then

    @cached_property
    def first_turn(self) -> dict[str, int]:
        return {name: stage for stage in self.stages[::-1] for name in self.turns[stage]}

    def latest_turn(self, stage: int) -> dict[str, int]:
        """Of each site that has taught by the end of `stage`, in the order in which they joined."""
        return {name: each for each in self.stages[:stage] for name in self.turns[each]}

    def joined(self, stage: int) -> list[str]:
        return list(self.latest_turn(stage))

    def newcomers(self, stage: int) -> list[str]:
        return [name for name in self.turns[stage] if self.first_turn[name] == stage]

    def scores_all(self, stage: int) -> bool:
        """Otherwise only the stage's own site calibrates and tests, if any does."""
        due = stage % self.every == 0 or stage in (1, len(self.turns))
        return due and self.is_scored(stage)

    def calibrators(self, stage: int) -> list[str]:
        sites = self.joined(stage) if self.scores_all(stage) else self.testers(stage)
        described = self.described(stage)
        return [name for name in sites if described[name].taught]

    def testers(self, stage: int) -> list[str]:
        if self.scores_all(stage):
            return list(self.sites)
        return self.turns[stage] if self.is_scored(stage) else []

    def present(self, sites: list[str]) -> list[str]:
        return [site for site in sites if site not in self.absent]

    def scope(self, stage: int) -> Scope:
        sites = [self.sites[name] for name in self.joined(stage)]
        held = {name for turn in self.standing(stage) for name in self.batch(*turn).train}
        taught = (sorted(self.batch(*turn).train) for turn in self.every_turn if turn[0] <= stage)
        return Scope(
            sites=[site.site for site in sites],
            groups=[site.group or site.site for site in sites],
            classes=list(dict.fromkeys(name for names in taught for name in names if name in held)),
        )

    def title(self, stage: int) -> str:
        if self.joint:
            return "All sites together"
        return f"Stage {stage} of {len(self.turns)}, {self.turns[stage][0]}"

    def copied(self, run_id: str, stages: Sequence[int]) -> list[Turn | BatchRow]:
        """These stages, as the first ones of another run."""
        return [
            row
            for new, old in enumerate(stages, start=1)
            for site in self.turns[old]
            for row in turn_rows(
                Turn(run_id=run_id, stage=new, site=site, joint=self.joint),
                self.batch(old, site),
                self.updates.get(old),
            )
        ]


def turn_rows(turn: Turn, batch: Batch, added_by: str | None = None) -> list[Turn | BatchRow]:
    record = batch.model_dump(mode="json")
    row = BatchRow(run_id=turn.run_id, stage=turn.stage, site=turn.site, record=record)
    return [turn, replace(row, added_by=added_by)]


def rows_of(
    turns: list[Turn | BatchRow], sites: Mapping[str, Description], known: int = 0
) -> list[OfRun]:
    """What puts turns on record: they, and their sites, placed after the `known` ones."""
    runs = {turn.site: turn.run_id for turn in turns}
    described = (
        Site(run_id=run, name=name, position=place, description=sites[name].model_dump(mode="json"))
        for place, (name, run) in enumerate(runs.items(), start=known + 1)
    )
    return [*described, *sorted(turns, key=lambda row: row.__tablename__)]
