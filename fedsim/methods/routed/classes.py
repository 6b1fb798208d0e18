"""The default method: DK-DDIL's adapters, mixed in one pass by a router, under a shared head."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from fedsim.adapters.expert import mixer
from fedsim.backbone import Backbone, Cases, Frozen
from fedsim.heads.router import Router, RouterSettings
from fedsim.heads.shared import ADAPTED, Head, HeadSettings
from fedsim.methods.base import (
    Candidate,
    Contribution,
    Model,
    Predictor,
    Turn,
    moments_by_site,
)
from fedsim.methods.dk_ddil.loss import AdaptedSettings
from fedsim.methods.dk_ddil.method import AdaptedMethod, experts_of
from fedsim.methods.returning import into_alike, owners_of
from fedsim.methods.routed.answer import Answer, BySite, routed_predictor
from fedsim.methods.routed.blend import Blend
from fedsim.protocol import BackboneShape
from fedsim.statistics.moments import Moments, as_reply, check_moments, gathered, measure, pool
from fedsim.tensors import Shapes, Tensors, moved, prefixed
from fedsim.training.contrast import ContrastSettings
from fedsim.training.loop import Lesson, RoundResult
from fedsim.training.routing import solve_router

_MEASURED_AT_ONCE = 128  # Each batch adds a whole scatter matrix, however few cases it has.


class RoutedSettings(AdaptedSettings):
    router: RouterSettings = RouterSettings()
    head: HeadSettings = HeadSettings()

    @property
    def reads_summaries(self) -> bool:
        return self.head.knows_sites or self.privacy.epsilon is not None


def with_summed_scatters(
    contributions: Sequence[Contribution], head: Head, router: Router
) -> list[Contribution]:
    """A learned router draws from each site's own Gaussian. All else reads only the sum."""
    styles = [] if router.settings.kind == "learned" else ["router"]
    tensors = gathered([part.tensors for part in contributions], [*head.parts, *styles])
    return [replace(part, tensors=t) for part, t in zip(contributions, tensors, strict=True)]


class Routed(AdaptedMethod[RoutedSettings]):
    settings_type = RoutedSettings
    tuned_settings = {  # noqa: RUF012
        "train.epochs": 4,
        "train.batch_size": 16,
        "train.learning_rate": 4e-3,
        "train.patch_share": 0.25,
        "fusion.warm_start": True,
        **{f"contrast.{term}": 0.0 for term in ContrastSettings.model_fields},
    }

    def __init__(self, settings: RoutedSettings, shape: BackboneShape) -> None:
        super().__init__(settings, shape)
        self._router = Router(settings.router, shape)
        self._head = head = Head(settings.head, shape)
        self._answer: Answer = Blend(head, settings.train.logit_scale)
        if settings.head.knows_sites:
            self._answer = BySite(head, may_lean=self.adapters_grow)

    @property
    def adapters_grow(self) -> bool:
        """Whether a later site's adapter has learnt from the earlier sites' cases too."""
        return self.settings.fusion.warm_start

    @property
    def frozen_blocks(self) -> int | None:
        reads_final = self.settings.head.enabled or self.settings.synthesiser.enabled
        return None if reads_final else self._router.block

    @property
    def styled_blocks(self) -> set[int] | None:
        return {self._router.block, *self._head.blocks}

    def teach(self, turn: Turn, lesson: Lesson) -> RoundResult:
        result = super().teach(turn, lesson)
        if self.is_last(turn):
            for name, moments in self._measure_frozen(turn, lesson.cases).items():
                result.reply.update(prefixed(name, as_reply(moments)))
        return result

    def _measure_frozen(self, turn: Turn, cases: Cases) -> dict[str, Moments]:
        """In one pass: the router's styles by site, and the head's features by site and class."""
        sites, classes = self.sites_in(turn), len(turn.classes)
        totals: dict[str, Moments] = {}

        def measured(frozen: Frozen, cells: Tensor) -> dict[str, Moments]:
            parts = self._head.unadapted(frozen) if self.settings.head.enabled else {}
            batch = {"router": measure(self._router.style(frozen), cells // classes, sites)}
            return batch | {k: measure(own, cells, sites * classes) for k, own in parts.items()}

        for batch in replace(cases, at_once=_MEASURED_AT_ONCE).each(measured):
            for name, moments in batch.items():
                totals[name] = pool([totals[name], moments]) if name in totals else moments
        return totals

    def describe_features(self, moments: Moments) -> Tensors:
        return prefixed(ADAPTED, as_reply(moments)) if ADAPTED in self._head.parts else {}

    def summed_features(
        self, backbone: Backbone, sent: Tensors, model: Tensors, frozen: Frozen
    ) -> Tensors:
        features = super().summed_features(backbone, sent, model, frozen)
        if ADAPTED in self._head.parts:  # Its means are the prototypes.
            features = {ADAPTED: features["prototypes"]}
        parts = self._head.unadapted(frozen) if self.settings.head.enabled else {}
        return {"router": self._router.style(frozen)} | parts | features

    def reply_shapes(self, turn: Turn) -> Shapes:
        shapes, sites = super().reply_shapes(turn), self.sites_in(turn)
        if self.is_last(turn):
            shapes |= self._router.reply_shapes("router", sites)
            shapes |= self._head.reply_shapes(sites * len(turn.classes))
        return shapes

    def check_reply(self, reply: Tensors) -> None:
        super().check_reply(reply)
        for name in ("router", *self._head.parts):
            check_moments(reply, name)

    def absorb(self, earlier: Sequence[Contribution], new: Contribution) -> list[Contribution]:
        return into_alike(earlier, new, self.combined)

    def condense(self, contributions: Sequence[Contribution]) -> list[Contribution]:
        return with_summed_scatters(contributions, self._head, self._router)

    def candidates(self) -> list[Candidate]:
        return self._answer.candidates()

    def assemble(self, contributions: Sequence[Contribution], grid: Sequence[Candidate]) -> Tensors:
        styles, groups = moments_by_site(contributions, "router"), [c.group for c in contributions]
        router = solve_router(self._router, styles, groups, self.settings.seed)
        tensors = super().assemble(contributions, grid) | prefixed("router", router)
        return tensors | owners_of(contributions) | self._answer.solve(contributions, grid)

    def predictor(self, backbone: Backbone, model: Model) -> Predictor:
        tensors = moved(model.tensors, backbone.device)
        mix = mixer([expert.adapter for expert in experts_of(tensors)], self.settings.adapter)
        return routed_predictor(backbone, model.scope, tensors, self._router, mix, self._answer)
