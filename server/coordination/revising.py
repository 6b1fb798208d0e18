"""Bring a run's record in line with sites whose cases are no longer those on it.

What an erased patient bore on is forgotten, new batches get turns, and tests on cases that have
changed are forgotten. That is one transaction, after which nothing differs any more.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property
from itertools import groupby, zip_longest
from typing import Any, NamedTuple

from fedsim.errors import InputError, first_few
from fedsim.methods.base import Method
from fedsim.protocol import Batch, Description
from fedsim.settings.sections import Settings
from server.coordination.contributions import artefacts_of
from server.planning.change import Change
from server.planning.plan import Plan, turn_rows
from server.store import Forgotten, Journal, tables


class _Turn(NamedTuple):
    stage: int
    site: str
    batch: Batch
    added_by: str | None


def differs(old: Description, new: Description) -> bool:
    return (old.data, old.batches, old.erased) != (new.data, new.batches, new.erased)


def first_outdated(run: tables.Run) -> int:
    """The first stage whose record is too old to make its model again; or one past the last."""
    old = (
        row.number
        for row in run.stages
        if row.calibration["reply_bytes"] and "unfamiliar_from" not in row.calibration
    )
    return min(old, default=len(Plan.of(run).turns) + 1)


@dataclass(frozen=True)
class Revision:
    journal: Journal
    settings: Settings
    method: Method[Any]
    sites: Mapping[str, Description]
    """Those that now describe themselves otherwise."""
    finished: Collection[tuple[str, int]]
    """The site and the stage of each turn that has had all its rounds."""

    @property
    def is_due(self) -> bool:
        return bool(self.sites or self._touched)

    def carry_out(self) -> None:
        run, plan, turns = self._run, self._plan, self._turns
        rows: list[tables.OfRun] = [
            replace(row, description=self.sites[row.name].model_dump(mode="json"))
            for row in run.sites
            if row.name in self.sites
        ]
        for stage, site, batch, added_by in turns:
            turn = tables.Turn(run_id=run.id, stage=stage, site=site, joint=plan.joint)
            rows += turn_rows(turn, batch, added_by)
        self._check_classes()
        # Noise is paid for once. What was tested with it stays as it is.
        paid = self.settings.privacy.epsilon is not None and not self.settings.privacy.exact_counts
        forgotten = Forgotten(
            trained=self._redone,
            artefacts=[name for stage in self._redone for name in artefacts_of(plan, stage)],
            calibrated_from=min(self._first_to_calibrate(), first_outdated(run)),
            tested=() if paid else self.sites.keys(),
        )
        self.journal.rewrite(forgotten, rows, self._change())

    @cached_property
    def _run(self) -> tables.Run:
        return self.journal.load()

    @cached_property
    def _plan(self) -> Plan:
        return Plan.of(self._run)

    @cached_property
    def _erased(self) -> dict[str, list[int]]:
        """By site, for each patient who was erased since: the first batch that they bore on."""
        since = {n: s.erased[len(self._plan.sites[n].erased) :] for n, s in self.sites.items()}
        return {name: batches for name, batches in since.items() if batches}

    @cached_property
    def _touched(self) -> list[int]:
        """The stages that an erased patient bore on, or whose cases changed before they ended."""
        plan, touched = self._plan, []
        for stage, site in plan.every_turn:
            taught = plan.batch(stage, site)
            erased = any(0 < number <= taught.number for number in self._erased.get(site, []))
            unfinished = site not in plan.absent and (site, stage) not in self.finished
            if erased or (unfinished and self._described(site, taught) != taught):
                touched.append(stage)
        return touched

    @cached_property
    def _redone(self) -> list[int]:
        """With those that inherit from them, or that move up and so get other random numbers."""
        plan, touched = self._plan, self._touched
        lost = (s for s, site in plan.every_turn if not self._described(site, plan.batch(s, site)))
        moves = self._gained or not {*lost}.isdisjoint(touched)
        if touched and (moves or self.method.inherits != "nothing"):
            return [*plan.stages[touched[0] - 1 :]]
        return sorted({*touched})

    @cached_property
    def _missing(self) -> list[tuple[str, Batch]]:
        """The batches that have no turn yet, by the calendar."""
        plan = self._plan
        known = {(site, plan.batch(stage, site).number) for stage, site in plan.every_turn}
        lessons = (
            (n, batch) for n in plan.sites if n in self.sites for batch in self.sites[n].lessons
        )
        missing = [(site, batch) for site, batch in lessons if (site, batch.number) not in known]
        return sorted(missing, key=lambda turn: turn[1].period or date.max)

    @cached_property
    def _gained(self) -> list[tuple[str, Batch]]:
        """Those that no update brings. An erasure left cases waiting, which now fill them."""
        last = self._plan.latest_batches(len(self._plan.turns))
        return [
            (site, batch)
            for site, batch in self._missing
            if site in self._erased and (batch.number < last[site] or not self.sites[site].news)
        ]

    def _described(self, site: str, batch: Batch) -> Batch | None:
        """That batch as the site has it today."""
        lessons = self.sites.get(site, self._plan.sites[site]).lessons
        return next((each for each in lessons if each.number == batch.number), None)

    @cached_property
    def _turns(self) -> list[_Turn]:
        plan, kept = self._plan, []
        for stage, site in plan.every_turn:
            taught = plan.batch(stage, site)
            if batch := self._described(site, taught) if stage in self._redone else taught:
                kept.append(_Turn(stage, site, batch, plan.updates.get(stage)))
        for site, batch in self._gained:
            kept.insert(self._place_of(site, batch, kept), _Turn(-len(kept), site, batch, None))
        stages = enumerate(groupby(kept, lambda turn: turn.stage), start=1)
        turns = [turn._replace(stage=stage) for stage, (_, own) in stages for turn in own]
        last = plan.latest_batches(len(plan.turns))
        new = [
            (s, b) for s, b in self._missing if b.number > last[s] and (s, b) not in self._gained
        ]
        first = 1 + max((turn.stage for turn in turns), default=0)
        return turns + [_Turn(n, *turn, self._run.id) for n, turn in enumerate(new, start=first)]

    def _place_of(self, site: str, batch: Batch, turns: list[_Turn]) -> int:
        """Among the turns that are done again: by the calendar, and before the site's next."""
        order = list(self._plan.sites)

        def comes_later(turn: _Turn) -> bool:
            if turn.site == site or not (batch.period and turn.batch.period):
                return turn.site == site and turn.batch.number > batch.number
            return (turn.batch.period, order.index(turn.site)) > (batch.period, order.index(site))

        start = self._redone[0] - 1 if self._redone else len(turns)
        return next((n for n in range(start, len(turns)) if comes_later(turns[n])), len(turns))

    def _first_to_calibrate(self) -> int:
        """If turns have gone, the one before them may now be the last, or end its period."""
        if not self._redone:
            return len(self._plan.turns) + 1
        now = [(turn.stage, turn.site) for turn in self._turns]
        moved = any(old not in (new, None) for old, new in zip_longest(self._plan.every_turn, now))
        return max(self._redone[0] - moved, 1)

    def _check_classes(self) -> None:
        """A model that is carried on has a row for each class, and cannot give one up."""
        plan, turns = self._plan, self._turns
        replaced = {(turn.site, number) for turn in turns for number in turn.batch.replaces}
        left = {n for t in turns if (t.site, t.batch.number) not in replaced for n in t.batch.train}
        ever = {name for turn in turns for name in turn.batch.train}
        if self.method.inherits == "model" and not plan.joint and (lost := sorted(ever - left)):
            raise InputError(
                f"No site teaches {first_few(lost)} any more, and the method "
                f"'{self.settings.method}' cannot unlearn a class. Start a new run."
            )

    def _change(self) -> dict[str, Any] | None:
        if not self._run.change:
            return None
        change, last = Change.model_validate(self._run.change), len(self._plan.turns)
        again = (t.site for t in self._turns if t.stage in self._redone or t.stage > last)
        news = {name: site.news for name, site in self.sites.items() if site.news}
        found = {
            "trained": list(dict.fromkeys([*change.trained, *again])),
            "erased": sorted({*change.erased, *self._erased}),
            "news": change.news
            | {name: each for name, each in news.items() if any(dict(each).values())},
        }
        return change.model_copy(update=found).model_dump()
