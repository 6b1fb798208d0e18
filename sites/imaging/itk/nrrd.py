"""NRRD volumes, read with pynrrd, and the named segments of 3D Slicer's .seg.nrrd."""

import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedsim.errors import InputError
from sites.imaging.formats import TextHeader, text_header
from sites.imaging.itk.stored import Stored, admitted_shape, to_affine, voxel_file
from sites.imaging.volumes import LPS

_Header = Mapping[str, Any]

_SIGNS = {"ras": (1.0, 1.0, 1.0), "las": (-1.0, 1.0, 1.0), "lps": LPS}
_MILLIMETRES = {"m": 1000.0, "cm": 10.0, "um": 0.001, "micron": 0.001, "microns": 0.001}
_SEGMENT = re.compile(r"Segment(\d+)_ID")


def read_nrrd(path: Path) -> Stored:
    import nrrd

    text = text_header(path)
    # pynrrd would open whatever file the header names, so that is done here.
    source, start = voxel_file(path, text)
    header = {k: v for k, v in _header(text).items() if k not in ("data file", "datafile")}
    if any(re.search("color|complex", kind, re.I) for kind in header.get("kinds", ())):
        raise InputError(
            f"{path} holds colour or complex voxels. Save it with one real value a voxel."
        )
    sizes, axes = header["sizes"].tolist(), _axes_in_space(header)
    others = [axis for axis in range(len(sizes)) if axis not in axes]
    shape = admitted_shape(path, [sizes[a] for a in axes], math.prod(sizes[a] for a in others))
    affine, is_oriented = _affine(path, header, axes)
    with source.open("rb") as file:
        file.seek(start)
        voxels = nrrd.read_data(header, file)
    voxels = voxels.transpose(*axes, *others).reshape(shape, order="F")
    return Stored(path, "NRRD", voxels, affine, is_oriented)


def has_segments(path: Path) -> bool:
    return any(map(_SEGMENT.fullmatch, _header(text_header(path))))


def segments(stored: Stored) -> Iterator[tuple[str, NDArray[np.bool_]]]:
    """Each one's name, and its voxels on the file's grid.

    Segments share a layer unless they overlap. Before Slicer 4.11, each had its own.
    """
    header, drawn = _header(text_header(stored.path)), np.zeros(stored.voxels.shape, bool)
    for number in (int(match[1]) for match in map(_SEGMENT.fullmatch, header) if match):
        layer = int(header.get(f"Segment{number}_Layer", number))
        values, own = stored.voxels[..., layer], header.get(f"Segment{number}_LabelValue")
        inside = values != 0 if own is None else values == int(own)
        drawn[..., layer] |= inside
        yield header.get(f"Segment{number}_Name") or str(number + 1), inside
    if stored.voxels[~drawn].any():
        raise InputError(
            f"{stored.path} holds values that its header gives to no segment. Save it again from "
            "3D Slicer, or as a plain label map."
        )


def _header(text: TextHeader) -> _Header:
    """From text, as pynrrd drops the letters outside ASCII where it decodes them itself."""
    import nrrd

    return dict(nrrd.read_header(text.lines))


def _axes_in_space(header: _Header) -> list[int]:
    if "space directions" in header:
        return [*map(int, np.flatnonzero(np.isfinite(header["space directions"]).all(1)))][:3]
    kinds = header.get("kinds", ["domain"] * header["dimension"])
    return [axis for axis, kind in enumerate(kinds) if kind in ("domain", "space", "???")][:3]


def _affine(path: Path, header: _Header, axes: list[int]) -> tuple[NDArray[np.float64], bool]:
    """And whether the file says how it lies in the patient. Else it is taken as ITK takes it."""
    words = header.get("space", "").lower().split("-")
    signs = _SIGNS.get(("".join(word[0] for word in words) if words[1:] else words[0])[:3])
    if "space directions" in header:
        steps = header["space directions"][axes]
    else:
        spacings = header.get("spacings", np.ones(header["dimension"]))[axes]
        steps, signs = np.diag(np.nan_to_num(spacings, nan=1.0)), None
    unit = _MILLIMETRES.get(header.get("space units", ["mm"])[0], 1.0)
    origin = header.get("space origin", np.zeros(3))
    return to_affine(path, steps, origin, unit * np.array(signs or LPS)), signs is not None
