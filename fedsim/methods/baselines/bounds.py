"""The floor and the ceiling: `routed` at each site alone, and at one site that holds everything."""

from collections.abc import Sequence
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
from fedsim.methods.routed.classes import Routed, RoutedSettings
from fedsim.methods.routed.masks import RoutedMasks, RoutedMaskSettings
from fedsim.protocol import Scope
from fedsim.settings.sections import Idle
from fedsim.tasks.segmentation.readout import with_background
from fedsim.tensors import Tensors, numbered, prefixed


class _Alone(Method[SettingsT]):
    """The method that follows among the bases, as if each site were the only one.

    It is told the site at test time. An image from anywhere else gets the mean answer of all the
    sites' models.
    """

    inherits: ClassVar[Inheritance] = "nothing"
    told_site = True

    @classmethod
    def idle_settings(cls, settings: SettingsT) -> Idle:
        keys = ("fusion.*", "router.*", "contrast.negative_cross")
        return dict.fromkeys(keys, "in the method 'local' each site is alone")

    def send(self, turn: Turn, earlier: Sequence[Contribution], returned: Tensors) -> Tensors:
        return super().send(turn, [], returned)

    def condense(self, contributions: Sequence[Contribution]) -> list[Contribution]:
        return list(contributions)

    def assemble(self, contributions: Sequence[Contribution], grid: Sequence[Candidate]) -> Tensors:
        classes = label_space(contributions)
        tensors: Tensors = {}
        for index, part in enumerate(contributions):
            own = super().assemble([part], grid)  # type: ignore[safe-super]
            own["places"] = places_of(part.classes, classes)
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
    def predictor(self, backbone: Backbone, model: Model) -> Predictor:
        members, classes = self._members(backbone, model), len(model.scope.classes)

        def widened(answer: Tensor, places: Tensor) -> Tensor:
            return answer.new_zeros(*answer.shape[:2], classes).index_copy(2, places, answer)

        def predict(frozen: Frozen) -> Prediction:
            first, *rest = (widened(own(frozen).probabilities, places) for own, places in members)
            return Prediction(sum(rest, first) / len(members))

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

    That breaks the rules. Fusion and routing have nothing to act on.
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
    pass


class PooledMasks(_Together[RoutedMaskSettings], RoutedMasks):
    pass
