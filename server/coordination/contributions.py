"""What the finished turns have left, gathered as the method wants it."""

from collections.abc import Callable, Collection
from typing import Any

from fedsim.fingerprints import fingerprint
from fedsim.methods.base import Contribution, Method, Turn, pooled_turn
from fedsim.statistics.moments import Moments, from_reply, pool
from fedsim.tensors import Tensors
from server.planning.plan import Plan

Read = Callable[[str], Tensors]
"""From an artefact's name to its tensors."""


def stage_artefact(stage: int) -> str:
    """The name of what a stage's latest round left."""
    return f"stage-{stage}"


def alignment_artefact(site: str, batch: int = 1) -> str:
    """The name of a batch's sums for the map into CLIP's space."""
    return f"alignment-{fingerprint(site)[:16]}" + f"-{batch}" * (batch > 1)


def artefacts_of(plan: Plan, stage: int) -> list[str]:
    """All that a stage may have. Its own comes first."""
    batches = ((site, plan.batch(stage, site).number) for site in plan.turns[stage])
    return [stage_artefact(stage), *(alignment_artefact(*each) for each in batches)]


def stages_among(artefacts: Collection[str], plan: Plan) -> list[int]:
    """Those that any of these belongs to."""
    return [stage for stage in plan.stages if {*artefacts} & {*artefacts_of(plan, stage)}]


def turns_of(
    method: Method[Any], plan: Plan, stage: int, number: int, sites: list[str]
) -> list[Turn]:
    scope = plan.scope(stage)
    turns = [Turn.of(site, plan.batch(stage, site), stage, number, scope) for site in sites]
    return [pooled_turn(turns)] if method.pools else turns


def alignment_moments(plan: Plan, stage: int, sites: list[str], read: Read) -> Moments:
    batches = [(site, plan.batch(own, site)) for own, site in plan.standing(stage) if site in sites]
    return pool(
        from_reply(read(alignment_artefact(site, batch.number)), [batch.cases])
        for site, batch in sorted(batches, key=lambda each: each[0])
    )


class Contributions:
    def __init__(self, method: Method[Any], plan: Plan, read: Read) -> None:
        self._method, self._plan, self._read = method, plan, read
        self.parts: list[Contribution] = []
        """The first of each site, in the order in which they joined; then any further ones."""

    def take_in(self, stage: int) -> None:
        """Add a trained stage. They must come in order."""
        plan, stages = self._plan, [stage]
        if any(plan.batch(stage, site).replaces for site in plan.turns[stage]):
            # What is condensed cannot be taken apart, so all are gathered anew.
            self.parts, stages = [], [own for own, _ in plan.standing(stage)]
        for own in stages:
            for new in self.left_by(own):
                known = any(part.site == new.site for part in self.parts)
                parts = self._method.absorb(self.parts, new) if known else [*self.parts, new]
                firsts = {part.site: part for part in reversed(parts)}
                self.parts = [firsts[site] for site in plan.sites if site in firsts]
                self.parts += [part for part in parts if part is not firsts[part.site]]
            self.parts = self._method.condense(self.parts)

    def left_by(self, stage: int) -> list[Contribution]:
        """One stage's alone, for each site that taught in it."""
        plan, teachers, tensors = self._plan, self._plan.turns[stage], Tensors()
        replaced = plan.batch(stage, teachers[0]).replaces
        for own in plan.stages[: stage - 1] if replaced else ():
            # What a method asks for only once, such as the first stage's adapter, stays.
            if plan.turns[own] == teachers and plan.batch(own, teachers[0]).number in replaced:
                tensors |= self._read(stage_artefact(own))
        tensors |= self._read(stage_artefact(stage))
        known = plan.scope(stage).classes if plan.has_returns(stage) else ()
        return [
            Contribution(
                turn.site,
                plan.sites[turn.site].group or turn.site,
                turn.classes,
                turn.counts,
                turn.cases,
                tensors,
                stage,
                known,
            )
            for turn in turns_of(self._method, plan, stage, self._method.rounds, teachers)
        ]
