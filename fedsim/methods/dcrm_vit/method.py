"""DCRM-ViT: one modulated model, whose parameters a router and a synthesiser set for each image.

With its first round a site sends the moments of its styles, and the server makes the router from
them. Under `joint` the sites' gradients go on to train it, gate channel included. Under the other
schedules each stage takes the model over from the stage before, with a new domain added.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from fedsim.adapters.modulation import modulate, new_modulation
from fedsim.backbone import Backbone, Cases, Frozen
from fedsim.heads.router import Router, new_router
from fedsim.methods.base import (
    Candidate,
    Contribution,
    Model,
    Prediction,
    Predictor,
    Returns,
    Turn,
    check_weights,
    grid_tensors,
    moments_by_site,
    newest,
)
from fedsim.methods.dcrm_vit.loss import SiteLoss
from fedsim.methods.dcrm_vit.meta import LOG_RATE, DcrmSettings, inner_part, outer_part, outer_step
from fedsim.methods.returning import into_own
from fedsim.methods.trained import ReadoutMethod, grown, parameter_counts
from fedsim.protocol import BackboneShape, Scope
from fedsim.statistics.moments import check_moments, from_reply, pool
from fedsim.tensors import Shapes, Tensors, moved, prefixed, section, shapes_of
from fedsim.training.loop import Lesson, RoundResult, Span, fit
from fedsim.training.optimiser import cosine_decay
from fedsim.training.routing import solve_router


class DcrmVit(ReadoutMethod[DcrmSettings]):
    """Between rounds the server keeps `model`, the outer step's `adam`, and a site's `router`."""

    settings_type = DcrmSettings
    joint = adds_up = True

    def __init__(self, settings: DcrmSettings, shape: BackboneShape) -> None:
        super().__init__(settings, shape)
        self._router = Router(settings.router, shape)

    @property
    def rounds(self) -> int:
        return self.settings.train.epochs * self.settings.meta.rounds_per_epoch

    def passes(self, turn: Turn) -> Sequence[Span]:
        return [((turn.round - 1) / self.rounds, turn.round / self.rounds)]

    def send(self, turn: Turn, earlier: Sequence[Contribution], returned: Tensors) -> Tensors:
        if returned:
            return section("model", returned)
        carried = section("model", newest(earlier).tensors) if earlier else {}
        return grown(carried, self._new(turn.scope))

    def teach(self, turn: Turn, lesson: Lesson) -> RoundResult:
        loss = SiteLoss(self.settings, self._router, self._readout, turn, lesson)
        objective, (support, query) = loss.objective(), self._episode(turn, lesson.cases)
        adapted, figures, state = fit(objective, replace(lesson, cases=support))
        figures["inner_rate"] = objective.rate_factor * self.settings.train.learning_rate
        reply = prefixed("adapted", adapted) | prefixed("gradient", loss.gradients(query))
        if turn.round == 1:
            styles = self._router.measure(lesson.cases, self.settings.train.batch_size)
            reply |= prefixed("router", styles)
        return RoundResult(reply, figures, state)

    def summed_features(
        self, backbone: Backbone, sent: Tensors, model: Tensors, frozen: Frozen
    ) -> Tensors:
        # A joint run keeps no site's scatter, but its router has each one's mean.
        name = "router" if section("router", sent) else "model.router.familiar"
        return {name: self._router.style(frozen)}

    def reply_shapes(self, turn: Turn) -> Shapes:
        settings, model = self.settings, self._new(turn.scope)
        if turn.round > 1 and settings.router.kind == "learned":
            network = new_router(self.shape.width, self._domains(turn.scope), self.generator())
            model |= prefixed("router.network", network)
        inner, gradients = inner_part(model, settings), outer_part(model, settings)
        if settings.meta.enabled:
            gradients |= inner | {LOG_RATE: model[LOG_RATE]}
        shapes = shapes_of(prefixed("adapted", inner) | prefixed("gradient", gradients))
        return shapes | (self._router.reply_shapes("router") if turn.round == 1 else {})

    def check_reply(self, reply: Tensors) -> None:
        check_weights(section("adapted", reply), "modulation")
        check_moments(reply, "router")

    def merge(
        self, returns: Returns, earlier: Sequence[Contribution], returned: Tensors
    ) -> Tensors:
        turn = returns.turns[0]
        adapted, gradients = (
            returns.mean([section(name, reply) for reply in returns.replies])
            for name in ("adapted", "gradient")
        )
        model, adam = outer_step(
            self.send(turn, earlier, returned) | adapted,
            gradients,
            section("adam", returned),
            self.settings.meta,
            cosine_decay((turn.round - 1) / self.rounds),
        )
        if turn.round == 1:
            model |= prefixed("router", self._solve_router(returns, earlier))
            if self.settings.schedule != "joint":  # Later stages solve the router again.
                returned = prefixed("router", section("router", returns.replies[0]))
        return returned | prefixed("model", model) | prefixed("adam", adam)

    def absorb(self, earlier: Sequence[Contribution], new: Contribution) -> list[Contribution]:
        return into_own(earlier, new)

    def summarise(self, contribution: Contribution) -> dict[str, Any]:
        model, settings = section("model", contribution.tensors), self.settings
        return parameter_counts(inner_part(model, settings) | outer_part(model, settings))

    def assemble(self, contributions: Sequence[Contribution], grid: Sequence[Candidate]) -> Tensors:
        return section("model", newest(contributions).tensors) | grid_tensors(grid)

    def predictor(self, backbone: Backbone, model: Model) -> Predictor:
        tensors = moved(model.tensors, backbone.device)
        router, readout = section("router", tensors), section("readout", tensors)

        def predict(frozen: Frozen) -> Prediction:
            route = self._router.route(router, backbone, frozen)
            deltas = modulate(tensors, frozen, route.domains, self.shape.top_blocks).deltas
            logits = self._readout.logits(readout, backbone, frozen, deltas)
            return Prediction(
                self.tempered(logits, tensors), route.sites, route.strangeness, deltas
            )

        return predict

    def _new(self, scope: Scope) -> Tensors:
        generator = self.generator("modulation")
        modulation = new_modulation(self.shape, self.settings, self._domains(scope), generator)
        readout = prefixed("readout", self._readout.new(scope.classes))
        return modulation | readout | {LOG_RATE: torch.zeros(1)}

    def _domains(self, scope: Scope) -> int:
        return int(self._router.owners(scope.groups).max()) + 1

    def _episode(self, turn: Turn, cases: Cases) -> tuple[Cases, Cases]:
        """A round's share of its epoch's cases, as support and query."""
        meta = self.settings.meta
        epoch, part = divmod(turn.round - 1, meta.rounds_per_epoch)
        generator = self.generator(turn.site, turn.stage, "epoch", epoch)
        share = torch.randperm(len(cases), generator=generator).tensor_split(meta.rounds_per_epoch)
        if not meta.enabled:
            return cases.subset(share[part]), cases.subset(share[part])
        held = min(math.ceil(meta.query * len(share[part])), len(share[part]) // 2)
        return cases.subset(share[part][held:]), cases.subset(share[part][:held])

    def _solve_router(self, returns: Returns, earlier: Sequence[Contribution]) -> Tensors:
        scope = returns.turns[0].scope
        sites = (part.site for part in earlier)
        styles = dict(zip(sites, moments_by_site(earlier, "router"), strict=True))
        for turn, reply in zip(returns.turns, returns.replies, strict=True):
            own = from_reply(section("router", reply), [turn.cases])
            styles[turn.site] = pool([styles[turn.site], own]) if turn.site in styles else own
        ordered = [styles[site] for site in scope.sites]
        return solve_router(self._router, ordered, scope.groups, self.settings.seed)
