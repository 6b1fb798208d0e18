"""What the server kept of a run, as an audit is handed it."""

from dataclasses import dataclass
from typing import Any

from fedsim.methods.base import Contribution, Model
from fedsim.protocol import Description
from fedsim.settings.sections import Settings
from fedsim.tensors import Tensors


@dataclass(frozen=True)
class Stored:
    run: str
    parent: str | None
    settings: Settings
    deployed: bool
    joint: bool
    sites: dict[str, Description]
    contributions: dict[str, Contribution]
    """In the order in which the sites joined. In a joint run they all have the same tensors."""
    chosen: dict[int, dict[str, Any]]
    """The candidate of each stage."""
    alignments: dict[str, Tensors]
    """Each site's sums for CLIP, if the run has them."""
    model: Model

    @property
    def has_fingerprints(self) -> bool:
        return self.settings.privacy.sends_fingerprints
