"""Choose where tensors live."""

import torch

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
