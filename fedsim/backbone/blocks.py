"""One of timm's blocks under a delta, as plain functions of the block's own sublayers.

Nothing here changes a module or outlasts a call, so a pass can be compiled, exported, mapped over
cases, or run in several threads at once. A sequence may have any number of tokens.

Shapes: n cases, m sequences, t tokens, d width, h heads, e a head's width.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedsim.errors import InputError

Change = Callable[[Tensor], Tensor]

_NARROW = 128
"""Below this width a processor spends longer on the calls of a block than on its arithmetic."""


class Product(ABC):
    """A `Change` that ends in a matrix product, which can add itself to an output as it goes."""

    @abstractmethod
    def factors(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """For rows [m * t, d]: [m * t, r] and [r, out], or [k, m * t / k, r] and [k, r, out]."""

    def __call__(self, x: Tensor) -> Tensor:
        return torch.matmul(*self.factors(x.flatten(0, 1))).view(*x.shape[:2], -1)


class BlockDelta(NamedTuple):
    """How one block of the top is steered. What is None is left alone."""

    qkv: Change | None = None
    """What to add to this projection's output, given its input [n * sequences, t, d]."""
    proj: Change | None = None
    bias: Tensor | None = None
    """[n, t, t], added to every head's attention logits."""
    keep: Tensor | None = None
    """[n], the factor on all that the block adds to its input: drop path."""
    weights: Mapping[str, Tensor] | None = None
    """What to add to the block's own parameters, by their names. See `reweighted`."""
    mlp: Change | None = None
    """What to add beside the MLP, given the tokens after the attention's residual."""
    prefix: Tensor | None = None
    """[n, 2, p, d]: further keys and values for the attention to read."""
    prompts: Tensor | None = None
    """[n, p, d]: tokens that join each sequence before this block, and stay in it."""


def reweighted(block: nn.Module, delta: BlockDelta) -> nn.Module:
    """A copy of the block with the delta's `weights`, through which their gradients flow."""
    if not delta.weights:
        return block
    stand_ins: dict[int, Tensor] = {}
    for name, own in block.named_parameters():
        change = delta.weights.get(name)
        if change is not None and change.shape != own.shape:
            raise InputError(
                f"This backbone's {name} has the shape {list(own.shape)}, and the method trains "
                f"one of {list(change.shape)}. Choose another backbone, or another method."
            )
        stand_ins[id(own)] = own if change is None else own + change
    return deepcopy(block, stand_ins)


def run_block(block: Any, x: Tensor, delta: BlockDelta) -> Tensor:
    """[m, t, d] from x [m, t, d]."""
    if _norms_first(block):
        return _completed(block, x, _attend(block.attn, block.norm1(x), delta), delta)
    attended = x + block.norm1(_attend(block.attn, x, delta))
    return _kept(x, _beside(attended, attended + block.norm2(block.mlp(attended)), delta), delta)


def attention_weights(block: Any, x: Tensor, delta: BlockDelta) -> Tensor:
    """[m, h, t, t]: how much each token reads of each other one, in float32."""
    queries, keys, _ = _heads(block.attn, block.norm1(x) if _norms_first(block) else x, delta)
    with torch.autocast(x.device.type, enabled=False):
        logits: Tensor = block.attn.scale * queries.float() @ keys.float().mT
    if delta.bias is not None:
        logits = logits + _widened(delta.bias, keys)
    return logits.softmax(-1)[..., : x.shape[1]]


def prompted(x: Tensor, delta: BlockDelta) -> Tensor:
    """What the block reads: x, followed by any prompts."""
    if delta.prompts is None:
        return x
    return torch.cat([x, _by_sequence(delta.prompts, x).to(x.dtype)], dim=1)


def has_shortcut(block: Any) -> bool:
    """Whether `class_token` computes what this block does."""
    plain_keys = isinstance(block.attn.k_norm, nn.Identity)
    return _norms_first(block) and plain_keys and getattr(block.attn, "gate", None) is None


def class_token(block: Any, x: Tensor, delta: BlockDelta) -> Tensor:
    """`run_block` for the first token alone, [m, 1, d].

    It takes the way with less arithmetic where that sets the pace, or else that with fewer calls.
    """
    layer, normed = block.attn, block.norm1(x)
    saves = x.is_cpu and x.shape[2] >= _NARROW and delta.prefix is None
    read = _read_without_keys if saves else _read_with_keys
    attention = _projected(layer.proj, layer.norm(read(layer, normed, delta)), delta.proj)
    return _completed(block, x[:, :1], attention, delta)


def _read_with_keys(layer: Any, normed: Tensor, delta: BlockDelta) -> Tensor:
    queries, keys, values = _heads(layer, normed, delta)
    bias = None if delta.bias is None else delta.bias[:, :1]
    return _read(queries[:, :, :1], keys, values, bias)


def _read_without_keys(layer: Any, normed: Tensor, delta: BlockDelta) -> Tensor:
    """With one query q for each head, no key or value need be made.

        q . (K x_t + b) = (K' q) . x_t + a constant
        sum_t a_t (V x_t + b) = V (sum_t a_t x_t) + b

    The same holds for a `Product`, whose left factor is one more input, and its right one a weight.
    """
    heads = (3, layer.num_heads, layer.head_dim)
    # Inputs [m, t, r], and the weights [m or 1, r, h, e] that give their queries, keys and values.
    terms = [(normed, *layer.qkv.weight.T[None].unflatten(2, heads).unbind(2))]
    biases = None if layer.qkv.bias is None else layer.qkv.bias.view(heads)
    added = None
    if isinstance(delta.qkv, Product):
        left, right = delta.qkv.factors(normed.flatten(0, 1))
        right = right.reshape(-1, left.shape[-1], *heads)
        right = (
            right if len(right) == 1 or len(right) == len(normed) else _by_sequence(right, normed)
        )
        terms.append((left.view(*normed.shape[:2], -1), *right.unbind(2)))
    elif delta.qkv is not None:
        fused = torch.as_tensor(delta.qkv(normed), device=normed.device)
        added = (
            fused.expand(*normed.shape[:2], layer.qkv.out_features).unflatten(2, heads).unbind(2)
        )

    query: Any = sum(torch.einsum("mr,mrhe->mhe", x[:, 0], own) for x, own, _, _ in terms)
    query = query if biases is None else query + biases[0]
    query = layer.scale * layer.q_norm(query + added[0][:, 0] if added else query)
    logits: Any = sum(torch.einsum("mhe,mrhe->mhr", query, own) @ x.mT for x, _, own, _ in terms)
    if added:
        logits = logits + (added[1] * query[:, None]).sum(3).mT
    if delta.bias is not None:
        logits = logits + _by_sequence(delta.bias[:, 0], normed)[:, None]
    weights = logits.softmax(2)

    read: Any = sum(torch.einsum("mhr,mrhe->mhe", weights @ x, own) for x, _, _, own in terms)
    if added:
        read = read + (added[2] * weights.mT[..., None]).sum(1)
    return torch.flatten(read if biases is None else read + biases[2], 1)[:, None]


def _norms_first(block: Any) -> bool:
    """As timm's `Block` does. The only other kind that is loaded is its `ResPostBlock`."""
    return hasattr(block, "ls1")


def _attend(layer: Any, x: Tensor, delta: BlockDelta) -> Tensor:
    read = layer.norm(_read(*_heads(layer, x, delta), delta.bias))
    if getattr(layer, "gate", None) is not None:
        read = read * layer.gate(x).sigmoid()
    return _projected(layer.proj, read, delta.proj)


def _read(queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None) -> Tensor:
    """[m, queries, d]."""
    bias = None if bias is None else _widened(bias, keys)
    if bias is not None and bias.requires_grad and not queries.requires_grad:
        # Unless the queries need a gradient, MPS takes a kernel that has no derivative.
        queries = queries + bias[..., :0].sum()
    read = functional.scaled_dot_product_attention(queries, keys, values, attn_mask=bias)
    return read.transpose(1, 2).flatten(2)


def _heads(layer: Any, x: Tensor, delta: BlockDelta) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values, each [m, h, t, e]."""
    fused = _projected(layer.qkv, x, delta.qkv).unflatten(2, (3, layer.num_heads, layer.head_dim))
    # Taken apart before the axes turn, their gradients are stacked in the projection's own order.
    queries, keys, values = (each.transpose(1, 2) for each in fused.unbind(2))
    queries, keys = layer.q_norm(queries), layer.k_norm(keys)
    if delta.prefix is not None:
        rows = _by_sequence(delta.prefix, x).unflatten(3, fused.shape[3:]).transpose(2, 3)
        keys, values = (
            torch.cat([own, more.to(own.dtype)], dim=2)
            for own, more in zip((keys, values), rows.unbind(1), strict=True)
        )
    return queries, keys, values


def _widened(bias: Tensor, keys: Tensor) -> Tensor:
    """[m, 1, queries, keys], with 0 for a prefix."""
    bias, more = _by_sequence(bias, keys)[:, None], keys.shape[2] - bias.shape[2]
    return functional.pad(bias, (0, more)) if more else bias


def _projected(layer: nn.Module, x: Tensor, change: Change | None) -> Tensor:
    if not isinstance(change, Product):
        plain: Tensor = layer(x)
        return plain if change is None else plain + change(x)
    rows = x.flatten(0, 1)
    output: Tensor = layer(rows)
    left, right = (factor.to(output.dtype) for factor in change.factors(rows))
    if left.ndim == 2:
        output.addmm_(left, right)
    else:
        output.view(*left.shape[:2], -1).baddbmm_(left, right)
    return output.view(*x.shape[:2], -1)


def _completed(block: Any, x: Tensor, attention: Tensor, delta: BlockDelta) -> Tensor:
    attended = _added(x, block.ls1, attention)
    after = _added(attended, block.ls2, _mlp(block.mlp, block.norm2(attended)))
    return _kept(x, _beside(attended, after, delta), delta)


def _beside(attended: Tensor, after: Tensor, delta: BlockDelta) -> Tensor:
    return after if delta.mlp is None else after + delta.mlp(attended)


def _added(x: Tensor, scale: Any, branch: Tensor) -> Tensor:
    """`branch` is used up."""
    spare = None if torch.is_grad_enabled() or branch.dtype != x.dtype else branch
    if isinstance(scale, nn.Identity):
        return torch.add(x, branch, out=spare)
    return torch.addcmul(x, branch, scale.gamma, out=spare)


def _mlp(mlp: Any, x: Tensor) -> Tensor:
    """Where no gradient needs it, the widest tensor of a block is not written a second time."""
    # By name, as importing timm takes seconds.
    if torch.is_grad_enabled() or type(mlp).__name__ != "Mlp" or type(mlp.act) is not nn.GELU:
        output: Tensor = mlp(x)
    else:
        hidden = torch.ops.aten.gelu_(mlp.fc1(x), approximate=mlp.act.approximate)
        output = mlp.fc2(mlp.norm(hidden))
    return output


def _kept(before: Tensor, after: Tensor, delta: BlockDelta) -> Tensor:
    if delta.keep is None:
        return after
    return before.lerp(after, _by_sequence(delta.keep, after)[:, None, None])


def _by_sequence(by_case: Tensor, sequences: Tensor) -> Tensor:
    return by_case.repeat_interleave(sequences.shape[0] // by_case.shape[0], dim=0)
