"""What all messages are made of, and how large one may be."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

Name = Annotated[str, Field(min_length=1, max_length=200, pattern=r"^[^\x00-\x1f\x7f]+$")]
RunId = Annotated[str, Field(pattern=r"^[0-9a-z-]{1,64}$")]
Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
Count = Annotated[int, Field(ge=0, lt=2**31)]
Ordinal = Annotated[int, Field(ge=1)]
SplitName = Literal["train", "validation", "test"]

SOLE_STRUCTURE = "foreground"
"""What a site calls its structure, if its masks hold only one and nobody has named it."""
BINS = 512
"""Of a probability, in a histogram."""
UNLISTED = "unlisted"
"""Why cases are left out whose class is not on a run's public list."""
WORDS = "secure.words"
"""The one tensor of a reply that is a part of a secure sum."""


def moment_shapes(groups: int, features: int, prefix: str = "") -> dict[str, tuple[int, ...]]:
    """Of moments in a reply. A scatter matrix is symmetric, so only one triangle is sent."""
    triangle = features * (features + 1) // 2
    return {f"{prefix}means": (groups, features), f"{prefix}scatter": (triangle,)}


class Header(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


MAX_HEADER_BYTES = 8 * 2**20
MAX_MESSAGE_BYTES = 2**30
"""Header and tensors together."""


def checked_size(header: str, tensor_bytes: int) -> int:
    """A message's size in bytes. Raises ValueError for one that is too large to be opened."""
    header_bytes = len(header.encode())
    if header_bytes > MAX_HEADER_BYTES:
        raise ValueError(f"its header has {header_bytes} bytes, over {MAX_HEADER_BYTES}")
    if (size := header_bytes + tensor_bytes) > MAX_MESSAGE_BYTES:
        raise ValueError(f"it has {size} bytes, over {MAX_MESSAGE_BYTES}")
    return size
