"""Mix the answers of several sites' decoders, each of which knows only its site's structures.

What a decoder calls background is "none of mine". So for each structure s that it does not know,
it hands the share q_s of its background over to s:

    q_s = the mean of p_d(s) over the decoders d that know s, by their weights among themselves

It keeps its own structures, whatever the others say.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

# A decoder with less weight than this cannot change a pixel's answer, and is not run.
_LEAST_WEIGHT = 1e-4
# A router's softmax can give exactly 0 to all who know a structure. They then count alike.
_TINY = 1e-30


def mix_masks(
    decoded: Callable[[int, Tensor], Tensor],
    weights: Tensor,
    channels: Sequence[Tensor],
    unknown: Sequence[Tensor],
    shape: Sequence[int],
) -> Tensor:
    """Probabilities [n, *shape], under `weights` [n, decoders]. `shape` is 1 + structures, *size.

    `decoded(d, cases)` gives decoder d's probabilities for those cases. `channels[d]` are their
    places in the answer, and `unknown[d]` the places that d has no say on.
    """
    silent = weights.new_zeros(len(channels), shape[0])
    for row, places in zip(silent, unknown, strict=True):
        row[places] = 1
    says = weights.clamp(min=_TINY)[:, :, None] * (1 - silent)
    says = says / says.sum(1, keepdim=True)
    answer = weights.new_zeros(len(weights), *shape)
    consensus, blanks = torch.zeros_like(answer), []
    for index, places in enumerate(channels):
        if len(own := torch.nonzero(says[:, index].amax(1) > _LEAST_WEIGHT)[:, 0]):
            local = decoded(index, own)
            weighted = torch.einsum("n,n...->n...", weights[own, index], local)
            answer[own[:, None], places] += weighted
            if silent.any():
                say = says[own, index][:, places]
                consensus[own[:, None], places] += torch.einsum("nc,nc...->nc...", say, local)
            if len(unknown[index]):
                blanks.append((own[:, None], unknown[index], weighted[:, :1].clone()))
    for own, places, blank in blanks:
        shares = consensus[own, places]
        handed = blank * shares / shares.sum(1, keepdim=True).clamp(min=1)
        answer[own, places] += handed
        answer[own[:, 0], 0] -= handed.sum(1)
    answer = answer.clamp(min=0)
    return answer / answer.sum(1, keepdim=True)
