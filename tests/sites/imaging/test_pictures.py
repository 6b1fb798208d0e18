import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import ExifTags, Image

from fedsim.errors import InputError
from sites.imaging import read_scan
from tests.sites.imaging.builders import RAMP

COLOUR = np.random.default_rng(0).integers(0, 256, (5, 7, 3), np.uint8)


@pytest.mark.parametrize("format", ["PNG", "TIFF", "BMP"])
@pytest.mark.parametrize("pixels", [COLOUR, COLOUR[..., 0]], ids=["colour", "grey"])
def test_8_bit_pictures_are_exact_whatever_their_name(tmp_path, format, pixels):
    Image.fromarray(pixels).save(tmp_path / "a.jpg", format)
    scan = read_scan(tmp_path / "a.jpg")
    assert_array_equal(scan.pixels, np.atleast_3d(pixels)[None])
    assert (scan.format, scan.display_range) == (format, (0, 255))


@pytest.mark.parametrize("dtype", ["<u2", ">u2", "i4", "f4"])
def test_deep_tiff_keeps_its_values(tmp_path, dtype):
    Image.fromarray(RAMP.astype(dtype)).save(tmp_path / "a.tif")
    scan = read_scan(tmp_path / "a.tif")
    assert_array_equal(scan.pixels[0, ..., 0], RAMP)
    assert scan.display_range is None


@pytest.mark.parametrize("dtype", ["<u2", ">u2"])
def test_white_is_zero_is_inverted_in_either_byte_order(tmp_path, dtype):
    white_is_zero = {ExifTags.Base.PhotometricInterpretation: 0}
    Image.fromarray(RAMP.astype(dtype)).save(tmp_path / "a.tif", tiffinfo=white_is_zero)
    assert_array_equal(read_scan(tmp_path / "a.tif").pixels[0, ..., 0], 65535 - RAMP)


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize("pixels", [COLOUR, RAMP], ids=["colour", "deep"])
def test_a_stated_turn_is_applied_once(tmp_path, name, pixels):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(pixels)).save(tmp_path / name, exif=exif)
    assert_array_equal(read_scan(tmp_path / name).pixels[0], np.atleast_3d(pixels))


def test_a_damaged_compressed_tiff_is_refused_quietly(tmp_path, capfd):
    Image.fromarray(COLOUR).save(path := tmp_path / "a.tif", compression="tiff_lzw")
    sound = path.read_bytes()
    path.write_bytes(sound[:12] + b"\xff" * 20 + sound[32:])
    with pytest.raises(InputError, match=r"a\.tif is damaged"):
        read_scan(path)
    assert sys.platform == "win32" or capfd.readouterr() == ("", "")


def test_tiff_pages_are_frames_if_they_are_alike(tmp_path):
    first, path = Image.fromarray(COLOUR), tmp_path / "a.tif"
    first.save(path, save_all=True, append_images=[Image.fromarray(255 - COLOUR)])
    assert_array_equal(read_scan(path).pixels, [COLOUR, 255 - COLOUR])
    first.save(path, save_all=True, append_images=[first.resize((2, 2))])
    with pytest.raises(InputError, match="2 pages that differ"):
        read_scan(path)
