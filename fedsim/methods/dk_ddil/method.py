"""DK-DDIL as released: one pass for each adapter, and the nearest (site, class) prototype wins."""

import torch
from torch.nn.functional import one_hot

from fedsim.adapters.expert import expert_deltas, mixer
from fedsim.backbone.vit import Backbone, Frozen
from fedsim.methods.base import Candidate, Model, Prediction, Predictor
from fedsim.methods.dk_ddil.adapted import AdaptedMethod, experts_of
from fedsim.methods.dk_ddil.trainer import AdaptedSettings
from fedsim.statistics.prototypes import cosine
from fedsim.tensors import moved


class DkDdil(AdaptedMethod[AdaptedSettings]):
    settings_type = AdaptedSettings

    def candidates(self) -> list[Candidate]:
        """The temperature turns cosines into probabilities, and changes no answer."""
        return [{"temperature": value} for value in (1.0, 0.125, 0.25, 0.5, 2.0, 4.0)]

    def predictor(self, backbone: Backbone, model: Model) -> Predictor:
        tensors = moved(model.tensors, backbone.device)
        experts, settings = experts_of(tensors), self.settings.adapter
        mix = mixer([expert.adapter for expert in experts], settings)
        scale = self.settings.train.logit_scale / tensors["grid.temperature"][:, None, None]

        def predict(frozen: Frozen) -> Prediction:
            shape = (len(experts), len(frozen.tokens), len(model.scope.classes))
            cosines = torch.full(shape, -torch.inf, device=backbone.device)
            for index, expert in enumerate(experts):
                features = backbone.top(
                    frozen.tokens, expert_deltas(expert.adapter, settings, frozen)
                )
                cosines[index][:, expert.labels] = cosine(features, expert.prototypes)
            winner = one_hot(cosines.amax(2).argmax(0), len(experts)).float()
            probabilities = (scale * cosines.amax(0)).softmax(-1)
            return Prediction(probabilities, winner, deltas=mix(frozen, winner))

        return predict
