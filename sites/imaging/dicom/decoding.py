"""The stored values of a DICOM file, whatever its compression."""

import struct
from functools import cache
from io import BytesIO
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fedsim.errors import InputError
from sites.imaging.dicom.files import frame_count, number
from sites.imaging.dicom.gdcm_pool import decode_with_gdcm
from sites.imaging.limits import check_size

if TYPE_CHECKING:
    from pydicom import Dataset
    from pydicom.pixels.decoders.base import Decoder, DecodeRunner
    from pydicom.uid import UID

_PIXEL_KEYWORDS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
_FRAME_MARKERS = (0xC0, 0xC1, 0xC2, 0xC3, 0xF7)
_BASELINE = "1.2.840.10008.1.2.4.50"
_LOSSY = (_BASELINE, "1.2.840.10008.1.2.4.51")
_LOSSLESS = ("1.2.840.10008.1.2.4.57", "1.2.840.10008.1.2.4.70")


def frame_shape(path: Path, header: "Dataset") -> tuple[int, int, int]:
    """Rows, columns and displayed channels, once the whole file is known to be within limits."""
    rows, columns = int(number(header, "Rows")), int(number(header, "Columns"))
    samples = int(number(header, "SamplesPerPixel", 1))
    channels = 3 if header.get("PhotometricInterpretation") == "PALETTE COLOR" else samples
    check_size(path, rows, columns, frame_count(header), channels)
    return rows, columns, channels


def decode(path: Path, dataset: "Dataset") -> NDArray[Any]:
    """Frames x rows x columns x samples. Three samples are red, green and blue."""
    if not any(dataset.get(keyword) for keyword in _PIXEL_KEYWORDS):
        raise InputError(
            f"{path} has no pixel data: it is cut short, or was exported without its image. "
            "Export it again, or leave it out."
        )
    dataset.NumberOfFrames = frame_count(dataset)
    # Files older than DICOM 3 leave these out, and anonymisers empty them.
    dataset.SamplesPerPixel = dataset.get("SamplesPerPixel") or 1
    if "PixelData" in dataset:
        dataset.BitsStored = dataset.get("BitsStored") or dataset.get("BitsAllocated")
    if dataset.SamplesPerPixel != 1:
        dataset.PlanarConfiguration = dataset.get("PlanarConfiguration") or 0
    elif not dataset.get("PhotometricInterpretation"):
        dataset.PhotometricInterpretation = "MONOCHROME2"

    syntax = dataset.file_meta.TransferSyntaxUID
    try:
        decoder, plugin = _decoder(syntax)
    except NotImplementedError as error:
        raise InputError(
            f"{path} is compressed as '{syntax.name}', for which there is no decoder. "
            "Export it uncompressed, or as JPEG, JPEG-LS, JPEG 2000 or RLE."
        ) from error
    if syntax.is_encapsulated and plugin != "pydicom":
        _check_stream_sizes(dataset)
    try:
        values, found = decoder.as_array(dataset, decoding_plugin=plugin)
    except RuntimeError as error:
        # The last line is the decoder's own; those before it are about pydicom's plugins.
        raise ValueError(str(error).rpartition("\n")[2].split(": ", 1)[-1]) from error
    colours = found["photometric_interpretation"]
    if dataset.SamplesPerPixel != 1 and colours not in ("RGB", "YBR_ICT", "YBR_RCT"):
        raise InputError(f"{path} has its colours as {colours}. Export it as RGB.")
    return values.reshape(-1, dataset.Rows, dataset.Columns, dataset.SamplesPerPixel)


def _check_stream_sizes(dataset: "Dataset") -> None:
    """Decoders go by the size inside each stream, which has not been held to the limits."""
    from pydicom.encaps import generate_frames

    for stream in generate_frames(dataset.PixelData, number_of_frames=dataset.NumberOfFrames):
        if stream_size(stream) not in (None, (dataset.Rows, dataset.Columns)):
            raise ValueError("a compressed frame is not the size that the header gives")


def stream_size(stream: bytes) -> tuple[int, ...] | None:
    """Rows and columns of a JPEG, JPEG-LS or JPEG 2000 stream; None if they are not found."""
    if stream.startswith(b"\xff\xd8"):
        at = 2
        while len(stream) > at + 9 and stream[at] == 0xFF:
            if stream[at + 1] in _FRAME_MARKERS:
                return struct.unpack_from(">HH", stream, at + 5)
            at += 2 + int.from_bytes(stream[at + 2 : at + 4])
    elif (at := stream.find(b"\xff\x4f\xff\x51")) >= 0:
        right, bottom, left, top = struct.unpack_from(">4I", stream, at + 8)
        return bottom - top, right - left
    return None


@cache
def _decoder(syntax: "UID") -> tuple["Decoder", str]:
    """The plugin is named so that pixels do not depend on which other packages are installed."""
    from pydicom import uid
    from pydicom.pixels.decoders.base import Decoder, get_decoder

    if is_available(syntax):
        decoder = Decoder(syntax)
        decoder.add_plugin("fedsim", (__name__, "decode_frame"))
        return decoder, "fedsim"
    if syntax in uid.JPEGLSTransferSyntaxes:
        return get_decoder(syntax), "pyjpegls"
    if syntax in uid.JPEG2000TransferSyntaxes:
        return get_decoder(syntax), "pylibjpeg"
    return get_decoder(syntax), "pydicom" if syntax == uid.RLELossless else ""


def is_available(uid: str) -> bool:
    """With `decode_frame`, this makes the module a plugin of pydicom's, for JPEG."""
    return uid in _LOSSY + _LOSSLESS


def decode_frame(frame: bytes, runner: "DecodeRunner") -> bytes:
    # Both decoders return samples pixel by pixel, whatever the header says.
    runner.set_option("planar_configuration", 0)
    if runner.transfer_syntax == _BASELINE and runner.bits_allocated == 16:
        return np.frombuffer(_decode_with_pillow(frame, runner), np.uint8).astype("<u2").tobytes()
    if runner.transfer_syntax in _LOSSY and runner.bits_allocated == 8:
        return _decode_with_pillow(frame, runner)
    layout = (
        runner.columns,
        runner.rows,
        runner.samples_per_pixel,
        runner.bits_allocated,
        runner.bits_stored,
        runner.pixel_representation,
    )
    # As a UID, the syntax would make the child import pydicom.
    return decode_with_gdcm(frame, str(runner.transfer_syntax), layout)


def _decode_with_pillow(frame: bytes, runner: "DecodeRunner") -> bytes:
    with Image.open(BytesIO(frame), formats=["JPEG"]) as image:
        if image.mode == "RGB":
            transform = image.info.get("adobe_transform")
            components = bytes(layer[0] for layer in getattr(image, "layer", ()))
            if transform or "jfif" in image.info or components == b"RGB":
                # The stream names its own colour space, so Pillow converts and pydicom must not.
                runner.set_option("photometric_interpretation", "RGB")
            elif transform is None:
                # Pillow would guess. This keeps the samples as stored, for the header to decide.
                image.draft("YCbCr", image.size)
        return image.tobytes()
