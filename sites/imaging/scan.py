"""What every reader returns."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False, kw_only=True)
class Scan:
    pixels: NDArray[np.float32]
    """Frames x rows x columns x channels (1 or 3), as displayed; or for a volume x, y, z in RAS."""
    spacing: tuple[float, ...] | None = None
    """Millimetres between rows and between columns, or along x, y and z, where the file says."""
    affine: NDArray[np.float64] | None = None
    """For a volume: from indices in the file's own voxel order to RAS millimetres."""
    display_range: tuple[float, float] | None = None
    """The values that show as black and as white, where the file fixes them."""
    format: str = ""
    """PNG, JPEG, TIFF, BMP, DICOM or NIfTI."""
    modality: str = ""
    """DICOM's code, such as CT, MR or US. Other formats have none."""
    scanner: str = ""
    """Manufacturer and model, where the file says."""
    notes: tuple[str, ...] = ()
    """What was left out, replaced or assumed. A note may name files, so it stays at the site."""

    @property
    def is_volume(self) -> bool:
        return self.pixels.ndim == 3
