"""Drive a run from wherever its journal stands: describe, then train, calibrate and evaluate.

Every step reads what it needs from the journal, so a resumed run takes the very same path.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fedsim import protocol
from fedsim.learning.calibration import choose
from fedsim.methods import method_type
from fedsim.methods.base import Contribution, Turn, label_space
from fedsim.metrics.classification import accuracy, balanced_accuracy, pooled
from fedsim.overrides import resolve_settings
from fedsim.tensors import Tensors, from_bytes, to_bytes
from server import checks
from server.errors import StateLostError, refusal
from server.messenger import Messenger
from server.progress import Listener, Workload
from server.schedules import Roster, order_sites
from server.store import tables
from server.store.journal import Journal


def coordinate(journal: Journal, messenger: Messenger, listener: Listener) -> None:
    order = _describe(journal, messenger, listener)
    _Stages(journal, messenger, listener, order).run()


def _describe(
    journal: Journal, messenger: Messenger, listener: Listener
) -> list[protocol.Description]:
    """The sites in the order of their stages."""
    run = journal.load()
    settings, roster = resolve_settings(run.settings), Roster.model_validate(run.federation)
    before = {row.name: protocol.Description.model_validate(row.description) for row in run.sites}
    request = protocol.Describe(
        run=run.id, settings=run.settings, data={name: site.data for name, site in before.items()}
    )
    listener.working("Checking the sites' images")
    sites = messenger.discover(
        request, roster.sites, lambda site: listener.working(f"Checked the images of {site}")
    )
    checks.check_federation(sites, settings.min_class_size)
    if before:
        checks.check_unchanged(before, sites)
        return list(before.values())
    joined = {name: site.joined for name, site in sites.items()}
    order = [sites[name] for name in order_sites(settings.schedule, roster, joined, settings.seed)]
    journal.commit(
        tables.Site(
            run_id=run.id, name=site.site, position=stage, description=site.model_dump(mode="json")
        )
        for stage, site in enumerate(order, start=1)
    )
    return order


@contextmanager
def _refusing(site: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise refusal(site, error) from error


class _Stages:
    def __init__(
        self,
        journal: Journal,
        messenger: Messenger,
        listener: Listener,
        order: list[protocol.Description],
    ) -> None:
        self._journal, self._messenger, self._listener = journal, messenger, listener
        self._order, self._names = order, [site.site for site in order]
        self._record = journal.load()
        self._settings = settings = resolve_settings(self._record.settings)
        self._method = method_type(settings.method)(settings, order[0].software.shape)
        self._workload = Workload(order, settings.train)
        self._earlier: list[Contribution] = []

    def run(self) -> None:
        record, workload = self._record, self._workload
        calibrated = {row.number for row in record.stages}
        evaluated = {row.stage for row in record.metrics}
        done = (
            sum(workload.round(row.stage, row.number) for row in record.rounds)
            + sum(map(workload.calibration, calibrated))
            + sum(map(workload.evaluation, evaluated))
        )
        self._listener.planned(self._order, done, workload.total())
        for stage, site in enumerate(self._order, start=1):
            self._train(stage, site, sum(row.stage == stage for row in record.rounds))
            classes = self._taught(site)
            counts = [site.train[label] for label in classes]
            self._earlier.append(Contribution(site.site, classes, counts, self._returned(stage)))
            if stage not in calibrated:
                self._calibrate(stage)
            if stage not in evaluated:
                self._evaluate(stage)

    def _train(self, stage: int, site: protocol.Description, finished: int) -> None:
        rounds = range(1, self._settings.train.rounds + 1)
        try:
            for number in rounds[finished:]:
                self._round(stage, site, number)
                finished = number
        except StateLostError:
            self._listener.note(f"{site.site} lost its training state, so its stage starts again.")
            self._journal.forget_rounds(stage)
            self._listener.advanced(-sum(self._workload.round(stage, n) for n in rounds[:finished]))
            for number in rounds:
                self._round(stage, site, number)

    def _round(self, stage: int, site: protocol.Description, number: int) -> None:
        name, started = site.site, time.monotonic()
        self._announce(stage, f"round {number} of {self._settings.train.rounds}")
        turn = Turn(name, stage, number, self._taught(site))
        tensors = self._method.send(
            turn, self._earlier, self._returned(stage) if number > 1 else {}
        )
        request = protocol.Train(**self._context(stage), round=number)
        shapes = self._method.reply_shapes(turn)
        reply = self._messenger.ask([name], request, tensors, protocol.Trained, shapes)[name]
        with _refusing(name):
            if reply.header.cases != sum(site.train[label] for label in turn.classes):
                raise ValueError("it does not count the training cases that the site described")
            self._method.check_reply(reply.tensors)
        row = tables.Round(
            run_id=self._record.id,
            stage=stage,
            number=number,
            site=name,
            figures=reply.header.figures,
            seconds=time.monotonic() - started,
            reply_bytes=reply.size,
        )
        self._journal.commit([row], {f"stage-{stage}": to_bytes(reply.tensors)})
        self._listener.advanced(self._workload.round(stage, number))

    def _calibrate(self, stage: int) -> None:
        self._announce(stage, "calibrating")
        method, classes = self._method, label_space(self._earlier)
        grid, joined = method.candidates(), self._names[:stage]
        request = protocol.Calibrate(**self._context(stage), sites=joined, classes=classes)
        tensors = method.assemble(self._earlier, grid)
        replies = self._messenger.ask(joined, request, tensors, protocol.CalibrationSums, {})
        for site in self._order[:stage]:
            taught = self._taught(site)
            expected = [site.validation.get(c, 0) if c in taught else 0 for c in classes]
            with _refusing(site.site):
                checks.check_sums(replies[site.site].header, expected, len(grid))
        choice = choose([reply.header for reply in replies.values()])
        row = tables.Stage(
            run_id=self._record.id,
            number=stage,
            site=joined[-1],
            training=method.summarise(self._earlier[-1]),
            calibration={
                "chosen": grid[choice.candidate],
                "n": choice.cases,
                "balanced_accuracy": choice.balanced_accuracy,
                "log_loss": choice.log_loss,
                "reply_bytes": {name: reply.size for name, reply in replies.items()},
            },
        )
        model = method.assemble(self._earlier, [grid[choice.candidate]])
        self._journal.commit([row], {"model": to_bytes(model)})
        self._listener.advanced(self._workload.calibration(stage))

    def _evaluate(self, stage: int) -> None:
        self._announce(stage, "testing at every site")
        joined, classes = self._names[:stage], label_space(self._earlier)
        request = protocol.Evaluate(**self._context(stage), sites=joined, classes=classes)
        model = from_bytes(self._journal.read("model"))
        replies = self._messenger.ask(self._names, request, model, protocol.Evaluation, {})
        for site in self._order:
            with _refusing(site.site):
                checks.check_evaluation(replies[site.site].header, site, request)
        self._journal.commit(
            tables.Metric(
                run_id=self._record.id,
                stage=stage,
                site=name,
                counts=reply.header.model_dump(),
                reply_bytes=reply.size,
            )
            for name, reply in replies.items()
        )
        self._listener.advanced(self._workload.evaluation(stage))
        seen = pooled(replies[name].header.confusion for name in joined)
        self._listener.evaluated(stage, accuracy(seen), balanced_accuracy(seen))

    def _context(self, stage: int) -> dict[str, Any]:
        return {
            "run": self._record.id,
            "settings": self._record.settings,
            "data": {site.site: site.data for site in self._order},
            "stage": stage,
        }

    def _taught(self, site: protocol.Description) -> list[str]:
        return protocol.taught(site.train, self._settings.min_class_size)

    def _returned(self, stage: int) -> Tensors:
        return from_bytes(self._journal.read(f"stage-{stage}"))

    def _announce(self, stage: int, step: str) -> None:
        site = self._names[stage - 1]
        self._listener.working(f"Stage {stage} of {len(self._names)}, {site}: {step}")
