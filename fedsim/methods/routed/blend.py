"""How `routed` answers without a head that knows the sites: by prototypes, and any simpler head.

f      = top(tokens) with h = W x + sum_d p_d * delta_d(x)
routed = sum_d p_d * softmax(cos(f, prototypes of d) * logit_scale / temperature)
answer = (1 - blend) * routed + blend * softmax(head(frozen features, f) / head_temperature)
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize

from fedsim.backbone import Frozen
from fedsim.heads.shared import ADAPTED, Head
from fedsim.methods.base import Candidate, Contribution, moments_by_class
from fedsim.methods.dk_ddil.method import experts_of
from fedsim.methods.routed.answer import Answer, Answering, Steered, Top, combinations
from fedsim.statistics.discriminant import discriminant_logits, solve_discriminant
from fedsim.statistics.prototypes import cosine
from fedsim.tensors import Tensors, numbered, prefixed, section


class Blend(Answer):
    def __init__(self, head: Head, logit_scale: float) -> None:
        self._head, self._logit_scale = head, logit_scale

    def candidates(self) -> list[Candidate]:
        grid: dict[str, tuple[float, ...]] = {"temperature": (1.0, 0.5, 2.0, 4.0)}
        if self._head.parts:
            grid |= {
                "blend": (0.5, 0.1, 0.3, 0.7, 0.9),
                "shrinkage": (0.3, 0.03, 0.1, 0.6),
                "head_temperature": (4.0, 1.0, 2.0, 8.0),
            }
            # More features from the same cases make it surer of itself.
            if self._head.blocks or ADAPTED in self._head.parts:
                grid["shrinkage"] += (0.85,)
                grid["head_temperature"] += (16.0,)
        return combinations(grid)

    def solve(self, contributions: Sequence[Contribution], grid: Sequence[Candidate]) -> Tensors:
        if not self._head.parts:
            return {}
        shrinkages = sorted({row["shrinkage"] for row in grid})
        tensors = {"grid.head": torch.tensor([shrinkages.index(r["shrinkage"]) for r in grid])}
        for name in self._head.parts:
            by_class = moments_by_class(contributions, name)
            for index, shrinkage in enumerate(shrinkages):
                tensors |= prefixed(f"{name}.{index}", solve_discriminant(by_class, shrinkage))
        return tensors

    def answering(self, tensors: Tensors, classes: int) -> Answering:
        experts, grid = experts_of(tensors), section("grid", tensors)
        solutions = {name: numbered(name, tensors) for name in self._head.parts}
        scale = self._logit_scale / grid["temperature"][:, None, None]

        def answer(frozen: Frozen, sites: Tensor, top: Top) -> Steered:
            features, deltas = top(sites)
            routed = features.new_zeros(len(scale), len(features), classes)
            for expert, weight in zip(experts, sites.T, strict=True):
                local = (scale * cosine(features, expert.prototypes)).softmax(-1)
                routed[:, :, expert.labels] += weight[:, None] * local
            if not solutions:
                return routed, deltas
            read = self._head.unadapted(frozen) | {ADAPTED: normalize(features, dim=1)}
            by_part = [
                torch.stack([discriminant_logits(each, read[name]) for each in own])
                for name, own in solutions.items()
            ]
            logits = torch.stack(by_part).mean(0)[grid["head"]]
            shared = (logits / grid["head_temperature"][:, None, None]).softmax(-1)
            return routed.lerp(shared, grid["blend"][:, None, None]), deltas

        return answer
