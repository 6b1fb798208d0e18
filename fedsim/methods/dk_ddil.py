"""DK-DDIL as released: one pass for each adapter, and the nearest (site, class) prototype wins."""

import torch
from torch.nn.functional import one_hot

from fedsim.learning.prototypes import cosine
from fedsim.learning.training import AdaptedSettings
from fedsim.methods.adapted import AdaptedMethod, experts_of
from fedsim.methods.base import Candidate, Model, Prediction, Predictor
from fedsim.model.adapter import adapter_deltas
from fedsim.model.backbone import Backbone, Frozen
from fedsim.tensors import moved


class DkDdil(AdaptedMethod[AdaptedSettings]):
    settings_type = AdaptedSettings

    def candidates(self) -> list[Candidate]:
        """The temperature turns cosines into probabilities, and changes no answer."""
        return [{"temperature": value} for value in (1.0, 0.125, 0.25, 0.5, 2.0, 4.0)]

    def predictor(self, backbone: Backbone, model: Model) -> Predictor:
        tensors = moved(model.tensors, backbone.device)
        experts = experts_of(tensors, len(model.sites))
        deltas = [adapter_deltas(expert.adapter, self.settings.adapter) for expert in experts]
        scale = self.settings.train.logit_scale / tensors["grid.temperature"][:, None, None]

        def predict(frozen: Frozen) -> Prediction:
            shape = (len(experts), len(frozen.tokens), len(model.classes))
            cosines = torch.full(shape, -torch.inf, device=backbone.device)
            for index, expert in enumerate(experts):
                features = backbone.top(frozen.tokens, deltas[index])
                cosines[index][:, expert.labels] = cosine(features, expert.prototypes)
            winner = cosines.amax(2).argmax(0)
            return Prediction(
                (scale * cosines.amax(0)).softmax(-1), one_hot(winner, len(experts)).float()
            )

        return predict
