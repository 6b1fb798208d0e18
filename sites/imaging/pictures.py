"""Ordinary pictures, read with Pillow."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from fedsim.errors import InputError
from sites.imaging.scan import Scan

SUFFIXES = {".jpeg", ".jpg", ".png"}


def read_picture(path: Path) -> Scan:
    try:
        with Image.open(path, formats=["JPEG", "PNG"]) as stored:
            image = ImageOps.exif_transpose(stored)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(
            f"{path} is damaged, or is not a PNG or JPEG picture. Replace it, or leave it out."
        ) from error
    if image.mode.startswith("I"):
        # Converting 16 bits to RGB would clip at 255.
        return Scan(pixels=np.asarray(image, dtype=np.float32)[None, :, :, None])
    grey = image.mode in ("1", "L", "LA")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
    pixels = np.asarray(image.convert("L" if grey else "RGB"), dtype=np.float32)
    return Scan(pixels=np.atleast_3d(pixels)[None], display_range=(0, 255))
