"""The reference files, whose answers come from SimpleITK."""

import itertools
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from fedsim.errors import InputError
from sites.imaging import read_scan
from tests.helpers import shared

CASES = [
    *("mono1_chest", "ct_no_extension", "ct_window_j2k", "voi_lut", "palette_rle", "ybr422_plain"),
    *("rgb_planar", "us_cine_jpeg", "jpeg_lossless", "jpeg_12bit", "jpeg_ls", "big_endian"),
    *("deflate", "no_preamble", "enhanced_ct", "series_name_order", "series_with_non_images"),
    *("two_series", "series_with_gap", "report_only", "nifti_big_endian_las", "nifti_pir_scaled"),
    *("nifti_4d", "nifti2", "nifti_pair", "nifti_nan", "exif_rotated", "grey_16bit"),
    *("grey_16bit_white_is_zero", "palette", "alpha", "cmyk"),
]
LOSSY = ("1.2.840.10008.1.2.4.51", "1.2.840.10008.1.2.4.91")


@pytest.fixture(scope="module")
def expected():
    return json.loads((shared("formats") / "expected.json").read_text(encoding="utf-8"))


def block_means(values, blocks, axes):
    cuts = [
        [
            slice(i * n // blocks, max(i * n // blocks + 1, (i + 1) * n // blocks))
            for i in range(blocks)
        ]
        for n in values.shape[:axes]
    ]
    over = tuple(range(axes))
    return np.array([values[cut].mean(over, np.float64) for cut in itertools.product(*cuts)])


def likeness(values, thumbnail, is_volume=False):
    means = block_means(values, 4, 3) if is_volume else block_means(values, 8, 2) * np.ones(3)
    return np.corrcoef(means.ravel(), np.ravel(thumbnail))[0, 1]


def test_every_reference_case_is_listed(expected):
    assert sorted(CASES) == sorted(expected)


@pytest.mark.parametrize("name", CASES)
def test_a_reference_case_is_read_rightly_and_silently(name, expected, capfd, recwarn):
    case = expected[name]
    path = shared("formats") / case["path"]
    if case["kind"] == "refuse":
        with pytest.raises(InputError, match=path.name) as refusal:
            read_scan(path)
        cause = str(refusal.value).replace(str(path), "").lower()
        assert any(words.lower() in cause for words in case["message_names"])
        return

    scan = read_scan(path)
    plain = read_scan(path, use_window=False) if scan.display_range else scan
    least = case["min_correlation"]
    assert scan.pixels.dtype == np.float32
    assert scan.is_volume == (case["kind"] == "3d")
    if scan.is_volume:
        assert list(scan.pixels.shape) == case["shape"]
        assert scan.spacing == pytest.approx(case["spacing"], rel=0.01)
        assert likeness(scan.pixels, case["thumbnail"], is_volume=True) >= least
    else:
        sizes = tuple(case[key] for key in ("frames", "rows", "columns", "channels"))
        assert scan.pixels.shape == sizes
        for frame, key in (
            (scan.pixels[0], "thumbnail"),
            (scan.pixels[-1], "thumbnail_last_frame"),
            (plain.pixels[0], "thumbnail_without_voi"),
        ):
            assert key not in case or likeness(frame, case[key]) >= least
    if "value_range" in case:
        within = 2 if case.get("transfer_syntax") in LOSSY else 0.1
        extremes = [plain.pixels.min(), plain.pixels.max()]
        assert extremes == pytest.approx(case["value_range"], abs=within)
    for reported in (*case.get("skipped", ()), case.get("nan_voxels", "")):
        assert str(reported) in " ".join(scan.notes)
    assert capfd.readouterr() == ("", "")
    assert not recwarn.list


def test_threads_read_what_one_thread_reads(expected):
    names = ["jpeg_12bit", "jpeg_ls", "no_preamble", "nifti_nan", "cmyk", "jpeg_lossless"]
    paths = [shared("formats") / expected[name]["path"] for name in names]
    alone = [read_scan(path).pixels for path in paths]
    with ThreadPoolExecutor(4) as pool:
        for scan, pixels in zip(pool.map(read_scan, paths * 4), alone * 4, strict=True):
            np.testing.assert_array_equal(scan.pixels, pixels)
