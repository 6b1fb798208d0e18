"""Aper with an adapter (Zhou et al., 2024): only the first site trains.

The answer is the nearest prototype by cosine, on the frozen and the adapted feature end to end.
"""

import torch
from torch import Tensor

from fedsim.backbone import Backbone, Frozen
from fedsim.methods.base import Turn
from fedsim.methods.baselines.experts.bottleneck import Bottlenecked, BottleneckSettings
from fedsim.methods.baselines.staged import COSINE_SCALE, MEANS, OneRound, Past, Scorer, recipe
from fedsim.statistics.prototypes import cosine
from fedsim.tensors import Tensors


class Aper(OneRound[BottleneckSettings], Bottlenecked[BottleneckSettings]):
    handed_on, for_the_server = ("adapter.",), ("readout.",)
    recipe = recipe(0.01, 48, 20)

    def begin(self, turn: Turn, past: Past) -> Tensors:
        return super().begin(turn, past) if turn.stage == 1 else {}

    def widths(self, turn: Turn) -> int:
        return 2

    def described(self, backbone: Backbone, own: Tensors, past: Past, frozen: Frozen) -> Tensor:
        adapted = self.adapted(backbone, own or past.shared, frozen)
        return torch.cat([self.query(frozen), adapted], dim=1)

    def scorer(self, backbone: Backbone, past: Past) -> Scorer:
        prototypes, deltas = torch.cat(past.each(MEANS)), self.deltas(past.shared)
        return lambda frozen: (
            COSINE_SCALE * cosine(self.described(backbone, {}, past, frozen), prototypes),
            deltas,
        )
