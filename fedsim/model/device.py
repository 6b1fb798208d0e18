"""Choose where tensors live, and get them there."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from fedsim.config import Precision
from fedsim.errors import InputError


def choose_device(name: str) -> torch.device:
    """The device called `name`; `auto` takes CUDA, else MPS, else the CPU."""
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    present = ["cuda", *gpus] if gpus else []
    if torch.backends.mps.is_available():
        present.append("mps")
    present.append("cpu")
    if name == "auto":
        return torch.device(present[0])
    if name not in present:
        raise InputError(
            f"There is no device '{name}' here. Give --device one of: auto, {', '.join(present)}."
        )
    return torch.device(name)


def uses_bfloat16(precision: Precision, device: torch.device) -> bool:
    """`auto` takes it on CUDA cards that have it in hardware."""
    if precision == "auto":
        return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8
    return precision == "bfloat16"


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """From pinned memory a CUDA card fetches it by itself, while the CPU goes on."""
    if device.type == "cuda" and tensor.device.type == "cpu":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


@contextmanager
def memory_errors() -> Iterator[None]:
    """Raise MemoryError for torch's, which have a class on CUDA and only words elsewhere."""
    try:
        yield
    except RuntimeError as error:
        words = ("out of memory", "allocate memory", "not enough memory")
        if isinstance(error, torch.OutOfMemoryError) or any(part in str(error) for part in words):
            raise MemoryError(str(error)) from error
        raise
