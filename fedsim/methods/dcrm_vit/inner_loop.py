"""A site's round of DCRM-ViT: the inner loop on support cases, then gradients on query cases.

    L = L_task + beta * L_domain + lambda * (|theta - theta_base|^2 + |B_d - B_base|^2)

`learning/meta.py` has the outer step. Without meta-learning every case is a support case, and the
synthesiser trains in the inner loop too.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, one_hot

from fedsim.adapters.modulation import ModulatedSettings, drop_paths, modulate
from fedsim.backbone.cases import Cases
from fedsim.backbone.vit import Backbone, Frozen
from fedsim.heads.learned_router import FIXED
from fedsim.heads.readout import Loss, Readout
from fedsim.heads.router import Router, RouterKind, RouterSettings
from fedsim.methods.dcrm_vit.meta import LOG_RATE, MetaSettings, outer_gradients
from fedsim.settings.sections import Idle, idle_if
from fedsim.tensors import Tensors, section, snapshot
from fedsim.training.optimiser import Optimiser


class _RouterSettings(RouterSettings):
    kind: RouterKind = "learned"


class DcrmSettings(ModulatedSettings):
    router: _RouterSettings = _RouterSettings()
    meta: MetaSettings = MetaSettings()

    def idle_keys(self) -> Idle:
        fixed = self.schedule != "joint" or self.router.kind != "learned"
        reason = "sites train the router only if it is learned and the schedule is joint"
        outer = ["meta.query", "meta.log_rate_step", *(["meta.outer_rate"] if fixed else [])]
        return (
            super().idle_keys()
            | {"train.epochs_per_round": "meta.rounds_per_epoch takes its place"}
            | idle_if(fixed, reason, "meta.domain_weight")
            | idle_if(not self.meta.enabled, "meta.enabled is false", *outer)
        )


def inner_part(parameters: Tensors, settings: DcrmSettings) -> Tensors:
    """phi: what the inner loop adapts."""
    own = ("base.", "domain.", "readout.", *(() if settings.meta.enabled else ("synthesiser.",)))
    return {name: tensor for name, tensor in parameters.items() if name.startswith(own)}


def outer_part(parameters: Tensors, settings: DcrmSettings) -> Tensors:
    """omega: what only the server changes.

    One site's gradients would teach the router that site alone, so they count only under `joint`.
    """
    own = ["synthesiser."] if settings.meta.enabled else []
    own += ["router.network."] if settings.schedule == "joint" else []
    return {
        name: tensor
        for name, tensor in parameters.items()
        if name.startswith(tuple(own)) and name.removeprefix("router.network.") not in FIXED
    }


@dataclass
class InnerLoop:
    """`parameters` lie on the backbone's device. `places` are those of the site's classes."""

    backbone: Backbone
    settings: DcrmSettings
    router: Router
    readout: Readout
    loss: Loss
    parameters: Tensors
    received: Tensors
    places: Tensor
    domain: int
    domains: int
    generator: torch.Generator

    def adapt(
        self, support: Cases, span: tuple[float, float], state: Tensors
    ) -> tuple[dict[str, float], Tensors]:
        """Train phi in place. Returns the mean losses, and the optimiser's state."""
        inner = inner_part(self.parameters, self.settings)
        optimiser = Optimiser(inner, self.settings.train, state)
        factor = float(self.parameters[LOG_RATE].exp())
        figures = {}
        if len(support):
            figures = optimiser.run(support, self._terms, span, self.generator, factor)
        rate = factor * self.settings.train.learning_rate
        return figures | {"inner_rate": rate}, optimiser.state()

    def gradients(self, query: Cases, start: Tensors) -> Tensors:
        """For the outer step, as means over `query`. `start` holds phi before it was adapted."""
        outer = outer_part(self.parameters, self.settings)
        adapted = inner_part(self.parameters, self.settings) if self.settings.meta.enabled else {}
        if not (outer or adapted):
            return {}
        for tensor in outer.values():
            tensor.requires_grad_()
        return snapshot(outer_gradients(self._query_losses(query), start, adapted, outer))

    def _query_losses(self, query: Cases) -> Iterator[Tensor]:
        for frozen, targets in query.batches(self.settings.train.batch_size):
            if self.settings.meta.enabled:
                loss = self._terms(frozen, targets, 0)["loss"]
            else:
                loss = self._route(frozen)[1]
            yield loss * len(targets) / len(query)

    def _terms(self, frozen: Frozen, targets: Tensor, _progress: float) -> Tensors:
        modulation = self.settings.modulation
        weights, domain = self._route(frozen)
        blocks = self.backbone.shape.top_blocks
        deltas, distance = modulate(self.parameters, frozen, weights, blocks)
        deltas = drop_paths(deltas, frozen, modulation.drop_path, self.generator)
        readout = section("readout", self.parameters)
        trained = partial(self.readout.logits, readout, self.backbone, frozen, deltas)

        def received(places: Tensor | None) -> Tensor:
            first = modulate(self.received, frozen, weights, blocks).deltas
            readout = section("readout", self.received)
            return self.readout.logits(readout, self.backbone, frozen, first, places)

        task = self.readout.site_loss(self.loss, trained, received, targets, self.places)
        pull = modulation.pull * distance
        return {"loss": task + domain + pull, "task": task, "domain": domain, "pull": pull}

    def _route(self, frozen: Frozen) -> tuple[Tensor, Tensor]:
        """The weights p, and beta * L_domain. Until there is a router, p names the true domain."""
        truth = torch.full((len(frozen.tokens),), self.domain, device=frozen.tokens.device)
        router = section("router", self.parameters)
        if self.settings.router.kind == "uniform":
            logits = frozen.style.new_zeros(len(truth), self.domains)
        elif router:
            logits = self.router.logits(router, self.backbone, frozen)
        else:
            return one_hot(truth, self.domains).float(), frozen.style.new_zeros(())
        return logits.softmax(1), self.settings.meta.domain_weight * cross_entropy(logits, truth)
