"""One of timm's blocks under a delta, as plain functions of the block's own sublayers.

Nothing here changes a module or outlasts a call, so a pass can be compiled, exported, mapped over
cases, or run in several threads at once. A sequence may have any number of tokens.

Where attention goes by the tokens' relative positions, `places` [m or 1, t or fewer] says where
each lay in the whole sequence. The attention layer then holds a table with a row for each place,
and a last one for tokens that have none: rotary `angles` [h or 1, places, 2e], or BEiT's `offsets`
[h, places, places] to the logits.

Shapes: n cases, m sequences, t tokens, d width, h heads, e a head's width.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any, NamedTuple

import torch
from timm.layers import Mlp, apply_rot_embed_cat
from torch import Tensor, nn
from torch.nn import functional

from fedsim.errors import InputError

Change = Callable[[Tensor], Tensor]

_SHORT = 256
"""Up to so many tokens, a processor differentiates plain bfloat16 products faster than torch's
fused attention."""
_NARROW = 128
"""Below this width a processor spends longer on the calls of a block than on its arithmetic."""


class UnfitError(InputError):
    """A method brings a delta that the backbone has no place for."""


class Product(ABC):
    """A `Change` that ends in a matrix product, which can add itself to an output as it goes."""

    @abstractmethod
    def factors(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """For rows [m * t, d]: [m * t, r] and [r, out], or [k, m * t / k, r] and [k, r, out]."""

    def __call__(self, x: Tensor) -> Tensor:
        return torch.matmul(*self.factors(x.flatten(0, 1))).view(*x.shape[:2], -1)


class BlockDelta(NamedTuple):
    """How one block of the top is steered. What is None is left alone.

    A CNN has no attention. It refuses `bias`, `prefix` and `prompts`, and `cnn` says where it
    puts the others.
    """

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
    parameters = dict(block.named_parameters())
    for name in delta.weights:
        if name not in parameters and name.replace(".bias", ".weight") not in parameters:
            raise UnfitError(
                f"The method trains each block's {name}, which this backbone does not have. "
                "Choose another backbone, or another method."
            )
    for name, own in parameters.items():
        change = delta.weights.get(name)
        if change is not None and change.shape != own.shape:
            raise UnfitError(
                f"This backbone's {name} has the shape {list(own.shape)}, and the method trains "
                f"one of {list(change.shape)}. Choose another backbone, or another method."
            )
        stand_ins[id(own)] = own if change is None else own + change
    return deepcopy(block, stand_ins)


def run_block(block: Any, x: Tensor, delta: BlockDelta, places: Tensor | None = None) -> Tensor:
    """[m, t, d] from x [m, t, d]."""
    if _norms_first(block):
        return _completed(block, x, _attend(block.attn, block.norm1(x), delta, places), delta)
    attended = x + block.norm1(_attend(block.attn, x, delta, places))
    return _kept(x, _beside(attended, attended + block.norm2(block.mlp(attended)), delta), delta)


def attention_weights(
    block: Any, x: Tensor, delta: BlockDelta, places: Tensor | None = None
) -> Tensor:
    """[m, h, t, t]: how much each token reads of each other one, in float32."""
    normed = block.norm1(x) if _norms_first(block) else x
    queries, keys, _ = _heads(block.attn, normed, delta, places)
    with torch.autocast(x.device.type, enabled=False):
        logits: Tensor = block.attn.scale * queries.float() @ keys.float().mT
    if (bias := _bias(block.attn, queries, keys, delta, places)) is not None:
        logits = logits + bias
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


def class_token(block: Any, x: Tensor, delta: BlockDelta, places: Tensor | None = None) -> Tensor:
    """`run_block` for the first token alone, [m, 1, d].

    It takes the way with less arithmetic where that sets the pace, or else that with fewer calls.
    """
    layer, normed = block.attn, block.norm1(x)
    if x.is_cpu and x.shape[2] >= _NARROW and delta.prefix is None and places is None:
        read = _read_without_keys(layer, normed, delta)
    else:
        queries, keys, values = _heads(layer, normed, delta, places)
        query = queries[:, :, :1]
        read = _read(query, keys, values, _bias(layer, query, keys, delta, places))
    attention = _projected(layer.proj, layer.norm(read), delta.proj)
    return _completed(block, x[:, :1], attention, delta)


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
        logits = logits + _by_sequence(_widened(delta.bias[:, :1], 1, normed.shape[1]), normed)
    weights = logits.softmax(2)

    read: Any = sum(torch.einsum("mhr,mrhe->mhe", weights @ x, own) for x, _, _, own in terms)
    if added:
        read = read + (added[2] * weights.mT[..., None]).sum(1)
    return torch.flatten(read if biases is None else read + biases[2], 1)[:, None]


def _norms_first(block: Any) -> bool:
    """As all but timm's `ResPostBlock` and `EvaBlockPostNorm` do."""
    return hasattr(block, "ls1") or hasattr(block, "gamma_1")


def _attend(layer: Any, x: Tensor, delta: BlockDelta, places: Tensor | None) -> Tensor:
    queries, keys, values = _heads(layer, x, delta, places)
    read = layer.norm(_read(queries, keys, values, _bias(layer, queries, keys, delta, places)))
    if getattr(layer, "gate", None) is not None:
        read = read * layer.gate(x).sigmoid()
    return _projected(layer.proj, read, delta.proj)


def _read(queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None) -> Tensor:
    """[m, queries, d]."""
    if bias is not None and bias.requires_grad and not queries.requires_grad:
        # Unless the queries need a gradient, MPS takes a kernel that has no derivative.
        queries = queries + bias[..., :0].sum()
    is_slow = values.is_cpu and values.dtype == torch.bfloat16 and values.requires_grad
    if is_slow and keys.shape[2] <= _SHORT:
        logits = queries @ keys.mT * queries.shape[3] ** -0.5
        read: Tensor = (logits if bias is None else logits + bias).softmax(3) @ values
    else:
        read = functional.scaled_dot_product_attention(queries, keys, values, attn_mask=bias)
    return read.transpose(1, 2).flatten(2)


def _heads(
    layer: Any, x: Tensor, delta: BlockDelta, places: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values, each [m, h, t, e]."""
    fused = _projected(layer.qkv, x, delta.qkv).unflatten(2, (3, layer.num_heads, layer.head_dim))
    # Taken apart before the axes turn, their gradients are stacked in the projection's own order.
    queries, keys, values = (each.transpose(1, 2) for each in fused.unbind(2))
    queries, keys = layer.q_norm(queries), layer.k_norm(keys)
    if places is not None and hasattr(layer, "angles"):
        angles = layer.angles[:, _padded(places, x.shape[1])].transpose(0, 1)
        queries, keys = (
            apply_rot_embed_cat(each, angles, layer.rotate_half).to(values.dtype)
            for each in (queries, keys)
        )
    if delta.prefix is not None:
        rows = _by_sequence(delta.prefix, x).unflatten(3, fused.shape[3:]).transpose(2, 3)
        keys, values = (
            torch.cat([own, more.to(own.dtype)], dim=2)
            for own, more in zip((keys, values), rows.unbind(1), strict=True)
        )
    return queries, keys, values


def _bias(
    layer: Any, queries: Tensor, keys: Tensor, delta: BlockDelta, places: Tensor | None
) -> Tensor | None:
    """[m or 1, h or 1, queries, keys]: what is added to the logits of the first tokens."""
    rows, columns, bias = queries.shape[2], keys.shape[2], None
    if delta.bias is not None:
        bias = _by_sequence(_widened(delta.bias[:, :rows], rows, columns), keys)[:, None]
    if places is None or not hasattr(layer, "offsets"):
        return bias
    places = _padded(places, columns)
    offsets: Tensor = layer.offsets[:, places[:, :rows, None], places[:, None]].transpose(0, 1)
    return offsets if bias is None else offsets + bias


def _widened(bias: Tensor, rows: int, columns: int) -> Tensor:
    """With 0 for prompts and a prefix."""
    more = 0, max(0, columns - bias.shape[2]), 0, rows - bias.shape[1]
    return functional.pad(bias, more) if any(more) else bias


def _padded(places: Tensor, tokens: int) -> Tensor:
    return functional.pad(places, (0, tokens - places.shape[1]), value=-1)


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
    first, second = _scales(block)
    attended = _added(x, first, attention)
    after = _added(attended, second, _mlp(block.mlp, block.norm2(attended)))
    return _kept(x, _beside(attended, after, delta), delta)


def _beside(attended: Tensor, after: Tensor, delta: BlockDelta) -> Tensor:
    return after if delta.mlp is None else after + delta.mlp(attended)


def _scales(block: Any) -> list[Tensor | None]:
    """Of its two branches."""
    if not hasattr(block, "ls1"):
        return [block.gamma_1, block.gamma_2]
    return [None if type(each) is nn.Identity else each.gamma for each in (block.ls1, block.ls2)]


def _added(x: Tensor, scale: Tensor | None, branch: Tensor) -> Tensor:
    """`branch` is used up."""
    spare = None if torch.is_grad_enabled() or branch.dtype != x.dtype else branch
    if scale is None:
        return torch.add(x, branch, out=spare)
    return torch.addcmul(x, branch, scale, out=spare)


def _mlp(mlp: Any, x: Tensor) -> Tensor:
    """Where no gradient needs it, the widest tensor of a block is not written a second time."""
    if torch.is_grad_enabled() or type(mlp) is not Mlp or type(mlp.act) is not nn.GELU:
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
