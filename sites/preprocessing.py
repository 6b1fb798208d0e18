"""From a scan to the backbone's input."""

import torch
from torch import Tensor
from torch.nn.functional import interpolate, pad

from fedsim.config import ImageSettings
from fedsim.fingerprints import fingerprint
from sites.imaging import Scan

# Raise this with any change to reading, preprocessing or `Frozen` that alters cached features.
_VERSION = 1


def preprocessing_fingerprint(settings: ImageSettings) -> str:
    return fingerprint(_VERSION, settings.model_dump())


def preprocess(scan: Scan, settings: ImageSettings) -> Tensor:
    """RGB [3, size, size] from 0 to 1."""
    image = torch.from_numpy(scan.pixels[0]).permute(2, 0, 1)
    black, white = scan.display_range or (float(image.min()), float(image.max()))
    image = _square((image - black) / ((white - black) or 1), settings)
    size = (settings.size, settings.size)
    image = interpolate(image[None], size, mode="bicubic", antialias=True)[0]
    return image.clamp(0, 1).expand(3, -1, -1)


def _square(image: Tensor, settings: ImageSettings) -> Tensor:
    if settings.fit == "stretch":
        return image
    _, rows, columns = image.shape
    side = min(rows, columns) if settings.fit == "crop" else max(rows, columns)
    left, top = (side - columns) // 2, (side - rows) // 2
    # Negative padding crops.
    return pad(image, (left, side - columns - left, top, side - rows - top))
