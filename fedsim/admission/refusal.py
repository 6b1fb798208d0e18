"""Why a federation cannot run."""

from collections.abc import Mapping
from typing import NamedTuple

from fedsim.protocol import Holdings

Sites = Mapping[str, Holdings]


class Refusal(NamedTuple):
    kind: str
    text: str
    sites: tuple[str, ...] = ()
    """Those that it concerns, unless that is all of them."""
