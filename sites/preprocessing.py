"""From a scan to the backbone's input."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedsim.config import ImageSettings, Settings
from fedsim.fingerprints import fingerprint
from sites.geometry import Geometry
from sites.imaging import Scan

# Raise this with any change to reading, preprocessing or `Frozen` that alters cached features.
_VERSION = 1

_SOFT_TISSUE = (40.0, 400.0)


def preprocessing_fingerprint(settings: Settings) -> str:
    image = settings.image.model_dump()
    if image["version"] == 1:  # Stored runs hold this fingerprint, from before these two settings.
        del image["version"], image["modality"]
    return fingerprint(_VERSION, image, settings.volume.model_dump())


def preprocess(scan: Scan, settings: Settings) -> Tensor:
    """Values from 0 to 1: RGB [3, rows, columns], or for a volume [1, slices, rows, columns]."""
    return Geometry.of(scan, settings).fit_pixels(displayed(scan, settings.image))


def displayed(scan: Scan, settings: ImageSettings) -> Tensor:
    """Values from 0 to 1 at the scan's own size: [channels, rows, columns] or [1, x, y, z]."""
    pixels = scan.pixels if scan.is_volume else one_frame(scan.pixels, settings)
    black, white = _black_and_white(scan, pixels, settings)
    scaled = torch.from_numpy(np.clip((pixels - black) / ((white - black) or 1), 0, 1)).float()
    return scaled[None] if scan.is_volume else scaled.permute(2, 0, 1)


def one_frame(frames: NDArray[np.float32], settings: ImageSettings) -> NDArray[np.float32]:
    """One image stands for a cine loop."""
    if settings.frame == "mean":
        return np.asarray(frames.mean(0))
    return np.asarray(frames[{"first": 0, "middle": len(frames) // 2, "last": -1}[settings.frame]])


def _black_and_white(
    scan: Scan, pixels: NDArray[np.float32], settings: ImageSettings
) -> tuple[float, float]:
    if scan.display_range is not None:
        return scan.display_range
    # NIfTI and TIFF do not say whether they hold Hounsfield units. A window given says so.
    if scan.modality == "CT" or (settings.window and not scan.modality):
        centre, width = settings.window or _SOFT_TISSUE
        return centre - width / 2, centre + width / 2
    black, white = map(float, np.percentile(pixels, settings.percentiles))
    # Where nearly all is background, the percentiles meet and would wipe out the rest.
    return (black, white) if black < white else (float(pixels.min()), float(pixels.max()))
