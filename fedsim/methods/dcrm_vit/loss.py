"""DCRM-ViT's loss at a site: for the inner loop on support cases, and the gradients on query cases.

    L = L_task + beta * L_domain + lambda * (|theta - theta_base|^2 + |B_d - B_base|^2)

`meta.py` has the outer step. Without meta-learning every case is a support case, and the
synthesiser trains in the inner loop too.
"""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, one_hot

from fedsim.adapters.modulation import drop_paths, modulate
from fedsim.backbone import Cases, Frozen
from fedsim.heads.router import Router
from fedsim.methods.base import Turn
from fedsim.methods.dcrm_vit.meta import (
    LOG_RATE,
    DcrmSettings,
    inner_part,
    outer_gradients,
    outer_part,
)
from fedsim.tasks.readout import Readout
from fedsim.tensors import Tensors, section, snapshot
from fedsim.training.loop import Lesson, Objective
from fedsim.training.optimiser import Batch


class SiteLoss:
    def __init__(
        self, settings: DcrmSettings, router: Router, readout: Readout, turn: Turn, lesson: Lesson
    ) -> None:
        self.settings, self.router, self.readout = settings, router, readout
        self.backbone, self.generator = lesson.backbone, lesson.generator
        self.parameters, self.received = lesson.start(), lesson.start()
        self.loss, self.places = readout.loss(lesson.cases), turn.places
        owners = router.owners(turn.scope.groups)
        self.domain = int(owners[turn.scope.sites.index(turn.site)])
        self.domains = int(owners.max()) + 1

    def objective(self) -> Objective:
        """The inner loop, which trains phi at the rate that the outer one has learnt."""
        inner = inner_part(self.parameters, self.settings)
        return Objective(inner, self._losses, rate_factor=float(self.parameters[LOG_RATE].exp()))

    def gradients(self, query: Cases) -> Tensors:
        """For the outer step, as means over `query`."""
        outer = outer_part(self.parameters, self.settings)
        adapted = inner_part(self.parameters, self.settings) if self.settings.meta.enabled else {}
        if not (outer or adapted):
            return {}
        for tensor in outer.values():
            tensor.requires_grad_()
        return snapshot(outer_gradients(self._query_losses(query), self.received, adapted, outer))

    def _query_losses(self, query: Cases) -> Iterator[Tensor]:
        for frozen, targets in query.batches(self.settings.train.batch_size):
            if self.settings.meta.enabled:
                loss = self._losses({}, Batch(frozen, targets, 0))["loss"]
            else:
                loss = self._route(frozen)[1]
            yield loss * len(targets) / len(query)

    def _losses(self, inner: Tensors, batch: Batch[Frozen]) -> Tensors:
        parameters, modulation = self.parameters | inner, self.settings.modulation
        frozen, targets, _ = batch
        weights, domain = self._route(frozen)
        blocks = self.backbone.shape.top_blocks
        deltas, distance = modulate(parameters, frozen, weights, blocks)
        deltas = drop_paths(deltas, frozen, modulation.drop_path, self.generator)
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
