"""The floor and the ceiling: `routed` at each site alone, and at one site that holds everything."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

import torch
from torch import Tensor

from fedsim.backbone import Backbone, Frozen
from fedsim.heads.decoder import mix_masks
from fedsim.methods.base import (
    Candidate,
    Contribution,
    Inheritance,
    Method,
    Model,
    Prediction,
    Predictor,
    SettingsT,
    Turn,
    label_space,
    places_of,
)
from fedsim.methods.dk_ddil.fused import FusedMethod, FusedT
from fedsim.methods.returning import into_own
from fedsim.methods.routed.classes import Routed, RoutedSettings
from fedsim.methods.routed.findings import RoutedFindings, RoutedFindingSettings
from fedsim.methods.routed.masks import RoutedMasks, RoutedMaskSettings
from fedsim.protocol import Scope
from fedsim.settings.sections import Idle
from fedsim.tasks.segmentation.readout import with_background
from fedsim.tensors import Shapes, Tensors, numbered, prefixed
from fedsim.training.loop import Lesson, RoundResult

_COUNTS = "head.counts"
_ROUTING = ("router.kind", "router.shrinkage")
"""They act wherever the head knows the sites."""


class _Alone(FusedMethod[FusedT]):
    """The method that follows among the bases, as if each site were the only one.

    It is told the site at test time. An image from anywhere else gets the mean answer of all the
    sites' models.
    """

    inherits: ClassVar[Inheritance] = "nothing"
    told_site = True

    @classmethod
    def idle_settings(cls, settings: FusedT) -> Idle:
        keys = ("fusion.*", "router.*", "contrast.negative_cross")
        return dict.fromkeys(keys, "in the method 'local' each site is alone")

    def send(self, turn: Turn, earlier: Sequence[Contribution], returned: Tensors) -> Tensors:
        return super().send(turn, [part for part in earlier if part.site == turn.site], returned)

    def absorb(self, earlier: Sequence[Contribution], new: Contribution) -> list[Contribution]:
        return into_own(earlier, new, self.combined)

    def condense(self, contributions: Sequence[Contribution]) -> list[Contribution]:
        return list(contributions)

    def assemble(self, contributions: Sequence[Contribution], grid: Sequence[Candidate]) -> Tensors:
        classes = label_space(contributions)
        tensors: Tensors = {}
        for index, part in enumerate(contributions):
            own = super().assemble([part], grid)  # type: ignore[safe-super]
            own["places"] = places_of(label_space([part]), classes)
            tensors |= prefixed(f"alone.{index}", own)
        return tensors

    def _members(self, backbone: Backbone, model: Model) -> list[tuple[Predictor, Tensor]]:
        """The sites' models that answer, each with the places of its classes."""
        scope, members = model.scope, []
        for site, tensors in zip(scope.sites, numbered("alone", model.tensors), strict=True):
            if model.site == site or model.site not in scope.sites:
                classes = [scope.classes[place] for place in tensors["places"].tolist()]
                own = Model(Scope(sites=[site], groups=[site], classes=classes), tensors)
                predict = super().predictor(backbone, own)  # type: ignore[safe-super]
                members.append((predict, tensors["places"].to(backbone.device)))
        return members


class Local(_Alone[RoutedSettings], Routed):
    adapters_grow = False

    def predictor(self, backbone: Backbone, model: Model) -> Predictor:
        members = self._members(backbone, model)
        return _shared_out(members, len(model.scope.classes), len(members))


class LocalFindings(_Alone[RoutedFindingSettings], RoutedFindings):
    def predictor(self, backbone: Backbone, model: Model) -> Predictor:
        """A site has no say on a finding that it does not teach."""
        members, classes = self._members(backbone, model), len(model.scope.classes)
        says = torch.cat([places for _, places in members]).cpu().bincount(minlength=classes)
        return _shared_out(members, classes, says.clamp(min=1).to(backbone.device))


def _shared_out(
    members: list[tuple[Predictor, Tensor]], classes: int, by: Tensor | int
) -> Predictor:
    """The sum of the members' answers, divided `by` how many have a say."""

    def widened(answer: Tensor, places: Tensor) -> Tensor:
        return answer.new_zeros(*answer.shape[:2], classes).index_copy(2, places, answer)

    def predict(frozen: Frozen) -> Prediction:
        first, *rest = (widened(own(frozen).probabilities, places) for own, places in members)
        return Prediction(sum(rest, first) / by)

    return predict


class LocalMasks(_Alone[RoutedMaskSettings], RoutedMasks):
    def predictor(self, backbone: Backbone, model: Model) -> Predictor:
        members = self._members(backbone, model)
        channels = [with_background(places) for _, places in members]
        taught = torch.cat(channels).unique()
        unknown = [taught[~torch.isin(taught, places)] for places in channels]

        def predict(frozen: Frozen) -> Prediction:
            answers = [own(frozen).probabilities[0] for own, _ in members]
            weights = answers[0].new_full((len(answers[0]), len(members)), 1 / len(members))
            shape = (1 + len(model.scope.classes), *answers[0].shape[2:])
            mixed = mix_masks(lambda d, own: answers[d][own], weights, channels, unknown, shape)
            return Prediction(mixed[None])

        return predict


class _Together(Method[SettingsT]):
    """The method that follows among the bases, at one virtual site that holds all training data.

    That breaks the rules. There is one adapter, so fusion has nothing to act on.
    """

    sequential, joint, pools = False, True, True

    @classmethod
    def idle_settings(cls, settings: SettingsT) -> Idle:
        # `router.block` still says which images are unfamiliar.
        router = ("router.kind", "router.by", "router.shrinkage")
        keys = ("fusion.*", *router, "contrast.negative_cross")
        return dict.fromkeys(keys, "the method 'pooled' trains as one site")

    def predictor(self, backbone: Backbone, model: Model) -> Predictor:
        predict = super().predictor(backbone, model)  # type: ignore[safe-super]
        return lambda frozen: predict(frozen)._replace(site_weights=None)


class Pooled(_Together[RoutedSettings], Routed):
    """It keeps where each case came from, so that its head knows the sites as `routed`'s does."""

    adapters_grow = False

    @classmethod
    def idle_settings(cls, settings: RoutedSettings) -> Idle:
        routing = _ROUTING if settings.head.knows_sites else ()
        return {k: why for k, why in super().idle_settings(settings).items() if k not in routing}

    def sites_in(self, turn: Turn) -> int:
        return len(turn.scope.sites) if self.settings.head.knows_sites else 1

    def teach(self, turn: Turn, lesson: Lesson) -> RoundResult:
        if not self.settings.head.knows_sites:
            return super().teach(turn, lesson)
        shape, cases = (self.sites_in(turn), len(turn.classes)), lesson.cases
        cells = cases.origins() * len(turn.classes) + cases.labels
        result = super().teach(turn, replace(lesson, cases=replace(cases, labels=cells)))
        if self.is_last(turn):
            result.reply[_COUNTS] = cells.bincount(minlength=math.prod(shape)).view(shape).float()
        return result

    def reply_shapes(self, turn: Turn) -> Shapes:
        shapes = super().reply_shapes(turn)
        if self.settings.head.knows_sites and self.is_last(turn):
            shapes[_COUNTS] = (self.sites_in(turn), len(turn.classes))
        return shapes

    def assemble(self, contributions: Sequence[Contribution], grid: Sequence[Candidate]) -> Tensors:
        if self.settings.head.knows_sites:
            contributions = _by_site(*contributions)
        return super().assemble(contributions, grid)


def _by_site(pooled: Contribution) -> list[Contribution]:
    """As if each site had sent the one adapter and its own means, and the first all scatters."""
    counts, parts = pooled.tensors[_COUNTS].long(), []
    for site, own in enumerate(counts.tolist()):
        tensors = dict(pooled.tensors)
        for name, tensor in pooled.tensors.items():
            if name.endswith(".means"):
                tensors[name] = tensor.chunk(len(counts))[site]
            elif name.endswith(".scatter") and site:
                tensors[name] = tensor.new_zeros(())
        parts.append(replace(pooled, group=str(site), counts=own, cases=sum(own), tensors=tensors))
    return parts


class PooledFindings(_Together[RoutedFindingSettings], RoutedFindings):
    @classmethod
    def idle_settings(cls, settings: RoutedFindingSettings) -> Idle:
        return {k: why for k, why in super().idle_settings(settings).items() if k not in _ROUTING}


class PooledMasks(_Together[RoutedMaskSettings], RoutedMasks):
    pass
