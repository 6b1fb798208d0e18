"""Choose where tensors live, and get them there."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import conv2d

from fedsim.cores import usable_cores
from fedsim.errors import InputError


def choose_device(name: str) -> torch.device:
    """The device called `name`; `auto` takes the first that works of CUDA, MPS and the CPU.

    torch is also held to the usable cores. By itself it would count those of a container's host.
    """
    if torch.get_num_threads() > usable_cores():
        torch.set_num_threads(usable_cores())
    if name == "cpu":
        return torch.device(name)
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    present = ["cuda", *gpus] if gpus else []
    if gpus:
        _use_built_kernels()
    if torch.backends.mps.is_available():
        present.append("mps")
    if name == "auto":
        for each in (each for each in present if each != "cuda:0"):  # That is "cuda" again.
            if (fault := _fault(each)) is None:
                return torch.device(each)
            logging.getLogger("fedsim").warning("%s It is passed over.", fault)
        return torch.device("cpu")
    if name not in present:
        choices = ", ".join(["auto", *present, "cpu"])
        raise InputError(f"There is no device '{name}' here. Give --device one of: {choices}.")
    if fault := _fault(name):
        raise InputError(
            f"{fault} Give --device cpu, or install a PyTorch that suits the card and its driver."
        )
    return torch.device(name)


@cache
def _use_built_kernels() -> None:
    """torch builds some CUDA kernels on first use, with a C compiler that a hospital may lack.

    One is Triton's for a batch of outer products, which the modulation's backward pass makes.
    """
    if overrides := getattr(torch.backends, "python_native", None):  # Older ones build nothing.
        overrides.disable_dispatch_keys("CUDA")


def choose_devices(names: str) -> list[str]:
    """Names for `choose_device`: those between commas, or for `auto` each card that works."""
    if names != "auto" or torch.cuda.device_count() < 2:
        listed = [name.strip() for name in names.split(",")]
        listed = ["cuda:0" if name == "cuda" and listed[1:] else name for name in listed]
        if listed[1:] and "auto" in listed:
            raise InputError("Give --device either auto, or a list such as cuda:0,cuda:1.")
        return [*dict.fromkeys(listed)]
    faults = {
        f"cuda:{index}": _fault(f"cuda:{index}") for index in range(torch.cuda.device_count())
    }
    for fault in filter(None, faults.values()):
        logging.getLogger("fedsim").warning("%s It is passed over.", fault)
    return [name for name, fault in faults.items() if fault is None] or ["cpu"]


def _fault(name: str) -> str | None:
    """torch counts a card whatever its driver and architecture. Only work shows that it works."""
    try:
        with warnings.catch_warnings(action="ignore"):
            ones = torch.ones(1, 1, 2, 2, device=name)
            if (total := conv2d(ones @ ones, ones).item()) != 8:
                raise ArithmeticError(f"it gave {total} in place of 8")
    except Exception as error:  # Of several classes, AssertionError among them.
        cause = " ".join(str(error).strip().partition("\n")[0].split())[:200].rstrip(".")
        return f"PyTorch cannot use the device '{name}' ({cause})."
    return None


def free_memory(device: torch.device) -> int | None:
    """Bytes that a GPU has left for this process. None for the CPU."""
    if device.type == "cuda":
        idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + idle
    if device.type == "mps":
        return max(0, torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory())
    return None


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
