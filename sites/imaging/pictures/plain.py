"""Ordinary pictures, read with Pillow."""

import ctypes
import struct
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, PngImagePlugin, TiffImagePlugin, UnidentifiedImageError

from fedsim.errors import InputError
from sites.imaging.limits import MAX_PIXELS, check_size, make_room
from sites.imaging.pictures.deep import (
    read_deep_jpeg,
    read_deep_png,
    read_deep_tiff,
    unlike_pages,
    upright,
)
from sites.imaging.scan import Scan
from sites.imaging.volumes import zero_undefined

_TAG = ExifTags.Base
_WHITE_IS_ZERO, _RGB = 0, 2
_STRIP_PIXELS = 2**20

# Pillow knows 16-bit WhiteIsZero in little-endian order only.
TiffImagePlugin.OPEN_INFO.setdefault((b"MM", 0, (1,), 1, (16,), ()), ("I;16B", "I;16B"))
# Editors pack more than the 1 MB that Pillow allows into a history or a colour profile.
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY
# libtiff prints each error as well as reporting it, and Pillow has no switch for that.
with suppress(OSError, AttributeError):
    ctypes.CDLL(Image.core.__file__).TIFFSetErrorHandler(None)  # type: ignore[attr-defined]


def read_picture(path: Path, format: str, version: int = 2) -> Scan:
    """Under `image.version` 1, a picture is whatever Pillow makes of it."""
    try:
        # Given a name, Pillow maps a plain TIFF into memory and scrambles it if it is turned.
        with path.open("rb") as file, Image.open(file, formats=[format]) as stored:
            if version > 1 and format == "TIFF" and not _suits_pillow(stored):
                scan = read_deep_tiff(path)
            else:
                scan = _read(path, stored, version)
    except UnidentifiedImageError as error:
        if format not in ("JPEG", "TIFF"):
            raise ValueError(f"its {format} header cannot be read") from error
        scan = read_deep_tiff(path) if format == "TIFF" else read_deep_jpeg(path)
    except Image.DecompressionBombError as error:
        raise InputError(
            f"{path} is too large: the limit is {MAX_PIXELS:,} pixels in a frame. "
            "Crop or downsample it, or leave it out."
        ) from error
    paged = [f"Its {scan.frames} pages were read as frames, not as a volume."] * (scan.frames > 1)
    return replace(scan, format=format, notes=(*scan.notes, *paged))


def _suits_pillow(tiff: Image.Image) -> bool:
    tags = tiff.getexif()
    if tags.get(_TAG.PhotometricInterpretation, 0) > _RGB:
        return True
    unsigned = np.max(tags.get(_TAG.SampleFormat, 1)) == 1
    shallow = np.max(tags.get(_TAG.BitsPerSample, 1)) <= 8
    if tags.get(_TAG.PlanarConfiguration, 1) != 1:
        return bool(unsigned and shallow and _TAG.ExtraSamples not in tags)
    return bool(unsigned and (shallow or tiff.mode.startswith("I;16")))


def _read(path: Path, stored: ImageFile.ImageFile, version: int) -> Scan:
    pages = _pages(path, stored) if stored.format == "TIFF" else [0]
    if stored.format == "PNG" and version > 1:
        pages = range(stored.info.get("default_image", 0), getattr(stored, "n_frames", 1))
    stored.seek(pages[0])
    deep, channels = _is_deep(stored), 1 if _is_grey(stored) else 3
    check_size(path, stored.height, stored.width, len(pages), channels)
    make_room(path, stored.height * stored.width * len(pages) * channels)
    narrowed = not deep and any(";16" in str(tile.args) for tile in stored.tile)
    if narrowed and stored.format == "PNG" and version > 1:
        return read_deep_png(path, _orientation(stored))
    inverted = getattr(stored, "tag_v2", {}).get(_TAG.PhotometricInterpretation) == _WHITE_IS_ZERO

    pixels = None
    for place, page in enumerate(pages):
        stored.seek(page)
        stored.load()  # This turns a TIFF, and clears its orientation.
        orientation = _orientation(stored)
        if pixels is None:
            size = stored.size if orientation in range(5, 9) else stored.size[::-1]
            pixels = np.empty((len(pages), *size, channels), np.float32)
        # Only the two quarter turns are not their own undoing.
        _copy(stored, upright(pixels[place], {6: 8, 8: 6}.get(orientation, orientation)))
    assert pixels is not None
    if not deep:
        return Scan(pixels=pixels, display_range=(0, 255), mirror=255 if inverted else None)
    if inverted:  # Pillow inverts only up to 8 bits.
        for frame in pixels:
            np.subtract(np.nanmax(frame) if stored.mode == "F" else 2**16 - 1, frame, out=frame)
    padding, notes = zero_undefined(pixels, "pixels")
    mirror = 2**16 - 1 if inverted else None
    return Scan(pixels=pixels, padding=padding, mirror=mirror, notes=tuple(notes))


def _pages(path: Path, tiff: Image.Image) -> Sequence[int]:
    """The pages that are pictures in their own right, and not previews of another."""
    pages, kinds = [], set()
    page = 0
    while True:
        if not tiff.getexif().get(_TAG.NewSubfileType, 0) & 1:
            pages.append(page)
            kinds.add((tiff.size, tiff.mode))
        page += 1
        check_size(path, tiff.height, tiff.width, page)
        try:
            tiff.seek(page)
        except EOFError:
            break
    if len(kinds) > 1:
        raise unlike_pages(path, len(pages))
    return pages or [0]


def _is_deep(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def _is_grey(image: Image.Image) -> bool:
    return _is_deep(image) or image.mode in ("1", "L", "LA", "La")


def _orientation(image: Image.Image) -> int:
    """Viewers show a picture whose EXIF is malformed as it is stored."""
    with suppress(SyntaxError, ValueError, struct.error):
        return int(image.getexif().get(_TAG.Orientation, 1))
    return 1


def _copy(image: Image.Image, target: NDArray[np.float32]) -> None:
    """As displayed, strip by strip, so that no further copy of a large picture is made."""
    mode = "L" if _is_grey(image) else "RGB"
    rows = max(1, _STRIP_PIXELS // image.width)
    for top in range(0, image.height, rows):
        strip = image.crop((0, top, image.width, min(top + rows, image.height)))
        if image.mode == "La":  # It lies over black already.
            strip = strip.getchannel(0)
        elif not _is_deep(image):  # Converting 16 bits would clip at 255.
            if image.has_transparency_data:
                black = Image.new("RGBA", strip.size, "black")
                strip = Image.alpha_composite(black, strip.convert("RGBA"))
            strip = strip.convert(mode)
        target[top : top + rows] = np.atleast_3d(np.asarray(strip))
