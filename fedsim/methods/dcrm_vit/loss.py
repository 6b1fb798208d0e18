"""DCRM-ViT's loss at a site: for the inner loop on support cases, and the gradients on query cases.

    L = L_task + beta * L_domain + lambda * (|theta - theta_base|^2 + |B_d - B_base|^2)

`meta.py` has the outer step. Without meta-learning every case is a support case, and the
synthesiser trains in the inner loop too.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, one_hot

from fedsim.adapters.modulation import drop_paths, modulate
from fedsim.backbone.cases import Cases
from fedsim.backbone.vit import Backbone, Frozen
from fedsim.heads.router import Router
from fedsim.methods.dcrm_vit.meta import (
    LOG_RATE,
    DcrmSettings,
    inner_part,
    outer_gradients,
    outer_part,
)
from fedsim.tasks.readout import Loss, Readout
from fedsim.tensors import Tensors, section, snapshot
from fedsim.training.loop import Objective
from fedsim.training.optimiser import Batch


@dataclass
class SiteLoss:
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

    def objective(self) -> Objective:
        """The inner loop, which trains phi at the rate that the outer one has learnt."""
        inner = inner_part(self.parameters, self.settings)
        return Objective(inner, self._losses, rate_factor=float(self.parameters[LOG_RATE].exp()))

    def gradients(self, query: Cases, generator: torch.Generator) -> Tensors:
        """For the outer step, as means over `query`."""
        outer = outer_part(self.parameters, self.settings)
        adapted = inner_part(self.parameters, self.settings) if self.settings.meta.enabled else {}
        if not (outer or adapted):
            return {}
        for tensor in outer.values():
            tensor.requires_grad_()
        losses = self._query_losses(query, generator)
        return snapshot(outer_gradients(losses, self.received, adapted, outer))

    def _query_losses(self, query: Cases, generator: torch.Generator) -> Iterator[Tensor]:
        for frozen, targets in query.batches(self.settings.train.batch_size):
            if self.settings.meta.enabled:
                loss = self._losses({}, Batch(frozen, targets, 0, generator))["loss"]
            else:
                loss = self._route(frozen)[1]
            yield loss * len(targets) / len(query)

    def _losses(self, inner: Tensors, batch: Batch[Frozen]) -> Tensors:
        parameters, modulation = self.parameters | inner, self.settings.modulation
        frozen, targets, _, generator = batch
        weights, domain = self._route(frozen)
        blocks = self.backbone.shape.top_blocks
        deltas, distance = modulate(parameters, frozen, weights, blocks)
        deltas = drop_paths(deltas, frozen, modulation.drop_path, generator)
        readout = section("readout", parameters)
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
