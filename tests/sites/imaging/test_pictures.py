import sys

import imagecodecs
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import ExifTags, Image, ImageOps, PngImagePlugin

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


@pytest.mark.parametrize("options", [{}, {"byteorder": ">", "compression": "lzw"}])
@pytest.mark.parametrize("dtype", ["i1", "i2", "u4", "i4", "f2", "f4", "f8"])
def test_any_grey_tiff_reads_back_its_values(tmp_path, dtype, options):
    values = (RAMP // 10).astype(dtype) - (dtype != "u4") * 50
    tifffile.imwrite(tmp_path / "a.tif", values, **options)
    assert_array_equal(read_scan(tmp_path / "a.tif").pixels[0, ..., 0], values)


@pytest.mark.parametrize("form", ["png", "tiff", "planes"])
@pytest.mark.parametrize("gain", [1, 4, 16, 257])
def test_16_bit_colour_is_reduced_by_the_bits_that_it_uses(tmp_path, form, gain):
    deep, path = COLOUR.astype(np.uint16) * gain, tmp_path / "a"
    if form == "png":
        path.write_bytes(imagecodecs.png_encode(deep))
    else:
        stored = np.moveaxis(deep, -1, 0) if form == "planes" else deep
        tifffile.imwrite(path, stored, photometric="rgb", planarconfig=1 + (form == "planes"))
    assert_array_equal(read_scan(path).pixels[0], COLOUR)


def test_deep_grey_keeps_its_values_in_any_wrapping(tmp_path):
    opaque = np.full_like(RAMP, 65535)
    for content in (
        imagecodecs.png_encode(np.dstack([RAMP] * 3)),
        imagecodecs.png_encode(np.dstack([RAMP, opaque])),
        imagecodecs.jpeg8_encode(RAMP, lossless=True, bitspersample=12),
    ):
        (tmp_path / "a").write_bytes(content)
        assert_array_equal(read_scan(tmp_path / "a").pixels[0], RAMP[..., None])


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_turn_is_that_of_a_viewer(tmp_path, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(COLOUR).save(tmp_path / "a.png", exif=exif)
    floats = COLOUR.astype(np.float32) / 255
    tifffile.imwrite(
        tmp_path / "a.tif", floats, photometric="rgb", extratags=[(274, 3, 1, orientation)]
    )
    with Image.open(tmp_path / "a.png") as stored:
        shown = np.asarray(ImageOps.exif_transpose(stored))
    for name in ("a.png", "a.tif"):
        assert_allclose(read_scan(tmp_path / name).pixels[0], shown, atol=1e-3)


def test_long_or_malformed_metadata_is_no_damage(tmp_path):
    history = PngImagePlugin.PngInfo()
    history.add_text("history", "edited " * 500_000, zip=True)
    for options in ({"pnginfo": history}, {"exif": b"not exif"}):
        Image.fromarray(COLOUR).save(tmp_path / "a.png", **options)
        assert_array_equal(read_scan(tmp_path / "a.png").pixels[0], COLOUR)


def test_an_animated_png_is_a_loop(tmp_path):
    second = Image.fromarray(255 - COLOUR)
    Image.fromarray(COLOUR).save(tmp_path / "a.png", save_all=True, append_images=[second])
    assert_array_equal(read_scan(tmp_path / "a.png").pixels, [COLOUR, 255 - COLOUR])


@pytest.mark.parametrize(("format", "name"), [("WEBP", "WebP"), ("GIF", "GIF")])
def test_another_format_under_a_known_name_is_not_called_damaged(tmp_path, format, name):
    Image.fromarray(COLOUR).save(tmp_path / "a.jpg", format)
    with pytest.raises(InputError, match=rf"is a {name}.*Save it as PNG"):
        read_scan(tmp_path / "a.jpg")
