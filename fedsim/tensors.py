"""Named tensors: the form in which models are sent and stored."""

from collections.abc import Sequence
from itertools import count, takewhile

import safetensors.torch
import torch
from torch import Tensor

Tensors = dict[str, Tensor]
Shapes = dict[str, tuple[int, ...]]

# Far above any real statistic, and low enough that a square still fits in float32.
_LARGEST_VALUE = 1e15


def prefixed(prefix: str, tensors: Tensors) -> Tensors:
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def section(prefix: str, tensors: Tensors) -> Tensors:
    """The inverse of `prefixed`: the tensors under `prefix`, without it."""
    start = f"{prefix}."
    return {k.removeprefix(start): v for k, v in tensors.items() if k.startswith(start)}


def numbered(prefix: str, tensors: Tensors) -> list[Tensors]:
    """The sections `prefix.0`, `prefix.1` and so on."""
    return list(takewhile(bool, (section(f"{prefix}.{index}", tensors) for index in count())))


def snapshot(tensors: Tensors) -> Tensors:
    """Contiguous copies on the CPU that share memory with nothing."""
    return {
        name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()
    }


def shapes_of(tensors: Tensors) -> Shapes:
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}


def uniform(shape: Sequence[int], fan_in: int, generator: torch.Generator) -> Tensor:
    """A layer's first weights, as torch draws them."""
    return torch.empty(*shape).uniform_(-(fan_in**-0.5), fan_in**-0.5, generator=generator)


def moved(tensors: Tensors, device: torch.device) -> Tensors:
    return {name: tensor.to(device) for name, tensor in tensors.items()}


def to_bytes(tensors: Tensors, metadata: dict[str, str] | None = None) -> bytes:
    return safetensors.torch.save(snapshot(tensors), metadata)


def from_bytes(content: bytes) -> Tensors:
    """In order of name. The library's order is random, and would reach sums over tensors."""
    return dict(sorted(safetensors.torch.load(content).items()))


def check_tensors(tensors: Tensors, shapes: Shapes, *, masked: bool = False) -> None:
    """Raise ValueError unless `tensors` are finite float32 with exactly these names and shapes.

    `masked` ones are any int64.
    """
    dtype = torch.int64 if masked else torch.float32
    if missing := sorted(shapes.keys() - tensors.keys()):
        raise ValueError(f"it lacks the tensors {', '.join(missing)}")
    if extra := tensors.keys() - shapes.keys():
        raise ValueError(f"it holds {len(extra)} tensor(s) that were not asked for")
    for name, shape in shapes.items():
        if not isinstance(tensor := tensors[name], Tensor):
            raise ValueError(f"{name} is {type(tensor).__name__} in place of a tensor")
        if tuple(tensor.shape) != shape:
            raise ValueError(f"{name} has shape {tuple(tensor.shape)} in place of {shape}")
        if tensor.dtype != dtype:
            raise ValueError(f"{name} is {tensor.dtype} in place of {dtype}")
        if not tensor.isfinite().all():
            raise ValueError(f"{name} holds values that are not finite")
        if not masked and (tensor.abs() > _LARGEST_VALUE).any():
            raise ValueError(f"{name} holds absurdly large values")
