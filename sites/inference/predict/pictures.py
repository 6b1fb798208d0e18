"""Pictures of a scan for people: plain, under its attention, or under its mask.

A volume shows as its axial, coronal and sagittal planes through one point, side by side, with the
patient's right, or front, on the left. `step` shrinks a 2D picture to every so-many-th pixel.
"""

from colorsys import hsv_to_rgb
from io import BytesIO
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

from fedsim.settings.sections import Settings
from sites.features.preprocessing import displayed
from sites.imaging import Scan

Colours = NDArray[np.floating]
Value = TypeVar("Value", bound=np.generic)

# It brightens all the way, so it reads in grey and with any colour vision.
_HEAT = np.array([(0, 0, 4), (87, 16, 110), (188, 55, 84), (249, 142, 9), (252, 255, 164)]) / 255
_PLANE_HEIGHT = 320


def structure_colour(value: int) -> tuple[float, float, float]:
    """For a mask's value from 1. Steps of the golden angle keep neighbours apart."""
    return hsv_to_rgb((0.5 + 0.618 * (value - 1)) % 1, 0.9, 1)


def plain_picture(scan: Scan, settings: Settings, step: int = 1) -> Image.Image:
    return _joined(scan, _backdrop(scan, settings, _middle(scan), step))


def attention_picture(
    scan: Scan, settings: Settings, attention: NDArray[np.float32], step: int = 1
) -> Image.Image:
    """A volume is cut where the attention peaks."""
    point = tuple(map(int, np.unravel_index(attention.argmax(), attention.shape)))
    views, images = [], _backdrop(scan, settings, point, step)
    for image, heat in zip(images, _cut(attention, point, step), strict=True):
        steps = np.linspace(0, 1, len(_HEAT))
        colours = np.stack([np.interp(heat, steps, channel) for channel in _HEAT.T], axis=-1)
        views.append(_blend(image, colours, 0.7 * np.sqrt(heat)))
    return _joined(scan, views)


def mask_picture(
    scan: Scan, settings: Settings, mask: NDArray[np.uint8], step: int = 1
) -> Image.Image:
    """Each structure tinted and outlined. A volume is cut near the centre of what was found."""
    point = _middle(scan)
    if scan.is_volume and len(found := np.argwhere(mask)):
        point = tuple(found[np.square(found - found.mean(0)).sum(1).argmin()].tolist())
    palette = np.array([structure_colour(value) for value in range(int(mask.max()) + 1)])
    views, images = [], _backdrop(scan, settings, point, step)
    for image, values in zip(images, _cut(mask, point, step), strict=True):
        width = 3 + 2 * (max(values.shape) // 400)
        edge = ndimage.morphological_gradient(values, width) > 0
        views.append(_blend(image, palette[values], np.where(edge, 0.9, 0.25) * (values > 0)))
    return _joined(scan, views)


def png(picture: Image.Image) -> bytes:
    file = BytesIO()
    picture.save(file, "PNG")
    return file.getvalue()


def _middle(scan: Scan) -> tuple[int, ...]:
    return tuple(side // 2 for side in scan.pixels.shape)


def _backdrop(scan: Scan, settings: Settings, point: tuple[int, ...], step: int) -> list[Colours]:
    """Views [rows, columns, 1 or 3], from 0 to 1."""
    channels = displayed(scan, settings.image).numpy()
    views = zip(*(_cut(channel, point, step) for channel in channels), strict=True)
    return [np.stack(view, axis=-1) for view in views]


def _cut(values: NDArray[Value], point: tuple[int, ...], step: int) -> list[NDArray[Value]]:
    if values.ndim == 2:
        return [values[::step, ::step]]
    return [values.take(point[axis], axis).T[::-1, ::-1] for axis in (2, 1, 0)]


def _blend(image: Colours, colours: Colours, opacity: Colours) -> Colours:
    return image + opacity[..., None] * (colours - image)


def _joined(scan: Scan, views: list[Colours]) -> Image.Image:
    pictures = [
        Image.fromarray(np.rint(255 * view * np.ones(3)).astype(np.uint8)) for view in views
    ]
    if not scan.is_volume:
        return pictures[0]
    millimetres = np.multiply(scan.pixels.shape, scan.spacing or 1)
    x, y, z = (max(1, round(side)) for side in millimetres * _PLANE_HEIGHT / millimetres.max())
    canvas, left = Image.new("RGB", (2 * x + y, max(y, z))), 0
    for picture, size in zip(pictures, ((x, y), (x, z), (y, z)), strict=True):
        canvas.paste(picture.resize(size), (left, (canvas.height - size[1]) // 2))
        left += size[0]
    return canvas
