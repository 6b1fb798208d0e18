"""MetaImage volumes: .mha, or .mhd with its .raw or .zraw.

ITK's own reader is not used, as it answers a damaged compressed file with wrong voxels.
"""

import math
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedsim.errors import InputError
from sites.imaging.formats import text_header
from sites.imaging.itk.stored import Stored, admitted_shape, to_affine, voxel_file
from sites.imaging.volumes import LPS

_WHOLE = {"CHAR": 1, "SHORT": 2, "INT": 4, "LONG": 4, "LONG_LONG": 8}
_TYPES = {
    "MET_FLOAT": "f4",
    "MET_DOUBLE": "f8",
    **{f"MET_{name}": f"i{size}" for name, size in _WHOLE.items()},
    **{f"MET_U{name}": f"u{size}" for name, size in _WHOLE.items()},
}


def read_metaimage(path: Path) -> Stored:
    text = text_header(path)
    pairs = (line.partition("=") for line in text.lines)
    header = {key.strip(): value.strip() for key, _, value in pairs}
    kind = _TYPES.get(header["ElementType"].removesuffix("_ARRAY"))
    if kind is None or not _is_on(header, "BinaryData", default="True"):
        raise InputError(f"{path} holds no binary numbers. Save it again from ITK or 3D Slicer.")
    is_big_endian = any(_is_on(header, f"{key}ByteOrderMSB") for key in ("BinaryData", "Element"))
    dtype = np.dtype(kind).newbyteorder(">" if is_big_endian else "<")
    sizes = [int(side) for side in header["DimSize"].split()]
    channels = int(header.get("ElementNumberOfChannels", 1))
    shape = admitted_shape(path, sizes[:3], channels * math.prod(sizes[3:]))

    matrix = _numbers(header, "TransformMatrix", "Rotation", "Orientation")
    spacing = _numbers(header, "ElementSpacing", "ElementSize")
    origin = _numbers(header, "Offset", "Position", "Origin")
    steps = np.eye(len(sizes)) if matrix is None else matrix.reshape(len(sizes), len(sizes))
    steps = steps if spacing is None else steps * spacing[:, None]
    affine = to_affine(path, steps, np.zeros(3) if origin is None else origin, LPS)

    content = _content(*voxel_file(path, text), header, math.prod(shape) * dtype.itemsize)
    voxels = np.frombuffer(content, dtype).reshape((channels, *shape[:3], -1), order="F")
    voxels = np.moveaxis(voxels, 0, 3).reshape(shape, order="F")
    return Stored(path, "MetaImage", voxels, affine, is_oriented=matrix is not None)


def _content(source: Path, start: int, header: Mapping[str, str], length: int) -> bytes:
    skip = int(header.get("HeaderSize", 0))
    with source.open("rb") as file:
        # A size of -1 says that the voxels end the file.
        file.seek(max(source.stat().st_size - length, start) if skip < 0 else skip or start)
        if _is_on(header, "CompressedData"):
            stream = zlib.decompressobj(zlib.MAX_WBITS | 32)
            content = stream.decompress(file.read(), length + 1)
            content = content if stream.eof else b""  # The checksum comes last.
        else:
            content = file.read(length + 1)
    if len(content) != length:
        raise InputError(
            f"{source} is cut short, or is not the size that its header gives. Copy it again, or "
            "leave it out."
        )
    return content


def _is_on(header: Mapping[str, str], key: str, default: str = "False") -> bool:
    return header.get(key, default).startswith(("T", "t", "1"))


def _numbers(header: Mapping[str, str], *synonyms: str) -> NDArray[np.float64] | None:
    given = [header[key] for key in synonyms if key in header]
    return np.array(given[0].split(), np.float64) if given else None
