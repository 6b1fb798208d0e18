"""DK-DDIL's contrastive loss (DCL), for features f with their class's prototype p_y:

    positive       = 1 - cos(f, p_y)
    negative_intra = -log(exp cos(f, p_y) / sum of exp cos(f, p) over this site's prototypes)
    negative_cross = the same, over earlier sites' prototypes of other classes
    intra          = 1 - cos(f_i, f_j) over pairs of one class, i != j

    L = positive + (s / S) * (negative_intra + negative_cross) + intra        at step s of S

Each term is a batch mean, and 0 where it has nothing to sum over.
"""

import torch
from pydantic import Field
from torch import Tensor

from fedsim.settings.sections import Section
from fedsim.statistics.prototypes import Memory, cosine
from fedsim.tensors import Tensors


class ContrastSettings(Section):
    """A weight for each term. The paper's are all 1, and 0 switches a term off."""

    positive: float = Field(1.0, ge=0)
    negative_intra: float = Field(1.0, ge=0)
    negative_cross: float = Field(1.0, ge=0)
    intra: float = Field(1.0, ge=0)


def contrast_terms(features: Tensor, labels: Tensor, prototypes: Tensor, memory: Memory) -> Tensors:
    """The four terms, for features [n, d], labels [n] and this site's prototypes [classes, d]."""
    here = cosine(features, prototypes)
    own = here.gather(1, labels[:, None])[:, 0]

    others = memory.labels[None] != labels[:, None]
    has_others = others.any(1)
    mass = (cosine(features, memory.prototypes).exp() * others).sum(1)
    cross = (torch.where(has_others, mass, 1.0).log() - own) * has_others

    pairs = (labels[None] == labels[:, None]).fill_diagonal_(False)
    spread = ((1 - cosine(features, features)) * pairs).sum() / pairs.sum().clamp(min=1)
    return {
        "positive": (1 - own).mean(),
        "negative_intra": (here.logsumexp(1) - own).mean(),
        "negative_cross": cross.mean(),
        "intra": spread,
    }


def contrast_loss(terms: Tensors, progress: float, weights: ContrastSettings) -> Tensor:
    """The terms together, where `progress` is s / S."""
    negative = (
        weights.negative_intra * terms["negative_intra"]
        + weights.negative_cross * terms["negative_cross"]
    )
    return (
        weights.positive * terms["positive"] + progress * negative + weights.intra * terms["intra"]
    )
