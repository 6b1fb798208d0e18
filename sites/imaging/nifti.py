"""NIfTI-1, NIfTI-2 and Analyze volumes, read with nibabel."""

import gzip
import math
from io import BufferedIOBase
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedsim.errors import InputError
from sites.imaging.formats import GZIP, scan_files
from sites.imaging.guard import load
from sites.imaging.limits import check_size, make_room
from sites.imaging.scan import Scan, Unfit
from sites.imaging.volumes import choose_volume, nearest_axes, to_ras, zero_undefined

_BEST_GZIP_RATIO = 1032
_QUATERNION_ROUNDING = 1e-3
_METRE, _MICRON = 1, 3
_MILLIMETRES = {_METRE: 1000.0, _MICRON: 0.001}
_NO_ORIENTATION = Unfit(
    "The file states no orientation, so left and right may be swapped. "
    "Convert it from the original again, or save it as NIfTI with its true qform or sform."
)


def read_nifti(path: Path, volume: int | None) -> Scan:
    load("nibabel")
    from nibabel.arrayproxy import ArrayProxy

    files = scan_files(path)
    # The name's case must not decide which half of a pair is the header.
    files.sort(key=lambda file: ".img" in file.name.lower()[-7:])
    header = _read_header(files[0])
    single = "magic" in header and header["magic"].item().startswith(b"n+")
    if not single and len(files) == 1:
        raise InputError(
            f"{path} is half of a .hdr/.img pair. Put the .img file of the same name beside it."
        )
    dtype = header.get_data_dtype()
    if dtype.kind not in "iuf":
        raise InputError(
            f"{path} holds colour or complex voxels. Save it with one real value a voxel."
        )
    shape = (*map(int, header.get_data_shape()), 1, 1, 1)
    shape = (*shape[:2], *(side or 1 for side in shape[2:]))  # Some write 0 for an unused axis.
    if shape[:3] == (1, 1, 1):
        raise InputError(f"{path} is not a volume: it has no extent in space. Leave it out.")
    check_size(path, *shape[:3])
    if min(shape) < 1:
        raise ValueError("its header gives a negative size")
    count = math.prod(shape[3:])
    index = choose_volume(path, count, volume)
    affine, notes = _affine(path, header, is_flat=shape[2] == 1)

    # Some writers leave the offset at 0, though the voxels follow the header.
    start = header.get_data_offset() or (header.single_vox_offset if single else 0)
    length = math.prod(shape[:3]) * dtype.itemsize
    start += index * length
    source = files[0] if single else files[1]
    # nibabel sets memory aside before it finds that the file is short.
    if start + length > source.stat().st_size * (_BEST_GZIP_RATIO if _is_packed(source) else 1):
        raise InputError(f"{source} is cut short. Copy it again, or leave it out.")
    make_room(path, math.prod(shape[:3]))
    if "scl_inter" in header:
        header["scl_inter"] = np.nan_to_num(header["scl_inter"])
    slope, intercept = header.get_slope_inter()
    slope, intercept = float(slope or 1), float(intercept or 0)
    with _open(source) as file:
        layout = (shape[:3], dtype, start, slope, intercept)
        voxels = np.array(ArrayProxy(file, layout, mmap=False), dtype=np.float32)
        # gzip compares its checksum only on reaching the end.
        if index == count - 1:
            file.read(2**20)
    padding, undefined = zero_undefined(voxels, "voxels")
    stored = Scan(
        pixels=voxels,
        affine=affine,
        volumes=count,
        padding=padding,
        step=abs(slope),
        is_8_bit=dtype == np.uint8 and (slope, intercept) == (1, 0),
        format="NIfTI",
        notes=(*notes, *undefined),
    )
    return to_ras(stored, affine[:3, :3])


def _is_packed(path: Path) -> bool:
    """nibabel goes by the name, which is wrong once a browser has unpacked a download."""
    with path.open("rb") as file:
        return file.read(len(GZIP)) == GZIP


def _open(path: Path) -> BufferedIOBase:
    return gzip.open(path) if _is_packed(path) else path.open("rb")


def _read_header(path: Path) -> Any:
    from nibabel.nifti1 import Nifti1Header
    from nibabel.nifti2 import Nifti2Header
    from nibabel.spm2analyze import Spm2AnalyzeHeader

    with _open(path) as file:
        head = file.read(540)
    if head[4:7] in (b"n+2", b"ni2"):
        return Nifti2Header(head)
    if head[344:347] in (b"n+1", b"ni1"):
        return Nifti1Header(head[:348])
    return Spm2AnalyzeHeader(head[:348])


def _affine(path: Path, header: Any, *, is_flat: bool) -> tuple[NDArray[np.float64], list[str]]:
    """From stored indices to RAS millimetres; and notes."""
    stated, unit = [], np.ones((4, 1))
    if "sform_code" in header:
        unit[:3] *= _MILLIMETRES.get(int(header["xyzt_units"]) % 8, 1.0)
        if header["sform_code"]:
            stated.append(header.get_sform())
        if header["qform_code"]:
            stated.append(_qform(header))
    for form in stated:
        if is_flat and not form[:3, 2].any():  # A picture has no thickness.
            form[:3, 2] = np.cross(form[:3, 0], form[:3, 1])
    usable = [f for f in stated if np.isfinite(f[:3, :3]).all() and np.linalg.det(f[:3, :3]) != 0]
    if stated and not usable:
        raise InputError(
            f"{path} is damaged: its qform or sform gives no orientation. "
            "Convert it from the original again."
        )
    if not usable:
        return unit * header.get_base_affine(), [_NO_ORIENTATION]
    # With one form, these are the same and agree.
    sform, qform = usable[0][:3, :3], usable[-1][:3, :3]
    lengths = np.linalg.norm([sform, qform], axis=1)
    cosines = (sform * qform).sum(axis=0) / lengths.prod(axis=0)
    # Near 45 degrees, two forms that nearly coincide can still round to different axes.
    if cosines.min() < 0.95 and not np.array_equal(nearest_axes(sform), nearest_axes(qform)):
        raise InputError(
            f"{path} has a qform and an sform that disagree about its orientation. "
            "Convert it from the original again, or set the wrong one's code to 0."
        )
    agree = np.allclose(sform, qform, rtol=0, atol=0.01 * lengths[0])
    notes = [] if agree else ["The qform and the sform differ. The sform was used."]
    return unit * usable[0], notes


def _qform(header: Any) -> Any:
    try:
        return header.get_qform()
    except ValueError:
        # A half turn written with few decimals is slightly too long for a rotation.
        header.quaternion_threshold = _QUATERNION_ROUNDING
        return header.get_qform()
