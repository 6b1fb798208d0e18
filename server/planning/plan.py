"""Who does what in each stage of a run, read from its stored list of turns.

A site may have several turns. Its first is when it joins: that fixes its place among the model's
sites and classes, and its scores are followed from there. In a later one it trains again on all its
training cases, and what it sends takes the place of what it sent before. So the model has one entry
for each site, and no case counts twice in a sum.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Self

from fedsim.protocol import Description, Scope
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

    @classmethod
    def of(cls, run: Run) -> Self:
        """A site that stays away loses the turns that it has not had, and later stages move up."""
        absent = frozenset(gap.site for gap in run.gaps)
        had = {(row.stage, row.site) for row in run.rounds}
        turns: dict[int, list[str]] = {}
        for _, planned in groupby(run.turns, lambda turn: turn.stage):
            stage, names = len(turns) + 1, {turn.site for turn in planned}
            names -= {name for name in absent if (stage, name) not in had}
            if teachers := [row.name for row in run.sites if row.name in names]:
                turns[stage] = teachers
        said = {row.name: Description.model_validate(row.description) for row in run.sites}
        return cls(
            turns=turns,
            sites={name: said[name] for names in turns.values() for name in names},
            joint=any(turn.joint for turn in run.turns),
            absent=absent,
            every=run.settings.get("evaluation", {}).get("every", 1),
        )

    @property
    def stages(self) -> range:
        return range(1, 1 + len(self.turns))

    @property
    def sequence(self) -> list[str]:
        """The site of every turn."""
        return [name for names in self.turns.values() for name in names]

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
        """Otherwise only the stage's own site calibrates and tests."""
        return stage % self.every == 0 or stage in (1, len(self.turns))

    def calibrators(self, stage: int) -> list[str]:
        return self.joined(stage) if self.scores_all(stage) else self.turns[stage]

    def testers(self, stage: int) -> list[str]:
        return list(self.sites) if self.scores_all(stage) else self.turns[stage]

    def present(self, sites: list[str]) -> list[str]:
        return [site for site in sites if site not in self.absent]

    def scope(self, stage: int) -> Scope:
        sites = [self.sites[name] for name in self.joined(stage)]
        return Scope(
            sites=[site.site for site in sites],
            groups=[site.group or site.site for site in sites],
            classes=list(dict.fromkeys(label for site in sites for label in site.taught)),
        )

    def title(self, stage: int) -> str:
        if self.joint:
            return "All sites together"
        return f"Stage {stage} of {len(self.turns)}, {self.turns[stage][0]}"


def rows_of(turns: list[Turn], sites: Mapping[str, Description], known: int = 0) -> list[OfRun]:
    """What puts turns on record: they, and their sites, placed after the `known` ones."""
    runs = {turn.site: turn.run_id for turn in turns}
    described = (
        Site(run_id=run, name=name, position=place, description=sites[name].model_dump(mode="json"))
        for place, (name, run) in enumerate(runs.items(), start=known + 1)
    )
    return [*described, *turns]
