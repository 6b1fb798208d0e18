"""The server makes the router from the moments of each site's styles, without any image."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from fedsim.fingerprints import derive_seed
from fedsim.heads.router import FIXED, Router, new_router, router_logits
from fedsim.statistics.discriminant import solve_discriminant
from fedsim.statistics.familiarity import solve_familiarity
from fedsim.statistics.moments import Moments, pool
from fedsim.tensors import Tensors, prefixed, snapshot
from fedsim.training.optimiser import Batch, Optimiser

_STEPS, _DRAWS, _RATE = 200, 64, 2e-3


def solve_router(
    router: Router, sites: Sequence[Moments], groups: Sequence[str], seed: int
) -> Tensors:
    """The tensors that `router` reads."""
    settings, owners = router.settings, router.owners(groups)
    by_site = _placed(sites, torch.arange(len(sites)))
    tensors = {"owners": owners} | prefixed("familiar", solve_familiarity(by_site))
    if settings.kind == "learned":
        generator = torch.Generator().manual_seed(derive_seed(seed, "router"))
        network = _train_on_draws(sites, owners, settings.shrinkage, generator)
        tensors |= prefixed("network", network)
    elif settings.kind == "discriminant":
        solution = solve_discriminant(_placed(sites, owners), settings.shrinkage)
        tensors |= prefixed("domains", solution)
    if settings.by == "group" and settings.kind != "uniform":
        tensors |= prefixed("sites", solve_discriminant(by_site, settings.shrinkage))
    return tensors


def _placed(sites: Sequence[Moments], places: Tensor) -> Moments:
    total = int(places.max()) + 1
    return pool(site.placed(place[None], total) for site, place in zip(sites, places, strict=True))


def _train_on_draws(
    sites: Sequence[Moments], owners: Tensor, shrinkage: float, generator: torch.Generator
) -> Tensors:
    """A router that tells the domains apart, where site i belongs to the domain `owners[i]`."""
    features = sites[0].means.shape[1]
    router = new_router(features // 2, int(owners.max()) + 1, generator)
    total = pool(sites)
    variance = total.scatter.diagonal() / total.counts
    variance = variance + 1e-3 * variance.mean() + 1e-8
    router |= {"centre": total.means[0].float(), "scale": variance.sqrt().float()}
    means = torch.stack([site.means for site in sites]).float()
    # Shrinking towards the overall variance also gives a site of few cases a full Gaussian.
    shrunk = ((1 - shrinkage) * s.scatter / s.counts + shrinkage * variance.diag() for s in sites)
    roots = torch.stack([torch.linalg.cholesky(covariance).float() for covariance in shrunk])
    labels, balance = owners.repeat_interleave(_DRAWS), 1 / torch.bincount(owners)

    def drawn(progress: float) -> Batch[Tensor]:
        noise = torch.randn(len(sites), _DRAWS, features, generator=generator)
        return Batch((means + noise @ roots.mT).flatten(0, 1), labels, progress)

    def losses(trained: Tensors, batch: Batch[Tensor]) -> Tensors:
        logits = router_logits(router | trained, batch.inputs, None)
        return {"loss": cross_entropy(logits, batch.targets, weight=balance)}

    trained = {name: router[name] for name in router if name not in (*FIXED, "gate")}
    batches = (drawn(step / _STEPS) for step in range(_STEPS))
    Optimiser(trained, {}).descend(losses, batches, lambda _: _RATE)
    return snapshot(router)
