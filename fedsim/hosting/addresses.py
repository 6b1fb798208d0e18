"""Where a server is found: HOST:PORT, or on this machine, past any proxy."""

import os
import re
from typing import Annotated

from pydantic import AfterValidator

_ADDRESS = re.compile(r"(?:([A-Za-z0-9_.-]+)|\[([0-9A-Fa-f:]+)\]):([0-9]{1,5})")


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

LOOPBACK = "127.0.0.1"


def bypass_proxy_on_loopback() -> None:
    """HTTPS_PROXY is for the way out. Flower's programs would also use it to reach each other."""
    given = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    hosts = f"{given},{LOOPBACK}" if given else LOOPBACK
    os.environ.update(no_proxy=given if given == "*" else hosts)
