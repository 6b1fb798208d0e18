"""From a scan to the backbone's input."""

import torch
from torch import Tensor

from fedsim.fingerprints import fingerprint
from fedsim.settings.sections import ImageSettings, Settings
from sites.cases.intensities import brightness
from sites.features.geometry import Geometry
from sites.imaging import Scan

# Raise this with any change to reading, preprocessing or `Frozen` that alters cached features.
_VERSION = 1


def preprocessing_fingerprint(settings: Settings) -> str:
    image = settings.image.model_dump()
    if (image["version"], image["modality"]) == (1, None):  # As stored runs hold it.
        del image["version"], image["modality"]
    return fingerprint(_VERSION, image, settings.volume.model_dump())


def preprocess(scan: Scan, settings: Settings) -> Tensor:
    """Values from 0 to 1: RGB [3, rows, columns], or for a volume [1, slices, rows, columns]."""
    return Geometry.of(scan, settings).fit_pixels(displayed(scan, settings.image))


def displayed(scan: Scan, settings: ImageSettings) -> Tensor:
    """Values from 0 to 1 at the scan's own size: [channels, rows, columns] or [1, x, y, z]."""
    scaled = torch.from_numpy(brightness(scan, settings)).float()
    return scaled[None] if scan.is_volume else scaled.permute(2, 0, 1)
