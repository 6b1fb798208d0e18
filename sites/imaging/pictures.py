"""Ordinary pictures, read with Pillow."""

import ctypes
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, TiffImagePlugin

from fedsim.errors import InputError
from sites.imaging.limits import MAX_PIXELS, check_size
from sites.imaging.memory import make_room
from sites.imaging.scan import Scan
from sites.imaging.volumes import zero_undefined

_WHITE_IS_ZERO = 0

# Pillow knows 16-bit WhiteIsZero in little-endian order only.
TiffImagePlugin.OPEN_INFO.setdefault((b"MM", 0, (1,), 1, (16,), ()), ("I;16B", "I;16B"))
# libtiff prints each error as well as reporting it, and Pillow has no switch for that.
with suppress(OSError, AttributeError):
    ctypes.CDLL(Image.core.__file__).TIFFSetErrorHandler(None)  # type: ignore[attr-defined]


def read_picture(path: Path, format: str) -> Scan:
    try:
        # Given a name, Pillow maps a plain TIFF into memory and scrambles it if it is turned.
        with path.open("rb") as file, Image.open(file, formats=[format]) as stored:
            pages = _pages(path, stored) if format == "TIFF" else [0]
            stored.seek(pages[0])
            channels = 1 if _is_grey(stored) else 3
            check_size(path, stored.height, stored.width, len(pages), channels)
            deep = _is_deep(stored)
            narrowed = not deep and any(";16" in str(tile.args) for tile in stored.tile)
            white_is_zero = getattr(stored, "tag_v2", {}).get(262) == _WHITE_IS_ZERO
            mirror = (65535.0 if deep else 255.0) if white_is_zero and stored.mode != "F" else None
            make_room(path, stored.height * stored.width * len(pages) * channels)
            frames = []
            for page in pages:
                stored.seek(page)
                frames.append(_displayed(stored))
    except Image.DecompressionBombError as error:
        raise InputError(
            f"{path} is too large: the limit is {MAX_PIXELS:,} pixels in a frame. "
            "Crop or downsample it, or leave it out."
        ) from error
    pixels = np.stack(frames) if len(frames) > 1 else frames[0][None]
    padding, notes = zero_undefined(pixels, "pixels") if deep else (None, [])
    if narrowed and format != "BMP":
        notes.append("Its 16 bits a channel were reduced to the highest 8.")
    if len(frames) > 1:
        notes.append(f"Its {len(frames)} pages were read as frames, not as a volume.")
    return Scan(
        pixels=pixels,
        padding=padding,
        mirror=mirror,
        display_range=None if deep else (0, 255),
        format=format,
        notes=tuple(notes),
    )


def _pages(path: Path, tiff: Image.Image) -> list[int]:
    """The pages that are pictures in their own right, and not previews of another."""
    pages, kinds = [], set()
    page = 0
    while True:
        if not tiff.getexif().get(ExifTags.Base.NewSubfileType, 0) & 1:
            pages.append(page)
            kinds.add((tiff.size, tiff.mode))
        page += 1
        check_size(path, tiff.height, tiff.width, page)
        try:
            tiff.seek(page)
        except EOFError:
            break
    if len(kinds) > 1:
        raise InputError(
            f"{path} has {len(pages)} pages that differ in size or colour. "
            "Save the wanted page as a file of its own."
        )
    return pages or [0]


def _is_deep(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def _is_grey(image: Image.Image) -> bool:
    return _is_deep(image) or image.mode in ("1", "L", "LA")


def _displayed(stored: Image.Image) -> NDArray[np.float32]:
    """Rows x columns x channels."""
    image = ImageOps.exif_transpose(stored)
    if _is_deep(image):
        # Converting 16 bits to RGB would clip at 255.
        pixels = np.array(image, dtype=np.float32)
        tags = getattr(stored, "tag_v2", {})
        # Pillow inverts only up to 8 bits.
        if tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO:
            pixels = (np.nanmax(pixels) if image.mode == "F" else 2**16 - 1) - pixels
        return pixels[:, :, None]
    grey = _is_grey(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
    return np.atleast_3d(np.asarray(image.convert("L" if grey else "RGB"), dtype=np.float32))
