"""Limits, damage, silence and imports."""

import struct
import threading
import tracemalloc
import warnings
import zlib

import nibabel as nib
import numpy as np
import pytest
from PIL import Image
from pydicom import uid

from fedsim.errors import InputError
from sites.imaging import read_scan
from sites.imaging.guard import reading
from tests.helpers import ROOT, start_python
from tests.sites.imaging.builders import PHANTOM, RAMP, enhanced, image, save, save_all, slices


@pytest.mark.parametrize("side", [13_000, 60_000])
def test_a_picture_is_too_large_by_its_header(tmp_path, side):
    Image.new("L", (1, 1)).save(path := tmp_path / "a.png")
    png = bytearray(path.read_bytes())
    png[16:24] = struct.pack(">II", side, side)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    path.write_bytes(png)
    with pytest.raises(InputError, match=r"a\.png is too large.*150,000,000"):
        read_scan(path)


@pytest.mark.parametrize(
    ("side", "frames", "unit"), [(20_000, 1, "pixels"), (4, 10**9, "frames"), (2048, 500, "voxels")]
)
def test_dicom_is_too_large_by_its_header(tmp_path, side, frames, unit):
    dataset = image(RAMP, Rows=side, Columns=side, NumberOfFrames=frames)
    with pytest.raises(InputError, match=rf"too large: it has [\d,]+ {unit}"):
        read_scan(save(dataset, tmp_path / "a"))


def test_a_series_is_too_large_by_the_sum_of_its_slices(tmp_path):
    datasets = slices(np.tile(PHANTOM, 2), Rows=10_000, Columns=10_000)
    with pytest.raises(InputError, match="1,200,000,000 voxels"):
        read_scan(save_all(datasets, tmp_path))


@pytest.mark.parametrize(("side", "cause"), [(2000, "too large"), (900, "cut short")])
def test_a_nifti_header_cannot_claim_memory(tmp_path, side, cause):
    header = nib.Nifti1Header()
    header.set_data_shape((side,) * 3)
    (tmp_path / "a.nii").write_bytes(header.binaryblock + bytes(100))
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=cause):
            read_scan(tmp_path / "a.nii")
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


def write_sample(path):
    noise = np.random.default_rng(0).integers(0, 256, (32, 32), np.uint8)
    if ".nii" in path.name:
        nib.save(nib.Nifti1Image(PHANTOM, np.eye(4)), path)
    elif path.name == "enhanced.dcm":
        save(enhanced(slices()), path)
    elif path.suffix == ".dcm":
        dataset = image(noise)
        dataset.compress(getattr(uid, path.stem))
        save(dataset, path)
    else:
        Image.fromarray(noise).save(path)


@pytest.mark.parametrize(
    "name",
    [
        *("a.png", "a.jpg", "a.tif", "a.bmp", "a.nii", "a.nii.gz", "enhanced.dcm"),
        *("RLELossless.dcm", "JPEG2000Lossless.dcm", "JPEGLSLossless.dcm"),
    ],
)
def test_damage_gives_a_scan_or_one_quiet_error(tmp_path, name, capfd, recwarn):
    write_sample(path := tmp_path / name)
    sound = path.read_bytes()
    for length in (0, 3, len(sound) // 4, len(sound) * 9 // 10):
        path.write_bytes(sound[:length])
        with pytest.raises(InputError, match=name):
            read_scan(path)
    rng = np.random.default_rng(0)
    for _ in range(20):
        spoiled = np.frombuffer(sound, np.uint8).copy()
        spoiled[rng.integers(len(sound), size=3)] = rng.integers(256, size=3)
        path.write_bytes(spoiled)
        try:
            assert np.isfinite(read_scan(path).pixels).all()
        except InputError:
            continue
    assert capfd.readouterr() == ("", "")
    assert not recwarn.list


def test_what_is_no_scan_is_named(tmp_path):
    with pytest.raises(InputError, match="holds no DICOM image"):
        read_scan(tmp_path)
    with pytest.raises(InputError, match=r"lost\.png does not exist"):
        read_scan(tmp_path / "lost.png")


def test_warnings_are_hidden_only_in_the_thread_that_reads(tmp_path, recwarn):
    with reading(tmp_path):
        warnings.warn("from the reader", stacklevel=1)
        other = threading.Thread(target=warnings.warn, args=["from elsewhere"])
        other.start()
        other.join()
    warnings.warn("afterwards", stacklevel=1)
    assert [str(warning.message) for warning in recwarn] == ["from elsewhere", "afterwards"]


PROGRAM = """
import sys
from concurrent.futures import ThreadPoolExecutor
sys.path.append(sys.argv[1])
from sites.imaging import read_scan
from sites.imaging.dicom import headers
read_scan("a.png")
assert not {"highdicom", "nibabel", "pydicom"} & set(sys.modules)
with ThreadPoolExecutor(3) as pool:
    list(pool.map(read_scan, ["a.nii", "enhanced.dcm", "window.dcm"]))
assert not {"dl", "monai", "torch"} & set(sys.modules)
"""


def test_libraries_load_late_in_threads_and_beside_a_module_named_dl(tmp_path):
    for name in ("a.png", "a.nii", "enhanced.dcm"):
        write_sample(tmp_path / name)
    save(image(RAMP, WindowCenter=5, WindowWidth=9), tmp_path / "window.dcm")
    (tmp_path / "dl").mkdir()
    process = start_python("-c", PROGRAM, ROOT, cwd=tmp_path)
    assert process.communicate(timeout=120) == ("", "")
    assert process.returncode == 0
