"""EASE (Zhou et al., 2024): a fresh adapter for each stage, and prototypes under all of them.

A site measures its prototypes under the adapters so far. For a class c of stage i, that under a
later adapter j is estimated from the classes n of stage j and later:

    P[c, j]  = sum_n softmax_n(cos(P[c, i], P[n, i])) P[n, j]
    score(c) = cos(f_i, P[c, i]) + others / (T - 1) * sum over j != i of cos(f_j, P[c, j])
"""

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import normalize

from fedsim.backbone import Backbone, Frozen
from fedsim.methods.base import Turn
from fedsim.methods.baselines.experts.bottleneck import Bottlenecked, BottleneckSettings
from fedsim.methods.baselines.staged import COSINE_SCALE, MEANS, Past, Scorer, recipe
from fedsim.settings.sections import Section
from fedsim.statistics.prototypes import cosine
from fedsim.tensors import Tensors


class EnsembleSettings(Section):
    others: float = Field(0.1, ge=0)


class EaseSettings(BottleneckSettings):
    ease: EnsembleSettings = EnsembleSettings()


class Ease(Bottlenecked[EaseSettings]):
    settings_type, for_the_server = EaseSettings, ("readout.",)
    recipe = recipe(0.025, 48, 20)

    def widths(self, turn: Turn) -> int:
        return turn.stage

    def described(self, backbone: Backbone, own: Tensors, past: Past, frozen: Frozen) -> Tensor:
        return torch.cat([self.adapted(backbone, each, frozen) for each in (*past.stages, own)], 1)

    def scorer(self, backbone: Backbone, past: Past) -> Scorer:
        measured = [means.view(len(means), -1, self.shape.width) for means in past.each(MEANS)]
        weighted = []
        for stage, prototypes in enumerate(completed(measured)):
            factors = [self.settings.ease.others / max(len(measured) - 1, 1)] * len(measured)
            factors[stage] = 1.0
            weighted.append(normalize(prototypes, dim=2) * prototypes.new_tensor(factors)[:, None])
        head = torch.cat(weighted).flatten(1)

        def score(frozen: Frozen) -> tuple[Tensor, None]:
            features = [normalize(self.adapted(backbone, each, frozen)) for each in past.stages]
            return COSINE_SCALE * torch.cat(features, dim=1) @ head.T, None

        return score


def completed(measured: list[Tensor]) -> list[Tensor]:
    """From stage i's prototypes [c, i + 1, d] to those under every adapter, [c, T, d]."""

    def estimate(i: int, j: int) -> Tensor:
        later = torch.cat([each[:, : j + 1] for each in measured[j:]])
        return cosine(measured[i][:, i], later[:, i]).softmax(1) @ later[:, j]

    return [
        torch.stack([*own.unbind(1), *(estimate(i, j) for j in range(i + 1, len(measured)))], 1)
        for i, own in enumerate(measured)
    ]
