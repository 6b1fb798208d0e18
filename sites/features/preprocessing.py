"""From a scan to the backbone's input, and back to the scan's own pixels."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import interpolate, pad

from fedsim.fingerprints import fingerprint
from fedsim.settings.sections import ImageSettings, Settings
from sites.cases.intensities import brightness
from sites.cases.regions import Marked, grid, window
from sites.imaging import Scan


@dataclass(frozen=True)
class Geometry:
    """The scan's `shape` is cropped or padded to `box` about its centre, then resized to `size`.

    Each is rows and columns, or x, y and z in RAS.
    """

    shape: Sequence[int]
    box: Sequence[int]
    size: Sequence[int]
    trimmed: Sequence[tuple[int, int]] = ()
    """With a region: what is cut off before and after `shape` along each axis, first of all."""

    @classmethod
    def of(cls, scan: Scan, settings: Settings) -> Self:
        image, volume = settings.image, settings.volume
        shape: Sequence[int] = grid(scan)
        trimmed = []
        if isinstance(scan, Marked):
            kept = window(scan, settings.region.margin)
            trimmed = [
                (start, side - stop) for (start, stop), side in zip(kept, shape, strict=True)
            ]
            shape = [stop - start for start, stop in kept]
        if not scan.is_volume:
            box = {"stretch": shape, "crop": [min(shape)] * 2, "pad": [max(shape)] * 2}[image.fit]
            return cls(shape, box, (image.size, image.size), trimmed)
        box = shape
        if volume.field is not None:
            steps = zip(volume.field, scan.spacing or (1, 1, 1), strict=True)
            box = [max(1, round(millimetres / step)) for millimetres, step in steps]
        return cls(shape, box, volume.size, trimmed)

    def fit_pixels(self, pixels: Tensor) -> Tensor:
        """[channels, *shape] as RGB [3, rows, columns], or as [1, slices, rows, columns]."""
        for axis, (before, _) in enumerate(self.trimmed):
            pixels = pixels.narrow(1 + axis, before, self.shape[axis])
        boxed = _centred(pixels, self.box)[None]
        if len(self.size) == 2:
            image = interpolate(boxed, self.size, mode="bicubic", antialias=True)[0]
            return image.clamp(0, 1).expand(3, -1, -1)
        # Averaging where an axis shrinks keeps thin structures, which interpolation would skip.
        shrunk = [min(pair) for pair in zip(self.box, self.size, strict=True)]
        volume = interpolate(interpolate(boxed, shrunk, mode="area"), self.size, mode="trilinear")
        return _axial(volume[0])

    def fit_mask(self, mask: Tensor) -> Tensor:
        """Labels [*shape], as bytes that lie over what `fit_pixels` gives."""
        boxed = _centred(mask.to(torch.uint8), self.box)[None, None]
        fitted = interpolate(boxed, self.size, mode="nearest-exact")[0]
        return (fitted if len(self.size) == 2 else _axial(fitted))[0]

    def restore(self, field: Tensor) -> Tensor:
        """Values over the input, at any resolution, on the scan's grid; 0 where it was cropped."""
        if len(self.size) == 2:
            boxed = interpolate(field[None, None], self.box, mode="bilinear")
        else:
            ras = field.flip(1, 2).permute(2, 1, 0)
            boxed = interpolate(ras[None, None], self.box, mode="trilinear")
        own, around = _centred(boxed[0, 0], self.shape), [*chain(*reversed(self.trimmed))]
        return pad(own, around) if around else own

    def restore_mask(self, probabilities: Tensor) -> Tensor:
        """The likeliest channel at each of the scan's pixels, from [channels, *input].

        Channels go one by one, as a large volume times many structures would fill the memory.
        """
        best = self.restore(probabilities[0])
        mask = torch.zeros_like(best, dtype=torch.uint8)
        for channel in range(1, len(probabilities)):
            rival = self.restore(probabilities[channel])
            mask[rival > best] = channel
            best = best.maximum(rival)
        return mask


def _axial(ras: Tensor) -> Tensor:
    """Axial slices as radiologists view them: the front on top, the patient's right on the left."""
    return ras.permute(0, 3, 2, 1).flip(2, 3)


def _centred(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """The last axes cropped, or padded with 0, to `shape`. The way back undoes it."""
    margins = []
    for old, new in zip(reversed(tensor.shape), reversed(shape), strict=False):
        before = int((new - old) / 2)
        margins += [before, new - old - before]
    return pad(tensor, margins) if any(margins) else tensor


# Raise this with any change to reading, preprocessing or `Frozen` that alters cached features.
_VERSION = 1


def preprocessing_fingerprint(settings: Settings) -> str:
    image = settings.image.model_dump()
    if (image["version"], image["modality"]) == (1, None):  # As stored runs hold it.
        del image["version"], image["modality"]
    region = [settings.region.model_dump()] if settings.region.by else []
    return fingerprint(_VERSION, image, settings.volume.model_dump(), *region)


def preprocess(scan: Scan, settings: Settings) -> Tensor:
    """Values from 0 to 1: RGB [3, rows, columns], or for a volume [1, slices, rows, columns]."""
    return Geometry.of(scan, settings).fit_pixels(displayed(scan, settings.image))


def displayed(scan: Scan, settings: ImageSettings) -> Tensor:
    """Values from 0 to 1 at the scan's own size: [channels, rows, columns] or [1, x, y, z]."""
    scaled = torch.from_numpy(brightness(scan, settings)).float()
    return scaled[None] if scan.is_volume else scaled.permute(2, 0, 1)
