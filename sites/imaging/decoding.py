"""The stored values of a DICOM file, whatever its compression."""

from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from fedsim.errors import InputError
from sites.imaging import jpeg_plugin
from sites.imaging.dicom_files import frame_count, numbers
from sites.imaging.limits import check_size

if TYPE_CHECKING:
    from pydicom import Dataset
    from pydicom.pixels.decoders.base import Decoder
    from pydicom.uid import UID

_PIXEL_KEYWORDS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")


def frame_shape(path: Path, header: "Dataset") -> tuple[int, int, int]:
    """Rows, columns and displayed channels, once the whole file is known to be within limits."""
    rows, columns, samples = (
        int((numbers(header, keyword) or (default,))[0])
        for keyword, default in (("Rows", 0), ("Columns", 0), ("SamplesPerPixel", 1))
    )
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
    # Files older than DICOM 3 leave these out.
    dataset.setdefault("SamplesPerPixel", 1)
    if dataset.SamplesPerPixel == 1:
        dataset.setdefault("PhotometricInterpretation", "MONOCHROME2")
    else:
        dataset.setdefault("PlanarConfiguration", 0)

    syntax = dataset.file_meta.TransferSyntaxUID
    try:
        decoder, plugin = _decoder(syntax)
    except NotImplementedError as error:
        raise InputError(
            f"{path} is compressed as '{syntax.name}', for which there is no decoder. "
            "Export it uncompressed, or as JPEG, JPEG-LS, JPEG 2000 or RLE."
        ) from error
    try:
        values, found = decoder.as_array(dataset, decoding_plugin=plugin)
    except RuntimeError as error:
        # The last line is the decoder's own; those before it are about pydicom's plugins.
        raise ValueError(str(error).rpartition("\n")[2].split(": ", 1)[-1]) from error
    colours = found["photometric_interpretation"]
    if dataset.SamplesPerPixel != 1 and colours not in ("RGB", "YBR_ICT", "YBR_RCT"):
        raise InputError(f"{path} has its colours as {colours}. Export it as RGB.")
    return values.reshape(-1, dataset.Rows, dataset.Columns, dataset.SamplesPerPixel)


@cache
def _decoder(syntax: "UID") -> tuple["Decoder", str]:
    """The plugin is named so that pixels do not depend on which other packages are installed."""
    from pydicom import uid
    from pydicom.pixels.decoders.base import Decoder, get_decoder

    if jpeg_plugin.is_available(syntax):
        decoder = Decoder(syntax)
        decoder.add_plugin("fedsim", (jpeg_plugin.__name__, "decode_frame"))
        return decoder, "fedsim"
    if syntax in uid.JPEGLSTransferSyntaxes:
        return get_decoder(syntax), "pyjpegls"
    if syntax in uid.JPEG2000TransferSyntaxes:
        return get_decoder(syntax), "pylibjpeg"
    return get_decoder(syntax), "pydicom" if syntax == uid.RLELossless else ""
