"""From a scan to the backbone's input."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import interpolate, pad

from fedsim.config import ImageSettings, Settings, VolumeSettings
from fedsim.fingerprints import fingerprint
from sites.imaging import Scan

# Raise this with any change to reading, preprocessing or `Frozen` that alters cached features.
_VERSION = 1

_SOFT_TISSUE = (40.0, 400.0)


def preprocessing_fingerprint(settings: Settings) -> str:
    return fingerprint(_VERSION, settings.image.model_dump(), settings.volume.model_dump())


def preprocess(scan: Scan, settings: Settings) -> Tensor:
    """Values from 0 to 1: RGB [3, rows, columns], or for a volume [1, slices, rows, columns]."""
    pixels = scan.pixels if scan.is_volume else _frame(scan.pixels, settings.image)
    black, white = _black_and_white(scan, pixels, settings.image)
    scaled = torch.from_numpy(np.clip((pixels - black) / ((white - black) or 1), 0, 1)).float()
    if scan.is_volume:
        return _fit_volume(scaled, scan.spacing or (1, 1, 1), settings.volume)
    return _fit_image(scaled.permute(2, 0, 1), settings.image)


def _frame(frames: NDArray[np.float32], settings: ImageSettings) -> NDArray[np.float32]:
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


def _fit_image(image: Tensor, settings: ImageSettings) -> Tensor:
    if settings.fit != "stretch":
        side = (min if settings.fit == "crop" else max)(image.shape[1:])
        image = _centred(image, (side, side))
    size = (settings.size, settings.size)
    image = interpolate(image[None], size, mode="bicubic", antialias=True)[0]
    return image.clamp(0, 1).expand(3, -1, -1)


def _fit_volume(ras: Tensor, spacing: Sequence[float], settings: VolumeSettings) -> Tensor:
    if settings.field is not None:
        voxels = [
            max(1, round(mm / step)) for mm, step in zip(settings.field, spacing, strict=True)
        ]
        ras = _centred(ras, voxels)
    # Averaging where an axis shrinks keeps thin structures, which interpolation would skip.
    shrunk = [min(pair) for pair in zip(ras.shape, settings.size, strict=True)]
    volume = interpolate(ras[None, None], shrunk, mode="area")
    volume = interpolate(volume, settings.size, mode="trilinear")[0]
    # Axial slices as radiologists view them: the front on top, the patient's right on the left.
    return volume.permute(0, 3, 2, 1).flip(2, 3)


def _centred(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """The last axes cropped, or padded with black, to `shape`."""
    margins = []
    for old, new in zip(reversed(tensor.shape), reversed(shape), strict=False):
        before = (new - old) // 2
        margins += [before, new - old - before]
    return pad(tensor, margins)
