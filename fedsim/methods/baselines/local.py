"""Each site alone: `routed` as if it were the only site, and told the site at test time.

An image from anywhere else gets the mean answer of all the sites' models.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from fedsim.backbone.vit import Backbone, Frozen
from fedsim.heads.mask_mixture import mix_masks
from fedsim.methods.base import (
    Candidate,
    Contribution,
    Model,
    Prediction,
    Predictor,
    Turn,
    label_space,
    places_of,
)
from fedsim.methods.routed.classes import Routed
from fedsim.methods.routed.masks import RoutedMasks
from fedsim.protocol import Scope
from fedsim.settings.sections import Idle, Settings
from fedsim.tasks.segmentation.readout import with_background
from fedsim.tensors import Tensors, numbered, prefixed

_IDLE = dict.fromkeys(
    ("fusion.*", "router.*", "contrast.negative_cross"), "in the method 'local' each site is alone"
)


class Local(Routed):
    inherits, told_site = "nothing", True

    @classmethod
    def idle_settings(cls, settings: Settings) -> Idle:
        return _IDLE

    def send(self, turn: Turn, earlier: Sequence[Contribution], returned: Tensors) -> Tensors:
        return super().send(turn, [], returned)

    def condense(self, contributions: Sequence[Contribution]) -> list[Contribution]:
        return list(contributions)

    def assemble(self, contributions: Sequence[Contribution], grid: Sequence[Candidate]) -> Tensors:
        return _side_by_side(Routed(self.settings, self.shape), contributions, grid)

    def predictor(self, backbone: Backbone, model: Model) -> Predictor:
        return _own_or_mean(Routed(self.settings, self.shape), backbone, model)


class LocalMasks(RoutedMasks):
    inherits, told_site = "nothing", True

    @classmethod
    def idle_settings(cls, settings: Settings) -> Idle:
        return _IDLE

    def send(self, turn: Turn, earlier: Sequence[Contribution], returned: Tensors) -> Tensors:
        return super().send(turn, [], returned)

    def assemble(self, contributions: Sequence[Contribution], grid: Sequence[Candidate]) -> Tensors:
        return _side_by_side(RoutedMasks(self.settings, self.shape), contributions, grid)

    def predictor(self, backbone: Backbone, model: Model) -> Predictor:
        return _own_or_mean(RoutedMasks(self.settings, self.shape), backbone, model)


def _side_by_side(
    alone: Routed | RoutedMasks, contributions: Sequence[Contribution], grid: Sequence[Candidate]
) -> Tensors:
    classes = label_space(contributions)
    tensors: Tensors = {}
    for index, part in enumerate(contributions):
        own = alone.assemble([part], grid) | {"places": places_of(part.classes, classes)}
        tensors |= prefixed(f"alone.{index}", own)
    return tensors


def _own_or_mean(alone: Routed | RoutedMasks, backbone: Backbone, model: Model) -> Predictor:
    scope, masks = model.scope, isinstance(alone, RoutedMasks)
    members: list[tuple[Predictor, Tensor]] = []
    for site, tensors in zip(scope.sites, numbered("alone", model.tensors), strict=True):
        if model.site == site or model.site not in scope.sites:
            places = tensors["places"].to(backbone.device)
            classes = [scope.classes[place] for place in places.tolist()]
            own = Model(Scope(sites=[site], groups=[site], classes=classes), tensors)
            members.append(
                (alone.predictor(backbone, own), with_background(places) if masks else places)
            )

    def widened(answer: Tensor, places: Tensor) -> Tensor:
        return answer.new_zeros(*answer.shape[:2], len(scope.classes)).index_copy(2, places, answer)

    def predict_masks(frozen: Frozen) -> Prediction:
        answers = [own(frozen).probabilities[0] for own, _ in members]
        channels = [places for _, places in members]
        taught = torch.cat(channels).unique()
        unknown = [taught[~torch.isin(taught, places)] for places in channels]
        weights = answers[0].new_full((len(answers[0]), len(members)), 1 / len(members))
        shape = (1 + len(scope.classes), *answers[0].shape[2:])
        mixed = mix_masks(lambda index, own: answers[index][own], weights, channels, unknown, shape)
        return Prediction(mixed[None])

    def predict(frozen: Frozen) -> Prediction:
        first, *rest = (widened(own(frozen).probabilities, places) for own, places in members)
        return Prediction(sum(rest, first) / len(members))

    return predict_masks if masks else predict
