"""What every reader returns."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray


class Unfit(str):
    """A note of something that no model should learn from or judge: the cause, then the remedy."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Scan:
    pixels: NDArray[np.float32]
    """Frames x rows x columns x channels (1 or 3), as displayed; or for a volume x, y, z in RAS."""
    spacing: tuple[float, ...] | None = None
    """Millimetres between rows and between columns, or along x, y and z, where the file says."""
    affine: NDArray[np.float64] | None = None
    """For volumes, also flat ones: from indices in the file's own order to RAS millimetres."""
    plane: NDArray[np.float64] | None = None
    """For a DICOM picture with a place: from column, row and millimetres off it to RAS."""
    frame_of_reference: str = ""
    """DICOM's UID for the coordinates of `affine` and `plane`."""
    sources: tuple[tuple[Path, int], ...] = ()
    """For DICOM: each frame's or slice's file and its place there, in `affine`'s order."""
    volumes: int = 1
    """How many the file or series holds, of which this is one."""
    display_range: tuple[float, float] | None = None
    """The values that show as black and as white, where the file fixes them."""
    own_window: tuple[float, float] | None = None
    """The centre and width that a DICOM file suggests, whether or not they were applied."""
    mirror: float | None = None
    """Where the file shows low values as white: `pixels` is this less its values."""
    padding: NDArray[np.bool_] | None = None
    """Where `pixels` holds no measurement: DICOM's padding, NaN and infinity."""
    step: float = 1.0
    """What one unit of a NIfTI's stored integers is worth."""
    is_8_bit: bool = False
    """Whether DICOM or a volume's file stores plain bytes, which are no Hounsfield units."""
    format: str = ""
    """PNG, JPEG, TIFF, BMP, DICOM, NIfTI, NRRD or MetaImage."""
    modality: str = ""
    """DICOM's code, such as CT, MR or US. Other formats have none."""
    scanner: str = ""
    """Manufacturer and model, where the file says."""
    notes: tuple[str, ...] = ()
    """What was left out, replaced or assumed. A note may name files, so it stays at the site."""

    @property
    def is_volume(self) -> bool:
        return self.pixels.ndim == 3

    @property
    def frames(self) -> int:
        """More than 1 in a cine loop."""
        return 1 if self.is_volume else len(self.pixels)

    @property
    def measured(self) -> NDArray[np.float32]:
        """`pixels` before any inversion for display."""
        return self.pixels if self.mirror is None else np.float32(self.mirror) - self.pixels
