"""`routed` for several findings, under differential privacy: a logistic head for each."""

from collections.abc import Callable

import torch
from torch import Tensor

from fedsim.methods.base import Turn
from fedsim.methods.routed.findings import RoutedFindings, RoutedFindingSettings
from fedsim.methods.routed.private import OneRow
from fedsim.tensors import Tensors

_RAREST, _HEAVIEST_SIDE = 0.01, 4.0


class PrivateFindings(OneRow[RoutedFindingSettings]):
    settings_type, at_home = RoutedFindingSettings, RoutedFindings
    _constant = 0.2

    def _targets(self, targets: Tensor, classes: int) -> Tensor:
        """Below 0 where a finding is unknown."""
        return targets.float()[:, None, :, None]

    def _residuals(self, turn: Turn) -> Callable[[Tensor, Tensor], Tensor]:
        share = (torch.tensor(turn.counts)[:, None] / turn.cases).clamp(_RAREST, 1 - _RAREST)
        lacks, has = ((0.5 / side).clamp(max=_HEAVIEST_SIDE) for side in (1 - share, share))
        # What the weights leave of how common a finding is at the site stays out of the head.
        prior = share.logit() + (has / lacks).log()
        return lambda logits, truth: (
            ((logits + prior).sigmoid() - truth) * ((truth == 0) * lacks + (truth == 1) * has)
        )

    def _probabilities(self, logits: Tensor, sites: Tensor, tensors: Tensors) -> Tensor:
        return (logits / tensors["grid.temperature"][:, None, None]).sigmoid()
