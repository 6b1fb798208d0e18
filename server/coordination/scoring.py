"""Calibrate and test a stage's model, from sites that send their exact counts."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from fedsim import protocol
from fedsim.methods.base import Candidate
from fedsim.metrics import screening
from fedsim.metrics.ranking import spread_out
from fedsim.settings.sections import Settings
from fedsim.statistics.familiarity import check_histogram, choose_threshold
from fedsim.tasks import TASKS, Task, Validation
from fedsim.tensors import Tensors
from server.errors import refusal, refusing
from server.planning.plan import Plan
from server.transport.messenger import Messenger, Reply

Context = dict[str, Any]
"""The fields of a `StageRequest`."""
Assemble = Callable[[Sequence[Candidate]], Tensors]


class Calibration(NamedTuple):
    validation: Validation
    unfamiliar_from: float | None
    record: dict[str, Any]
    """What else the stage's row keeps."""
    sizes: dict[str, int]


class Evaluation(NamedTuple):
    counts: dict[str, Any]
    """Each site's, of the type that the task names as `tested`."""
    sizes: dict[str, int]
    record: dict[str, Any]
    """What the stage's row gains."""


@dataclass(frozen=True)
class Scoring:
    settings: Settings
    plan: Plan
    messenger: Messenger

    @property
    def task(self) -> Task:
        return TASKS[self.settings.task]

    def calibrate(self, context: Context, assemble: Assemble, grid: list[Candidate]) -> Calibration:
        plan, task, request = self.plan, self.task, protocol.Calibrate(**context)
        replies: dict[str, Reply[Any]] = self.messenger.ask(
            plan.present(plan.calibrators(request.stage)),
            request,
            assemble(grid),
            task.validated,
            {},
        )
        sums = {name: reply.header for name, reply in replies.items()}
        described = plan.described(request.stage)
        for name, own in sums.items():
            with refusing(name):
                cases = task.check_validated(own, described[name], request.scope, len(grid))
                check_histogram(own.strangeness, cases)
        validation = task.choose([*sums.values()], [*described.values()])
        return Calibration(
            validation,
            choose_threshold([own.strangeness for own in sums.values()]),
            {"leanings": task.leanings(sums, validation.candidate)},
            {name: reply.size for name, reply in replies.items()},
        )

    def evaluate(
        self, context: Context, model: Tensors, record: dict[str, Any], sites: list[str]
    ) -> Evaluation:
        """At these `sites`. `record` is the stage's, of its calibration."""
        plan, added, sizes = self.plan, dict[str, Any](), Counter[str]()
        if (
            self.settings.positive
            and plan.scores_all(context["stage"])
            and "positives" not in record
        ):
            added["positives"], sizes = self._positives(context, model)
        request = self._test(context, record | added)
        replies: dict[str, Reply[Any]] = self.messenger.ask(
            sites, request, model, self.task.tested, {}
        )
        # A guarded site's description has no exact count to hold them against.
        for name in () if self.settings.privacy.guarded else replies:
            with refusing(name):
                self.task.check_tested(replies[name].header, plan.sites[name], request.scope)
        counts = {name: reply.header for name, reply in replies.items()}
        return Evaluation(counts, {n: sizes[n] + reply.size for n, reply in replies.items()}, added)

    def _test(self, context: Context, record: dict[str, Any]) -> protocol.Evaluate:
        positives, target = dict(record.get("positives", [])), self.settings.target_sensitivity
        threshold = screening.choose_threshold([positives], target)
        return protocol.Evaluate(**context, flagged_from=threshold.bin)

    def _positives(self, context: Context, model: Tensors) -> tuple[list[Any], Counter[str]]:
        """The positive validation patients, as pairs of bin and count; and the replies' sizes."""
        plan, request = self.plan, protocol.Calibrate(**context, chosen=True)
        sites = plan.present(plan.calibrators(request.stage))
        replies = self.messenger.ask(sites, request, model, protocol.Positives, {})
        total = Counter[int]()
        for name, (header, _, _) in replies.items():
            site = plan.sites[name]
            if sum(header.histogram.values()) > site.splits["validation"]:
                raise refusal(name, "it has more validation patients than the site described")
            total.update(
                spread_out(header.histogram) if site.min_class_size > 1 else header.histogram
            )
        return sorted(total.items()), Counter({name: r.size for name, r in replies.items()})
