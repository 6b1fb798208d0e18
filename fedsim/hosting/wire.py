"""The line between the server and a site: its address, and the most that a message may weigh."""

import re
from typing import Annotated

from pydantic import AfterValidator

MAX_HEADER_BYTES = 8 * 2**20
MAX_MESSAGE_BYTES = 2**30
"""Header and tensors together."""

_ADDRESS = re.compile(r"(?:([A-Za-z0-9_.-]+)|\[([0-9A-Fa-f:]+)\]):([0-9]{1,5})")


def checked_size(header: str, tensor_bytes: int) -> int:
    """A message's size in bytes. Raises ValueError for one that is too large to be opened."""
    header_bytes = len(header.encode())
    if header_bytes > MAX_HEADER_BYTES:
        raise ValueError(f"its header has {header_bytes} bytes, over {MAX_HEADER_BYTES}")
    if (size := header_bytes + tensor_bytes) > MAX_MESSAGE_BYTES:
        raise ValueError(f"it has {size} bytes, over {MAX_MESSAGE_BYTES}")
    return size


def split_address(address: str) -> tuple[str, int]:
    """HOST:PORT, with an IPv6 host in brackets. Raises ValueError for anything else."""
    match = _ADDRESS.fullmatch(address)
    if not match or not 0 < int(match[3]) < 2**16:
        raise ValueError(f"'{address}' is not HOST:PORT, as in fedsim.example.org:8443")
    return match[1] or match[2], int(match[3])


def is_address(text: str) -> bool:
    return _ADDRESS.fullmatch(text) is not None


def _checked_address(address: str) -> str:
    split_address(address)
    return address


Address = Annotated[str, AfterValidator(_checked_address)]
