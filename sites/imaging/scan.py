"""What every reader returns."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False, kw_only=True)
class Scan:
    pixels: NDArray[np.float32]
    """Frames x rows x columns x channels (1 or 3), as displayed; or for a volume x, y, z in RAS."""
    spacing: tuple[float, ...] | None = None
    """Millimetres along each spatial axis, where the file says."""
    display_range: tuple[float, float] | None = None
    """The values that show as black and as white, where the file says."""

    @property
    def is_volume(self) -> bool:
        return self.pixels.ndim == 3
