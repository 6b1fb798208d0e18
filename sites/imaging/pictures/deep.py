"""Pictures whose samples Pillow would cut to 8 bits, misread or refuse."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fedsim.errors import InputError
from sites.imaging.dicom.decoding import stream_size
from sites.imaging.dicom.values import bits_in_use
from sites.imaging.limits import check_size, make_room
from sites.imaging.scan import Scan
from sites.imaging.volumes import zero_undefined

if TYPE_CHECKING:
    from tifffile import TiffPage

_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB = 0, 1, 2
_ALPHA = 2


def read_deep_png(path: Path, orientation: int) -> Scan:
    """Its size has been held to the limits."""
    from imagecodecs import png_decode

    samples = upright(png_decode(path.read_bytes()), orientation)[None]
    channels = 1 if samples.shape[-1] < 3 else 3
    return _scan(samples, channels, has_alpha=samples.shape[-1] > channels)


def read_deep_jpeg(path: Path) -> Scan:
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
    return _scan(samples, min(3, samples.shape[-1]), has_alpha=False)


def read_deep_tiff(path: Path) -> Scan:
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
            raise unlike_pages(path, len(pages))
        first = pages[0]
        channels, extra = _channels(path, first), first.extrasamples[:1]
        check_size(path, first.imagelength, first.imagewidth, len(pages), first.samplesperpixel)
        make_room(path, first.size * len(pages))
        samples = np.stack([_samples(page) for page in pages])
        mirrored = first.tags.valueof("PhotometricInterpretation") == _WHITE_IS_ZERO
        depth = first.bitspersample if samples.dtype.kind == "u" else None
    scan = _scan(samples, channels, has_alpha=extra == (_ALPHA,))
    if not mirrored:
        return scan
    mirror = float(scan.pixels.max() if depth is None else 2**depth - 1)
    return replace(scan, pixels=np.subtract(mirror, scan.pixels, out=scan.pixels), mirror=mirror)


def upright(stored: NDArray[Any], orientation: int) -> NDArray[Any]:
    """A view of rows x columns x ..., turned as EXIF's and TIFF's orientation says."""
    flips = {2: (1,), 3: (0, 1), 4: (0,), 6: (1,), 7: (0, 1), 8: (0,)}.get(orientation, ())
    return np.flip(stored.swapaxes(0, 1) if orientation in range(5, 9) else stored, flips)


def unlike_pages(path: Path, count: int) -> InputError:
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
    return upright(by_pixel, page.tags.valueof("Orientation", 1))


def _scan(samples: NDArray[Any], channels: int, *, has_alpha: bool) -> Scan:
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
