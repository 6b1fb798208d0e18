"""DCRM-ViT's linear map into CLIP's image space (supplement, 1.6), in closed form.

    min over W, b of  sum_i |W x_i + b - y_i|^2 + lambda |W|^2
    W = S_yx (S_xx + lambda I)^-1          b = mean y - W mean x

for frozen features x and unit CLIP embeddings y. S is the scatter of the two side by side, which
sites can sum. The paper reaches the minimum by gradient descent.
"""

import torch
from torch import Tensor
from torch.nn.functional import linear

from fedsim.statistics.moments import Moments
from fedsim.tensors import Tensors


def solve_alignment(moments: Moments, features: int, ridge: float) -> Tensors:
    """`weight` [clip width, features] and `bias`, from the moments of [x, y] as one group."""
    scatter, mean = moments.scatter, moments.means[0]
    gram = scatter[:features, :features] + ridge * torch.eye(features)
    weight = torch.linalg.solve(gram, scatter[:features, features:]).T
    bias = mean[features:] - weight @ mean[:features]
    return {"weight": weight.float(), "bias": bias.float()}


def align(alignment: Tensors, features: Tensor) -> Tensor:
    return linear(features, alignment["weight"], alignment["bias"])
