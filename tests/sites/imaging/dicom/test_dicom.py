from io import BytesIO

import numpy as np
import pydicom
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from pydicom import uid

from fedsim.errors import InputError
from sites.imaging import read_scan
from tests.helpers import shared
from tests.sites.imaging.builders import RAMP, encapsulated, image, item, save

BARS = np.kron([[(200, 30, 30), (30, 200, 30)], [(30, 30, 200), (90, 90, 90)]], np.ones((8, 8, 1)))
BARS = BARS.astype(np.uint8)


@pytest.fixture
def read(tmp_path):
    return lambda dataset, **options: read_scan(save(dataset, tmp_path / "scan"), **options)


def grey(scan):
    return scan.pixels[0, :, :, 0]


def test_the_first_window_applies_to_rescaled_values(read):
    dataset = image(
        RAMP, RescaleSlope=2, RescaleIntercept=-1000, WindowCenter=[0, 9], WindowWidth=[801, 9]
    )
    units = 2.0 * RAMP - 1000
    scan, plain = read(dataset), read(dataset, use_window=False)
    assert_allclose(grey(scan), 255 * np.clip((units + 0.5) / 800 + 0.5, 0, 1), atol=1e-3)
    assert_array_equal(grey(plain), units)
    assert (scan.display_range, plain.display_range) == ((0, 255), None)


@pytest.mark.parametrize("width", [0, "", None])
def test_a_window_without_width_is_no_window(read, width):
    assert_array_equal(grey(read(image(RAMP, WindowCenter=50, WindowWidth=width))), RAMP)


def test_a_window_that_hides_everything_is_noted(read):
    assert "blank" in read(image(RAMP, WindowCenter=9000, WindowWidth=1)).notes[0]


@pytest.mark.parametrize("use_window", [True, False])
@pytest.mark.parametrize("extra", [{}, {"PresentationLUTShape": "INVERSE"}])
def test_monochrome_twins_match(read, extra, use_window):
    # A linear window is centred half a unit below its stated centre.
    positive = image(RAMP, WindowCenter=300.5, WindowWidth=501)
    negative = image(1100 - RAMP, "MONOCHROME1", WindowCenter=800.5, WindowWidth=501, **extra)
    twins = [read(twin, use_window=use_window).pixels for twin in (positive, negative)]
    assert_allclose(*twins, atol=1e-3)


def lookup(first, entries):
    table = item()
    table.add_new("LUTDescriptor", "US", [len(entries), first % 2**16, 16])
    table.add_new("LUTData", "OW", np.array(entries, "<u2").tobytes())
    return [table]


def test_lookup_tables_clamp_and_may_start_below_zero(read):
    stored = np.array([[0, 1, 2, 3, 4]], np.uint16)
    modality = image(stored, ModalityLUTSequence=lookup(1, [7, 900, 50]))
    assert_array_equal(grey(read(modality)), [[7, 7, 900, 50, 50]])
    voi = image(stored, RescaleIntercept=-4, VOILUTSequence=lookup(-3, [0, 819, 4095]))
    assert_allclose(grey(read(voi)), [[0, 0, 51, 255, 255]])


@pytest.mark.parametrize(("dtype", "gain"), [("<u2", 257), ("<u2", 1), ("u1", 1)])
def test_a_palette_gives_colours_at_any_depth(read, dtype, gain):
    palette = np.array([(255, 0, 10), (0, 128, 20), (5, 6, 7), (9, 9, 255)])
    indices = np.array([[0, 1], [3, 2]], np.uint8)
    dataset = image(indices, "PALETTE COLOR")
    for name, column in zip(
        ("Red", "Green", "Blue"), (gain * palette.T).astype(dtype), strict=True
    ):
        table = f"{name}PaletteColorLookupTable"
        dataset.add_new(f"{table}Descriptor", "US", [4, 0, 8 * column.itemsize])
        dataset.add_new(f"{table}Data", "OW", column.tobytes())
    assert_allclose(read(dataset).pixels[0], palette[indices], atol=1e-3)


def test_ybr_and_rgb_twins_match(read):
    ybr = np.asarray(Image.fromarray(BARS).convert("YCbCr"))
    assert_array_equal(read(image(BARS, "RGB")).pixels[0], BARS)
    assert_allclose(read(image(ybr, "YBR_FULL")).pixels[0], BARS, atol=3)


@pytest.mark.parametrize(
    ("marker", "photometric"),
    [
        ("jfif", "YBR_FULL"),
        ("jfif", "RGB"),
        ("adobe", "YBR_FULL"),
        ("none", "YBR_FULL"),
        ("rgb", "RGB"),
    ],
)
def test_jpeg_colour_is_converted_exactly_once(read, marker, photometric):
    buffer = BytesIO()
    Image.fromarray(BARS).save(buffer, "JPEG", quality=100, subsampling=0, keep_rgb=marker == "rgb")
    stream = buffer.getvalue()
    if marker in ("adobe", "none"):
        adobe = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00\x01" if marker == "adobe" else b""
        stream = stream[:2] + adobe + stream[20:]
    dataset = image(np.stack([BARS, BARS]), photometric, PlanarConfiguration=1)
    scan = read(encapsulated(dataset, [stream, stream], uid.JPEGBaseline8Bit))
    assert_allclose(scan.pixels, [BARS, BARS], atol=3)


@pytest.mark.parametrize("syntax", [uid.RLELossless, uid.JPEGLSLossless, uid.JPEG2000Lossless])
def test_a_compressed_signed_cine_is_exact(read, syntax):
    frames = np.random.default_rng(0).integers(-300, 300, (3, 32, 40), np.int16)
    dataset = image(frames, FrameTime=40)
    dataset.compress(syntax)
    assert_array_equal(read(dataset).pixels[..., 0], frames)


@pytest.mark.parametrize("syntax", [uid.JPEGLSLossless, uid.JPEG2000Lossless])
def test_a_stream_of_another_size_is_refused(read, syntax):
    dataset = image(np.zeros((32, 40), np.uint8))
    dataset.compress(syntax)
    dataset.Rows, dataset.Columns = 40, 32
    with pytest.raises(InputError, match="not the size"):
        read(dataset)


def lossless_jpeg(values, bits):
    """One row of grey samples, each coded as its difference from the one on its left."""
    code = ""
    for difference in np.diff([2 ** (bits - 1), *(values % 2**bits)]).tolist():
        size = abs(difference).bit_length()
        rest = difference if difference > 0 else difference + 2**size - 1
        code += f"{size:05b}" + (f"{rest:0{size}b}" if size else "")
    code += "1" * (-len(code) % 8)
    scan = int(code, 2).to_bytes(len(code) // 8).replace(b"\xff", b"\xff\0")
    frame = [0xFF, 0xC3, 0, 11, bits, 0, 1, 0, len(values), 1, 1, 0x11, 0]
    huffman = [0xFF, 0xC4, 0, 36, 0, 0, 0, 0, 0, 17, *[0] * 11, *range(17)]
    start = [0xFF, 0xDA, 0, 8, 1, 1, 0, 1, 0, 0]
    return b"\xff\xd8" + bytes(frame + huffman + start) + scan + b"\xff\xd9"


@pytest.mark.parametrize("precision", [12, 16])
def test_signed_lossless_jpeg_keeps_its_sign(read, precision):
    values = np.array([-1000, -1, -2048, -7], np.int16)
    dataset = image(values[None], BitsStored=12, HighBit=11)
    stream = lossless_jpeg(values.astype(int), precision)
    assert_array_equal(grey(read(encapsulated(dataset, [stream], uid.JPEGLosslessSV1))), [values])


@pytest.mark.parametrize(
    "spoil",
    [
        lambda stream: stream[: len(stream) // 2] + b"\xff\xd9",
        lambda stream: stream[:2] + b"stray bytes" + stream[2:],
    ],
    ids=["cut short", "aborts the decoder"],
)
def test_a_damaged_jpeg_stream_is_refused_and_reading_goes_on(read, spoil, capfd):
    path = shared("formats") / "cases" / "jpeg_12bit.dcm"
    dataset = pydicom.dcmread(path)
    stream = next(pydicom.encaps.generate_frames(dataset.PixelData))
    with pytest.raises(InputError, match="scan is damaged"):
        read(encapsulated(dataset, [spoil(stream)], uid.JPEGExtended12Bit))
    assert read_scan(path).pixels.shape == (1, 128, 128, 1)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(("implicit", "little"), [(True, True), (False, True), (False, False)])
def test_a_file_without_preamble_is_read_in_its_own_encoding(tmp_path, implicit, little):
    dataset = image(RAMP, PixelData=RAMP.astype("<u2" if little else ">u2").tobytes())
    del dataset.file_meta
    pydicom.dcmwrite(tmp_path / "bare", dataset, implicit_vr=implicit, little_endian=little)
    assert_array_equal(grey(read_scan(tmp_path / "bare")), RAMP)


def test_a_scan_names_its_source(read):
    scan = read(image(RAMP, Manufacturer="Acme", ManufacturerModelName="Z1", PixelSpacing=[2, 1]))
    assert (scan.format, scan.modality, scan.scanner) == ("DICOM", "OT", "Acme Z1")
    assert scan.spacing == (2, 1)


def test_video_and_mosaics_are_refused_by_name(read):
    with pytest.raises(InputError, match=r"MPEG.*no decoder"):
        read(encapsulated(image(RAMP), [b"film"], uid.MPEG4HP41))
    with pytest.raises(InputError, match="is a mosaic"):
        read(image(RAMP, ImageType=["ORIGINAL", "PRIMARY", "M", "MOSAIC"]))


@pytest.mark.parametrize("keyword", ["BitsStored", "SamplesPerPixel", "PhotometricInterpretation"])
def test_an_emptied_attribute_with_one_meaning_is_no_damage(read, keyword):
    assert_array_equal(grey(read(image(RAMP, **{keyword: None}))), RAMP)


def test_baseline_jpeg_may_be_declared_with_16_bits_allocated(read):
    Image.fromarray(BARS[..., 0]).save(stream := BytesIO(), "JPEG", quality=100)
    dataset = image(BARS[..., 0].astype(np.uint16), BitsStored=8)
    scan = read(encapsulated(dataset, [stream.getvalue()], uid.JPEGBaseline8Bit))
    assert_allclose(grey(scan), BARS[..., 0], atol=1)
