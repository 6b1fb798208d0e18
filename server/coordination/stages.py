"""The steps of a stage: train in rounds, calibrate, evaluate. Each is committed when it is done."""

import time
from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Any

import torch

from fedsim import protocol
from fedsim.methods.base import Candidate, Contribution, Returns, Turn
from fedsim.methods.registry import build_method
from fedsim.settings.sections import Settings
from fedsim.statistics.alignment import solve_alignment
from fedsim.statistics.familiarity import THRESHOLD
from fedsim.statistics.moments import check_moments
from fedsim.tasks import TASKS, Validation
from fedsim.tensors import Tensors, from_bytes, prefixed, to_bytes
from server.coordination.contributions import (
    Contributions,
    alignment_artefact,
    alignment_moments,
    stage_artefact,
    stages_among,
    turns_of,
)
from server.coordination.facts import stage_facts
from server.coordination.review import review, stage_before_update
from server.coordination.scoring import Scoring
from server.coordination.tallying.scoring import TalliedScoring
from server.coordination.tallying.sums import SecureSums
from server.coordination.workload import Step, workload
from server.errors import StateLostError, refusing
from server.planning.plan import Plan
from server.progress import Listener
from server.reporting.scores import split_by_image
from server.store import MODEL, Journal, tables
from server.transport.averaging import average
from server.transport.messenger import Reply


def lost_stages(journal: Journal, plan: Plan) -> list[int]:
    """Those to train again, as a vault may be erased. A file that a workspace lacks is an error."""
    return stages_among(journal.missing(), plan) if journal.vault else []


class Stages:
    def __init__(
        self, journal: Journal, settings: Settings, sums: SecureSums, listener: Listener
    ) -> None:
        messenger, self._sums = sums.messenger, sums
        self._journal, self._messenger, self._listener = journal, messenger, listener
        self._record = journal.load()
        self._plan = plan = Plan.of(self._record)
        self._lost = lost_stages(journal, plan)
        self._settings = settings
        self._software = next(iter(plan.sites.values())).software
        self._method = build_method(settings, self._software.shape)
        self._task = TASKS[settings.task]
        self._scoring = Scoring(settings, plan, messenger)
        if settings.privacy.guarded:
            self._scoring = TalliedScoring(settings, plan, messenger, sums)
        self._calibrated = {row.number: row for row in self._record.stages}
        self._work = workload(plan, settings.train.epochs, self._method.rounds)
        self._gathered = Contributions(self._method, plan, self._read)
        self._in_store = max(self._calibrated, default=0) * journal.holds(MODEL)
        """The stage whose model is the journal's."""

    @property
    def _contributions(self) -> list[Contribution]:
        return self._gathered.parts

    def run(self) -> None:
        record, plan, work = self._record, self._plan, self._work
        rounds = {(row.stage, row.number) for row in record.rounds if row.stage not in self._lost}
        sound = plan.stages[: self._lost[0] - 1] if self._lost else plan.stages
        done: set[Step] = {*rounds}
        done |= {(row.number, "calibrate") for row in record.stages if row.number in sound}
        tested = {(row.stage, row.site) for row in record.metrics if row.stage in sound}
        due = {
            stage: [
                site for site in plan.present(plan.testers(stage)) if (stage, site) not in tested
            ]
            for stage in plan.stages
        }
        done |= {(stage, "evaluate") for stage in plan.stages if not due[stage]}
        behind = sum(work[step] for step in work if step in done)
        self._listener.planned(list(plan.sites.values()), behind, sum(work.values()))
        before, base = None, stage_before_update(record, plan)
        for stage in plan.stages:
            self._train(stage, sum(own == stage for own, _ in rounds))
            self._gathered.take_in(stage)
            if (stage, "calibrate") not in done:
                self._calibrate(stage)
            if due[stage]:
                self._evaluate(stage, due[stage])
            if stage == base:
                before = self._model(stage)
        if before:
            self._listener.working("Comparing with the model before the update")
            last = len(plan.stages)
            review(
                self._journal, self._messenger, self._context(last), base, before, self._model(last)
            )

    def _train(self, stage: int, finished: int) -> None:
        rounds = range(1, self._method.rounds + 1)
        if self._software.clip and not finished:
            self._align(stage, self._software.clip)
        try:
            for number in rounds[finished:]:
                self._round(stage, number)
                finished = number
        except StateLostError:
            title = self._plan.title(stage)
            self._listener.note(f"{title}: a site lost its training state, so it starts again.")
            if self._plan.joint and self._plan.absent & self._plan.sites.keys():
                raise  # The first round would need the sites that have been left out.
            self._journal.forget_rounds(stage)
            self._listener.advanced(-sum(self._work[stage, n] for n in rounds[:finished]))
            for number in rounds:
                self._round(stage, number)

    def _align(self, stage: int, clip: protocol.ClipShape) -> None:
        self._announce(stage, "embedding with CLIP")
        request = protocol.Align(**self._context(stage))
        shapes = request.shapes(self._software.shape, clip)
        sites = self._plan.present(self._plan.turns[stage])
        replies = self._messenger.ask(sites, request, {}, protocol.Trained, shapes)
        for name, reply in replies.items():
            with refusing(name):
                check_moments(prefixed("CLIP", reply.tensors), "CLIP")
        sums = {
            alignment_artefact(name, self._plan.batch(stage, name).number): to_bytes(reply.tensors)
            for name, reply in replies.items()
        }
        self._reopen(stage)
        self._journal.commit([], sums)

    def _round(self, stage: int, number: int) -> None:
        method, started = self._method, time.monotonic()
        self._announce(stage, f"round {number} of {method.rounds}")
        turns = self._turns(stage, number, sorted(self._plan.present(self._plan.turns[stage])))
        returned = self._read(stage_artefact(stage)) if number > 1 else {}
        replies = self._taught(turns, method.send(turns[0], self._contributions, returned))
        for turn in turns:
            with refusing(turn.site):
                if replies[turn.site].header.cases != turn.cases:
                    raise ValueError("it does not count the training cases that the site described")
                method.check_reply(replies[turn.site].tensors)
        returns = Returns(turns, [replies[turn.site].tensors for turn in turns], average)
        merged = method.merge(returns, self._contributions, returned)
        rows = [
            tables.Round(
                run_id=self._record.id,
                stage=stage,
                number=number,
                site=name,
                figures=reply.header.figures,
                seconds=time.monotonic() - started,
                reply_bytes=reply.size,
            )
            for name, reply in replies.items()
        ]
        self._reopen(stage)
        self._journal.commit(rows, {stage_artefact(stage): to_bytes(merged)})
        self._listener.advanced(self._work[stage, number])

    def _taught(self, turns: list[Turn], sent: Tensors) -> dict[str, Reply[protocol.Trained]]:
        """Under `joint` all sites get the same tensors, and answer in the same shapes."""
        sites, shapes = [turn.site for turn in turns], self._method.reply_shapes(turns[0])
        request = protocol.Train(**self._context(turns[0].stage), round=turns[0].round)
        if not (self._plan.joint and self._method.sums and self._settings.privacy.guarded):
            return self._messenger.ask(sites, request, sent, protocol.Trained, shapes)
        replies, totals = self._sums.ask(sites, request, sent, protocol.Trained, shapes)
        cases = sum(turn.cases for turn in turns)
        mean = {name: torch.from_numpy(total / cases).float() for name, total in totals.items()}
        return {site: reply._replace(tensors=mean) for site, reply in replies.items()}

    def _reopen(self, stage: int) -> None:
        """Only once a site has answered: until then, the right cache can still save the stage."""
        if stage in self._lost:
            self._journal.reopen(stage)
            self._lost.remove(stage)

    def _calibrate(self, stage: int) -> None:
        method, plan, grid = self._method, self._plan, self._method.candidates()
        turns = self._turns(stage, 1, plan.turns[stage])
        facts = stage_facts(method, plan, turns, self._contributions)
        if not plan.is_scored(stage):
            scores = dict.fromkeys([*self._task.validation, "n"])
            none = {"chosen": {}, "scores": scores, "reply_bytes": {}}
            self._journal.commit(
                [
                    tables.Stage(
                        run_id=self._record.id, number=stage, training=facts, calibration=none
                    )
                ]
            )
            return
        self._announce(stage, "calibrating")
        alignment = self._alignment(stage)

        def assemble(candidates: Sequence[Candidate]) -> Tensors:
            return method.assemble(self._contributions, candidates) | alignment

        validation, threshold, record, sizes = self._scoring.calibrate(
            self._context(stage), assemble, grid
        )
        chosen = grid[validation.candidate]
        if clip := self._software.clip:
            shapes = protocol.Align.shapes(self._software.shape, clip).values()
            record = record | {"alignment_bytes": torch.float32.itemsize * sum(map(prod, shapes))}
        row = tables.Stage(
            run_id=self._record.id,
            number=stage,
            training=facts,
            calibration={
                "chosen": chosen | {f"gate.{name}": at for name, at in validation.gate.items()},
                "scores": validation.scores,
                "unfamiliar_from": threshold,
                **record,
                "reply_bytes": sizes,
            },
        )
        self._calibrated[stage] = replace(row)  # The one that is committed can no longer be read.
        self._journal.commit([row], {MODEL: to_bytes(self._assembled(stage))})
        self._in_store = stage
        self._listener.advanced(self._work[stage, "calibrate"])

    def _model(self, stage: int) -> Tensors:
        """Of the stage that was taken in last."""
        if stage == self._in_store:
            return self._read(MODEL)
        return from_bytes(to_bytes(self._assembled(stage)))

    def _assembled(self, stage: int) -> Tensors:
        calibration = self._calibrated[stage].calibration
        chosen, classes = calibration["chosen"], self._plan.scope(stage).classes
        gate = {name: chosen[key] for name in classes if (key := f"gate.{name}") in chosen}
        grid = self._method.candidates()
        candidate = next((row for row in grid if row.items() <= chosen.items()), grid[0])
        model = self._method.assemble(self._contributions, [candidate]) | self._alignment(stage)
        model |= self._task.chosen_tensors(Validation(0, {}, gate), classes)
        if (threshold := calibration["unfamiliar_from"]) is not None:
            model[THRESHOLD] = torch.tensor([threshold])
        return model

    def _evaluate(self, stage: int, sites: list[str]) -> None:
        self._announce(stage, "testing")
        plan, row = self._plan, self._calibrated[stage]
        counts, sizes, added = self._scoring.evaluate(
            self._context(stage), self._model(stage), row.calibration, sites
        )
        if added:
            self._journal.revise(replace(row, calibration=row.calibration | added))
        self._journal.commit(
            tables.Metric(
                run_id=self._record.id,
                stage=stage,
                site=name,
                counts=own.model_dump(),
                reply_bytes=sizes[name],
            )
            for name, own in counts.items()
        )
        self._listener.advanced(self._work[stage, "evaluate"])
        seen = plan.present(plan.joined(stage))
        if plan.scores_all(stage) and counts.keys() >= {*seen}:
            scores = self._task.scorer([counts[name] for name in seen]).values()
            exact = self._settings.privacy.exact_counts
            text = "done, too few test patients yet"
            if scores[self._task.main] is not None:
                text = self._task.so_far(scores) + " (estimated)" * (not exact)
            if split_by_image(self._record.settings, [plan.sites[name] for name in seen]):
                text += " (split by image)"
            self._listener.note(f"{plan.title(stage)}: {text}")

    def _alignment(self, stage: int) -> Tensors:
        if not self._software.clip:
            return {}
        moments = alignment_moments(self._plan, stage, self._plan.joined(stage), self._read)
        features, ridge = 2 * self._software.shape.width, self._settings.zero_shot.ridge
        return prefixed("zero_shot", solve_alignment(moments, features, ridge))

    def _turns(self, stage: int, number: int, names: list[str]) -> list[Turn]:
        return turns_of(self._method, self._plan, stage, number, names)

    def _context(self, stage: int) -> dict[str, Any]:
        return {
            "run": self._record.id,
            "settings": self._record.settings,
            "data": {name: site.data for name, site in self._plan.sites.items()},
            "origin": self._record.origin,
            "stage": stage,
            "stages": len(self._plan.stages),
            "scope": self._plan.scope(stage),
            "batches": {s: n for s, n in self._plan.latest_batches(stage).items() if n > 1},
        }

    def _read(self, artefact: str) -> Tensors:
        return from_bytes(self._journal.read(artefact))

    def _announce(self, stage: int, step: str) -> None:
        self._listener.working(f"{self._plan.title(stage)}: {step}")
