"""The last block's output for the class token alone, at almost no cost for the other tokens.

With one query q for each head, no key or value need be made:

    q . (K x_t + b) = (K' q) . x_t + a constant      sum_t a_t (V x_t + b) = V (sum_t a_t x_t) + b

Shapes: n sequences, t tokens, d width, h heads, e a head's width.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

Change = Callable[[Tensor], Tensor]


def has_shortcut(block: Any) -> bool:
    """Whether `class_token` computes what this block does."""
    from timm.models.vision_transformer import Block

    plain_keys = isinstance(block.attn.k_norm, nn.Identity)
    return type(block) is Block and plain_keys and getattr(block.attn, "gate", None) is None


def class_token(block: Any, x: Tensor, change: Change | None, bias: Tensor | None) -> Tensor:
    """[n, 1, d] from x [n, t, d].

    `change` gives what to add to the fused Q, K and V. `bias` [n, t] goes on the attention logits.
    """
    layer, normed = block.attn, block.norm1(x)
    heads = (layer.num_heads, layer.head_dim)
    to_query, to_keys, to_values = layer.qkv.weight.chunk(3)
    biases = (None,) * 3 if layer.qkv.bias is None else layer.qkv.bias.chunk(3)
    added = None
    if change:
        fused = torch.as_tensor(change(normed), device=x.device)
        fused = fused.expand(*x.shape[:2], layer.qkv.out_features)
        added = fused.unflatten(2, (3, *heads)).unbind(2)

    query = linear(normed[:, 0], to_query, biases[0]).unflatten(1, heads)
    query = layer.scale * layer.q_norm(query + added[0][:, 0] if added else query)
    logits = torch.einsum("nhe,hed->nhd", query, to_keys.unflatten(0, heads)) @ normed.mT
    if added:
        logits = logits + (added[1] * query[:, None]).sum(3).mT
    weights = (logits if bias is None else logits + bias[:, None]).softmax(2)

    read = torch.einsum("nhd,hed->nhe", weights @ normed, to_values.unflatten(0, heads))
    if added:
        read = read + (added[2] * weights.mT[..., None]).sum(1)
    read = read.flatten(1) if biases[2] is None else read.flatten(1) + biases[2]
    attended = x[:, :1] + block.ls1(layer.proj(layer.norm(read[:, None])))
    token: Tensor = attended + block.ls2(block.mlp(block.norm2(attended)))
    return token
