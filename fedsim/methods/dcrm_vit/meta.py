"""DCRM-ViT's bi-level training, to first order, with the inner loop at the sites.

A site adapts the modulation phi to its support cases, phi' = phi - alpha * U, where U is the sum of
its Adam steps and counts as a constant. On its query cases it then takes the gradients of

    L_query(phi', omega)        for phi, for the router and synthesiser omega, and for log alpha

The server moves phi to the sites' mean phi', and takes one Adam step along their mean gradients.
The paper has only that step, after every task. A federation has a few dozen rounds, too few for it
alone; the move is Reptile's first-order meta-gradient, and keeps what the inner loops learnt.
"""

from collections.abc import Iterable

import torch
from pydantic import Field
from torch import Tensor

from fedsim.adapters.modulation import ModulatedSettings
from fedsim.heads.router import FIXED, RouterKind, RouterSettings
from fedsim.settings.sections import Idle, Section, idle_if
from fedsim.tensors import Tensors, snapshot
from fedsim.training.optimiser import Optimiser

LOG_RATE = "log_rate"
"""The learned factor on the inner rate, as a logarithm: [1]."""


class MetaSettings(Section):
    enabled: bool = True
    rounds_per_epoch: int = Field(4, ge=1, le=1000)
    query: float = Field(0.2, gt=0, lt=1)
    outer_rate: float = Field(1e-3, gt=0)
    log_rate_step: float = Field(0.03, ge=0)
    domain_weight: float = Field(1.0, ge=0)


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


def outer_gradients(
    losses: Iterable[Tensor], start: Tensors, adapted: Tensors, outer: Tensors
) -> Tensors:
    """The gradients of the sum of `losses`, which were computed from `adapted` and `outer`.

    `adapted` is phi', and `start` is phi. d phi' / d log alpha is phi' - phi.
    """
    parameters = adapted | outer
    gradients = {name: torch.zeros_like(tensor) for name, tensor in parameters.items()}
    for loss in losses:
        parts = torch.autograd.grad(loss, list(parameters.values()), materialize_grads=True)
        for total, part in zip(gradients.values(), parts, strict=True):
            total += part
    along = [(gradients[name] * (adapted[name].detach() - start[name])).sum() for name in adapted]
    return gradients | ({LOG_RATE: torch.stack(along).sum()[None]} if along else {})


def outer_step(
    parameters: Tensors, gradients: Tensors, moments: Tensors, settings: MetaSettings, decay: float
) -> tuple[Tensors, Tensors]:
    """The parameters after one Adam step at `decay` times the rates, and Adam's next `moments`."""
    stepped = snapshot(parameters)
    after: Tensors = {}
    for name, gradient in gradients.items():
        rate = settings.log_rate_step if name == LOG_RATE else settings.outer_rate
        optimiser = Optimiser({name: stepped[name]}, moments)
        stepped[name].grad = gradient
        optimiser.step(decay * rate)
        after |= optimiser.state()
    return snapshot(stepped), after
