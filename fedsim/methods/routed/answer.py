"""How `routed` answers: by discriminants that know the sites, weighted by the router.

    p      = router(its style)                                   weights over the sites
    q      = softmax(log p + lean * how late each site came)     weights over their adapters
    f      = top(tokens) with h = W x + sum_d q_d * delta_d(x)
    answer = softmax(frozen_weight * mean over the blocks of head(unadapted features, p)
                     + adapted_weight * head(f, q) + sum_d p_d * log prior_d)

Each adapter continues the one before it. With a lean, an image goes to a later site's adapter,
which has learnt from more cases, unless the router clearly tells the two sites apart.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import product

import torch
from torch import Tensor
from torch.nn.functional import normalize

from fedsim.backbone import Backbone, BlockDelta, Frozen
from fedsim.heads.router import Router
from fedsim.heads.shared import ADAPTED, Head
from fedsim.methods.base import Candidate, Contribution, Prediction, Predictor, moments_by_cell
from fedsim.methods.returning import by_site
from fedsim.protocol import Scope
from fedsim.statistics.effects import effect_logits, log_priors, solve_effects
from fedsim.tensors import Tensors, numbered, prefixed, section

Steered = tuple[Tensor, Sequence[BlockDelta]]
Top = Callable[[Tensor], Steered]
"""From weights [n, sites] to the features [n, d] under the mixed adapters, and their deltas."""
Answering = Callable[[Frozen, Tensor, Top], Steered]
"""From images and the router's weights to probabilities [candidates, n, classes], and deltas."""

_LEAN = 8.0  # In log odds, for each place that a site joined later.


def combinations(grid: dict[str, tuple[float, ...]]) -> list[Candidate]:
    return [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]


class Answer(ABC):
    @abstractmethod
    def candidates(self) -> list[Candidate]:
        """As `Method.candidates`."""

    @abstractmethod
    def solve(self, contributions: Sequence[Contribution], grid: Sequence[Candidate]) -> Tensors:
        """Server: the head's part of the model."""

    @abstractmethod
    def answering(self, tensors: Tensors, classes: int) -> Answering:
        """Site: for the whole model's tensors, on the backbone's device."""


class BySite(Answer):
    def __init__(self, head: Head, *, may_lean: bool) -> None:
        self._head, self._may_lean = head, may_lean

    def candidates(self) -> list[Candidate]:
        # A discriminant is far too sure of itself, most of all on features that were trained.
        grid: dict[str, tuple[float, ...]] = {
            "trust": (200.0, 20.0),
            "frozen_weight": (0.25, 0.03, 0.06, 0.12, 0.18, 0.35, 0.5),
            "adapted_weight": (0.06, 0.008, 0.015, 0.03, 0.12, 0.25),
            "lean": (0.0, _LEAN) if self._may_lean else (0.0,),
        }
        return combinations(grid)

    def solve(self, contributions: Sequence[Contribution], grid: Sequence[Candidate]) -> Tensors:
        trusts, sites = sorted({row["trust"] for row in grid}), len(contributions)
        tensors = {"grid.head": torch.tensor([trusts.index(row["trust"]) for row in grid])}
        solutions, priors = self.solved(contributions, trusts)
        for name, each in solutions.items():
            for index, solution in enumerate(each):
                tensors |= prefixed(f"{name}.{index}", solution)
        # A site that comes back continues its own adapter, which so stays where it was in line.
        joined = list(dict.fromkeys(part.site for part in contributions))
        places = [joined.index(part.site) for part in contributions]
        lateness = torch.tensor(places if joined[1:] else range(sites)).float()
        return tensors | {"priors": priors, "lateness": lateness}

    def solved(
        self, contributions: Sequence[Contribution], trusts: Sequence[float]
    ) -> tuple[dict[str, list[Tensors]], Tensor]:
        """Each part's discriminants, and the log priors [sites, classes]."""
        sites, solutions = len(contributions), {}
        for name in self._head.parts:
            cells = moments_by_cell(contributions, name)
            solutions[name] = solve_effects(cells, sites, trusts)
        return solutions, log_priors(cells.counts.view(sites, -1))

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(-1)

    def answering(self, tensors: Tensors, classes: int) -> Answering:
        grid, lateness = section("grid", tensors), tensors["lateness"]
        solutions = {name: numbered(name, tensors) for name in self._head.parts}
        leans, lean_of = (grid["lean"] * (len(lateness) > 1)).unique(return_inverse=True)

        def logits(name: str, features: Tensor, weights: Tensor) -> Tensor:
            return torch.stack([effect_logits(each, features, weights) for each in solutions[name]])

        def answer(frozen: Frozen, sites: Tensor, top: Top) -> Steered:
            parts = self._head.unadapted(frozen).items()
            shared = torch.stack([logits(name, own, sites) for name, own in parts]).mean(0)
            total = grid["frozen_weight"][:, None, None] * shared[grid["head"]]
            total = total + sites @ tensors["priors"]
            mixes = [(sites.log() + each * lateness).softmax(1) for each in leans]
            features, deltas = zip(*map(top, mixes), strict=True)
            adapted = torch.stack(
                [logits(ADAPTED, normalize(f), q) for f, q in zip(features, mixes, strict=True)]
            )
            total = total + grid["adapted_weight"][:, None, None] * adapted[lean_of, grid["head"]]
            return self.probabilities(total), deltas[0]

        return answer


def routed_predictor(
    backbone: Backbone,
    scope: Scope,
    tensors: Tensors,
    router: Router,
    mix: Callable[[Frozen, Tensor], Sequence[BlockDelta]],
    answer: Answer,
) -> Predictor:
    """`tensors` are on the backbone's device, and `mix` steers the top by weights over adapters."""
    routing, answering = section("router", tensors), answer.answering(tensors, len(scope.classes))

    def predict(frozen: Frozen) -> Prediction:
        def top(weights: Tensor) -> Steered:
            deltas = mix(frozen, weights)
            return backbone.top(frozen.tokens, deltas), deltas

        route = router.route(routing, backbone, frozen)
        probabilities, deltas = answering(frozen, route.sites, top)
        sites = by_site(route.sites, tensors, len(scope.sites))
        return Prediction(probabilities, sites, route.strangeness, deltas)

    return predict
