"""What may cross between the server and a site, whichever way it goes."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator

from fedsim.methods.registry import METHODS
from fedsim.methods.resolving import acting
from fedsim.settings.files import PATH_SETTINGS, flatten
from fedsim.settings.sections import BackboneSettings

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


def named_models(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The flat settings whose value could be a path to read, a download or code to run.

    A deployed site takes these only as labels, which it looks up in its own configuration.
    """
    named = {"backbone.name": BackboneSettings().name}
    named |= {key: settings[key] for key in PATH_SETTINGS if settings.get(key) is not None}
    if (method := settings.get("method")) is not None and method not in list(METHODS):
        named["method"] = method
    return named


def planned(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a deployment's or a kit's settings that act. A run may choose another method."""
    used = acting(settings)
    return {key: value for key, value in flatten(settings).items() if key in used}


def model_path(source: str, folder: Path) -> tuple[Path, str] | None:
    """The path that `source` names from `folder`, and what follows it, as in `file.py:Class`."""
    for start in filter(None, (source, source.rpartition(":")[0])):
        if (path := folder / Path(start).expanduser()).exists():
            return path.resolve(), source.removeprefix(start)
    return None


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
