"""Add a site's new batch to what it taught before, without the cases behind either."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fedsim.methods.base import Contribution, Turn, newest, places_of
from fedsim.statistics.moments import Moments, from_reply, pool, scatter_matrix
from fedsim.tensors import Tensors, prefixed, section

Combine = Callable[[Contribution, Contribution], Contribution]

MOST_ADAPTERS = 3
"""For one site, however often it comes back."""
_ROUTER = "router"
_FEWEST_FOR_AN_ADAPTER = 10
_CHANGED = 0.25
"""The `shift` from which on a site's images count as another scanner's. On real data, batches of
one site stay under it even if they have a single class, and most pairs of sites lie above it."""


def own_part(turn: Turn, earlier: Sequence[Contribution]) -> Contribution | None:
    """What a site that comes back goes on from."""
    own = [part for part in earlier if part.site == turn.site]
    return newest(own) if own else None


def summed(old: Contribution, new: Contribution) -> Contribution:
    """Moments and prototypes become those of both batches. All else is the new batch's."""
    counts = Counter(dict(zip(old.classes, old.counts, strict=True)))
    counts.update(dict(zip(new.classes, new.counts, strict=True)))
    classes, tensors = sorted(counts), old.tensors | new.tensors

    def moments(part: Contribution, name: str) -> Moments:
        if name == _ROUTER:
            return from_reply(section(name, part.tensors), [part.cases])
        own = from_reply(section(name, part.tensors), part.counts)
        return own.placed(places_of(part.classes, classes), len(classes))

    for name in (key.removesuffix(".scatter") for key in new.tensors if key.endswith(".scatter")):
        both = pool(moments(part, name) for part in (old, new))
        tensors |= prefixed(name, {"means": both.means.float(), "scatter": both.scatter})
    if "prototypes" in new.tensors:
        tensors["prototypes"] = by_class(old, new, "prototypes", classes)
    sizes = [counts[name] for name in classes]
    return replace(new, classes=classes, counts=sizes, cases=old.cases + new.cases, tensors=tensors)


def by_class(old: Contribution, new: Contribution, name: str, classes: list[str]) -> Tensor:
    """The mean of a tensor that has a row for each class, weighted by the batches' cases."""
    shape = (len(classes), *new.tensors[name].shape[1:])
    total, cases = torch.zeros(shape), torch.zeros(len(classes), *[1] * len(shape[1:]))
    for part in (old, new):
        places, counts = places_of(part.classes, classes), torch.tensor(part.counts).float()
        cases[places] += (counts := counts.view(-1, *cases.shape[1:]))
        total[places] += counts * part.tensors[name]
    return total / cases


def averaged(old: Contribution, new: Contribution, *names: str) -> Tensors:
    """The weights under `names`, moved from the old to the new by the new batch's share."""
    share = new.cases / (old.cases + new.cases)
    keys = (key for key in new.tensors if key.partition(".")[0] in names)
    return {key: old.tensors[key].lerp(new.tensors[key], share) for key in keys}


def into_own(
    earlier: Sequence[Contribution], new: Contribution, combine: Combine = summed
) -> list[Contribution]:
    """For a method that has one contribution for each site."""
    return [combine(part, new) if part.site == new.site else part for part in earlier]


def into_alike(
    earlier: Sequence[Contribution], new: Contribution, combine: Combine
) -> list[Contribution]:
    """Into the site's contribution that looks most like it; or, if none does, after all others."""
    own = [part for part in earlier if part.site == new.site]
    nearest = min(own, key=lambda part: shift(part, new, earlier))
    may_part = new.cases >= _FEWEST_FOR_AN_ADAPTER and len(own) < MOST_ADAPTERS
    if may_part and shift(nearest, new, earlier) >= _CHANGED:
        return [*earlier, new]
    return [combine(part, new) if part is nearest else part for part in earlier]


def shift(old: Contribution, new: Contribution, everyone: Sequence[Contribution]) -> float:
    """How far apart two batches' mean styles are, beyond what chance would put between them.

    It is the mean over the features of the squared gap, in variances within a site.
    """
    parts = [*everyone, new]
    scatters = (scatter_matrix(part.tensors[f"{_ROUTER}.scatter"]) for part in parts)
    total = sum(scatter.diagonal() for scatter in scatters if scatter.ndim)
    variance = torch.as_tensor(total) / max(sum(part.cases - 1 for part in parts), 1)
    gap = old.tensors[f"{_ROUTER}.means"] - new.tensors[f"{_ROUTER}.means"]
    squares = gap.square() / (variance + 1e-3 * variance.mean() + 1e-8)
    return float(squares.mean()) - 1 / old.cases - 1 / new.cases


def owners_of(contributions: Sequence[Contribution]) -> Tensors:
    """For a model in which a site has several adapters: the place of each adapter's site, and
    the share of that site's cases that it has learnt from."""
    sites = list(dict.fromkeys(part.site for part in contributions))
    if len(sites) == len(contributions):
        return {}
    owners = torch.tensor([sites.index(part.site) for part in contributions])
    cases = torch.tensor([float(part.cases) for part in contributions])
    return {"owners": owners, "owned": cases / owners.bincount(cases)[owners].float()}


def by_site(weights: Tensor, model: Tensors, sites: int) -> Tensor:
    """[n, sites], from weights [n, adapters]."""
    if "owners" not in model:
        return weights
    return weights.new_zeros(len(weights), sites).index_add(1, model["owners"], weights)
