"""Calibrate and test a stage's model in a guarded run: from tallies, and from secure sums."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fedsim import protocol
from fedsim.methods.base import Candidate
from fedsim.statistics import familiarity
from fedsim.tasks.tallies import STRANGENESS, Forms, Tallied
from fedsim.tensors import Tensors
from server.coordination.scoring import Assemble, Calibration, Context, Evaluation, Scoring
from server.coordination.tallying.sums import SecureSums
from server.errors import refusal


class _Heard(NamedTuple):
    sites: dict[str, dict[str, Tallied]]
    totals: dict[str, Tallied]
    sizes: dict[str, int]


@dataclass(frozen=True)
class TalliedScoring(Scoring):
    sums: SecureSums

    def calibrate(self, context: Context, assemble: Assemble, grid: list[Candidate]) -> Calibration:
        request, plan = protocol.Calibrate(**context), self.plan
        sites = plan.present(plan.calibrators(request.stage))
        tallies = self.task.tallies(self.settings, request.scope)
        first = self._ask(sites, request, assemble(grid), {}, tallies.for_choice(len(grid)))
        validation = tallies.choice(first.totals, len(grid))
        request, model = request.model_copy(update={"chosen": True}), [grid[validation.candidate]]
        second = self._ask(sites, request, assemble(model), {}, tallies.for_thresholds())
        strangeness = [t.counts.tolist() for n, t in second.totals.items() if n == STRANGENESS]
        return Calibration(
            validation._replace(scores=dict.fromkeys([*self.task.validation, "n"])),
            familiarity.choose_threshold(strangeness),
            tallies.thresholds(second.totals),
            dict(Counter(first.sizes) + Counter(second.sizes)),
        )

    def evaluate(
        self, context: Context, model: Tensors, record: dict[str, Any], sites: list[str]
    ) -> Evaluation:
        if self.settings.privacy.exact_counts:
            return super().evaluate(context, model, record, sites)
        plan, request = self.plan, self._test(context, record)
        tallies = self.task.tallies(self.settings, request.scope, request.flagged_from)
        final = request.stage == request.stages
        # Totals are of all sites, and a site gives what it has paid for again for nothing.
        asked = plan.present(plan.testers(request.stage)) if final else sites
        totals = tallies.for_totals() if final else {}
        heard = self._ask(asked, request, model, tallies.for_test(final=final), totals)
        counts = {
            name: self.task.tested.model_validate(tallies.tested(tables, plan.sites[name]))
            for name, tables in heard.sites.items()
            if name in sites
        }
        return Evaluation(
            counts, heard.sizes, {"totals": tallies.totals(heard.totals)} if totals else {}
        )

    def _ask(
        self,
        sites: Sequence[str],
        request: protocol.StageRequest,
        model: Tensors,
        own: Forms,
        totals: Forms,
    ) -> _Heard:
        """Nobody is asked if there is nothing to ask for."""
        shapes = {name: form.shape for name, form in totals.items()}
        replies, sums = self.sums.ask(
            sites if own or totals else [], request, model, protocol.Tally, shapes
        )
        tallies = {site: reply.header for site, reply in replies.items()}
        lengths = {name: math.prod(form.shape) for name, form in own.items()}
        for site, tally in tallies.items():
            given = {name: len(table) for name, table in tally.tables.items()}
            if given != lengths or tally.variances.keys() != (own | totals).keys():
                raise refusal(site, "it does not hold the tables that were asked for")

        def table(tally: protocol.Tally, name: str) -> Tallied:
            counts = np.array(tally.tables[name], np.float64).reshape(own[name].shape)
            return Tallied(counts, tally.variances[name])

        return _Heard(
            {site: {name: table(tally, name) for name in own} for site, tally in tallies.items()},
            {
                name: Tallied(total, sum(tally.variances[name] for tally in tallies.values()))
                for name, total in sums.items()
            },
            {site: reply.size for site, reply in replies.items()},
        )
