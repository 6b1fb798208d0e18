"""PNG, JPEG, TIFF and BMP.

Pillow reads them, except the deep ones, whose samples it would cut to 8 bits, misread or refuse.
"""

import ctypes
import struct
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, PngImagePlugin, TiffImagePlugin, UnidentifiedImageError
from PIL.ImageSequence import Iterator as PageIterator

from fedsim.errors import InputError
from sites.imaging.dicom.decoding import stream_size
from sites.imaging.dicom.values import bits_in_use
from sites.imaging.limits import MAX_PIXELS, check_size, make_room
from sites.imaging.scan import Scan
from sites.imaging.volumes import zero_undefined

if TYPE_CHECKING:
    from tifffile import TiffPage

_TAG = ExifTags.Base
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB = 0, 1, 2
_ALPHA = 2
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
                scan = _read_deep_tiff(path)
            else:
                scan = _read_with_pillow(path, stored, version)
    except UnidentifiedImageError as error:
        if format not in ("JPEG", "TIFF"):
            raise ValueError(f"its {format} header cannot be read") from error
        scan = _read_deep_tiff(path) if format == "TIFF" else _read_deep_jpeg(path)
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


def _read_with_pillow(path: Path, stored: ImageFile.ImageFile, version: int) -> Scan:
    pages = _pages(path, stored) if stored.format == "TIFF" else [0]
    if stored.format == "PNG" and version > 1:
        pages = range(stored.info.get("default_image", 0), getattr(stored, "n_frames", 1))
    stored.seek(pages[0])
    deep, channels = _is_deep(stored), 1 if _is_grey(stored) else 3
    check_size(path, stored.height, stored.width, len(pages), channels)
    make_room(path, stored.height * stored.width * len(pages) * channels)
    narrowed = not deep and any(";16" in str(tile.args) for tile in stored.tile)
    if narrowed and stored.format == "PNG" and version > 1:
        return _read_deep_png(path, _orientation(stored))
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
        _copy(stored, _upright(pixels[place], {6: 8, 8: 6}.get(orientation, orientation)))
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
    for page, _ in enumerate(PageIterator(tiff)):
        check_size(path, tiff.height, tiff.width, page + 1)
        if not tiff.getexif().get(_TAG.NewSubfileType, 0) & 1:
            pages.append(page)
            kinds.add((tiff.size, tiff.mode))
    if len(kinds) > 1:
        raise _unlike_pages(path, len(pages))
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


def _read_deep_png(path: Path, orientation: int) -> Scan:
    """Its size has been held to the limits."""
    from imagecodecs import png_decode

    samples = _upright(png_decode(path.read_bytes()), orientation)[None]
    channels = 1 if samples.shape[-1] < 3 else 3
    return _deep_scan(samples, channels, has_alpha=samples.shape[-1] > channels)


def _read_deep_jpeg(path: Path) -> Scan:
    from imagecodecs import jpeg8_decode

    stream = path.read_bytes()
    size = stream_size(stream)
    # The decoder would fill in what a file that is cut short lacks.
    if size is None or not stream.rstrip(b"\0").endswith(b"\xff\xd9"):
        raise ValueError("it has no JPEG header, or no end")
    check_size(path, *size)
    make_room(path, size[0] * size[1] * 3)
    samples = np.atleast_3d(jpeg8_decode(stream))[None]
    if samples.dtype != np.uint16:
        raise ValueError("its JPEG header cannot be read")
    return _deep_scan(samples, min(3, samples.shape[-1]), has_alpha=False)


def _read_deep_tiff(path: Path) -> Scan:
    from tifffile import TiffFile

    with TiffFile(path) as tiff:
        every = []
        for page in tiff.pages:
            every.append(page.aspage())
            check_size(path, every[-1].imagelength, every[-1].imagewidth, len(every))
        if not every:
            raise ValueError("it holds no picture")
        pages = [page for page in every if not page.is_reduced] or every[:1]
        if len({(page.shape, page.dtype) for page in pages}) > 1:
            raise _unlike_pages(path, len(pages))
        first = pages[0]
        channels, extra = _channels(path, first), first.extrasamples[:1]
        check_size(path, first.imagelength, first.imagewidth, len(pages), first.samplesperpixel)
        make_room(path, first.size * len(pages))
        samples = np.stack([_samples(page) for page in pages])
        mirrored = first.tags.valueof("PhotometricInterpretation") == _WHITE_IS_ZERO
        depth = first.bitspersample if samples.dtype.kind == "u" else None
    scan = _deep_scan(samples, channels, has_alpha=extra == (_ALPHA,))
    if not mirrored:
        return scan
    mirror = float(scan.pixels.max() if depth is None else 2**depth - 1)
    return replace(scan, pixels=np.subtract(mirror, scan.pixels, out=scan.pixels), mirror=mirror)


def _upright(stored: NDArray[Any], orientation: int) -> NDArray[Any]:
    """A view of rows x columns x ..., turned as EXIF's and TIFF's orientation says."""
    flips = {2: (1,), 3: (0, 1), 4: (0,), 6: (1,), 7: (0, 1), 8: (0,)}.get(orientation, ())
    return np.flip(stored.swapaxes(0, 1) if orientation in range(5, 9) else stored, flips)


def _unlike_pages(path: Path, count: int) -> InputError:
    return InputError(
        f"{path} has {count} pages that differ in size or colour. "
        "Save the wanted page as a file of its own."
    )


def _channels(path: Path, page: "TiffPage") -> int:
    """1 or 3. One more sample may follow, as transparency."""
    channels = {_WHITE_IS_ZERO: 1, _BLACK_IS_ZERO: 1, _RGB: 3}.get(page.photometric, 0)
    is_real = page.dtype is not None and page.dtype.kind in "biuf"
    if not (
        channels and is_real and page.imagedepth == 1 and page.samplesperpixel - channels in (0, 1)
    ):
        raise InputError(
            f"{path} is a TIFF whose values are neither grey nor RGB. Save it as one of those."
        )
    return channels


def _samples(page: "TiffPage") -> NDArray[Any]:
    """Rows x columns x samples."""
    planes, _, rows, columns, interleaved = page.shaped
    stored = page.asarray(maxworkers=1).reshape(planes, rows, columns, interleaved)
    by_pixel = np.moveaxis(stored, 0, 2).reshape(rows, columns, -1)
    return _upright(by_pixel, page.tags.valueof("Orientation", 1))


def _deep_scan(samples: NDArray[Any], channels: int, *, has_alpha: bool) -> Scan:
    """From frames x rows x columns x samples. Grey keeps its values, also if saved as colour."""
    colours = samples[..., :channels]
    if all(np.array_equal(colours[..., 0], colours[..., c]) for c in range(1, channels)):
        colours = colours[..., :1]
    pixels = colours.astype(np.float32, order="C")
    padding, notes = zero_undefined(pixels, "pixels")
    is_colour = pixels.shape[-1] == 3
    if is_colour:
        notes += _to_8_bits(pixels, is_float=samples.dtype.kind == "f")
    if has_alpha and (opaque := samples[..., -1].max()) > 0:
        pixels *= np.nan_to_num(samples[..., -1:] / np.float32(opaque))
    return Scan(
        pixels=pixels,
        padding=padding,
        display_range=(0, 255) if is_colour or samples.dtype == np.uint8 else None,
        notes=tuple(notes),
    )


def _to_8_bits(pixels: NDArray[np.float32], *, is_float: bool) -> list[str]:
    """In place."""
    brightest = pixels.max()
    if is_float and brightest < 2:  # Resampling overshoots 1 a little.
        pixels *= 255
        depth = 8
    else:
        depth = bits_in_use(brightest)
        np.floor_divide(pixels, np.float32(2 ** (depth - 8)), out=pixels)
    np.clip(pixels, 0, 255, out=pixels)
    return [f"Its {depth} bits a channel were reduced to the highest 8."] if depth > 8 else []
