"""A pydicom decoding plugin for lossy and lossless JPEG."""

from io import BytesIO
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from sites.imaging.gdcm_pool import decode_with_gdcm

if TYPE_CHECKING:
    from pydicom.pixels.decoders.base import DecodeRunner

_BASELINE = "1.2.840.10008.1.2.4.50"
_LOSSY = (_BASELINE, "1.2.840.10008.1.2.4.51")
_LOSSLESS = ("1.2.840.10008.1.2.4.57", "1.2.840.10008.1.2.4.70")


def is_available(uid: str) -> bool:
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
    return decode_with_gdcm(frame, runner.transfer_syntax, layout)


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
