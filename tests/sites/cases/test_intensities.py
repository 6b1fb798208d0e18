"""The same values give the same input, whatever file holds them."""

import nibabel as nib
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from fedsim.methods.resolving import resolve_settings
from sites.cases.intensities import brightness, scaling
from sites.cases.reading import read_case
from sites.catalogue.case import Case
from tests.sites.imaging.builders import image, save, save_all, slices

GREY = np.random.default_rng(0).integers(40, 120, (12, 16), np.uint8)
DEEP = GREY.astype(np.uint16) * 9
HOUNSFIELD = np.array([[-1000, -60, 40, 140]] * 3, np.int16)
WINDOWED = [[0, 0.25, 0.5, 0.75]] * 3
LPS = np.diag([-1.0, -1, 1, 1])


def seen(path, **given):
    """The brightness of a volume or of a picture's first channel, and the rule that gave it."""
    settings = resolve_settings({"image": given}).image
    scan = read_case(path.parent, Case(path.name, ""), settings)
    shown = brightness(scan, settings)
    return shown if scan.is_volume else shown[..., 0], scaling(scan, settings)


def nifti(voxels, path, affine=LPS):
    nib.save(nib.Nifti1Image(voxels, affine), path)
    return path


def in_every_format(values, folder):
    Image.fromarray(values).save(folder / "a.png")
    Image.fromarray(values).save(folder / "a.tif")
    save(image(values, Modality="MR"), folder / "plain.dcm")
    save(image(values.astype(np.int16), Modality="DX"), folder / "wide.dcm")
    save(image(values, WindowCenter=70, WindowWidth=30), folder / "window.dcm")
    top = np.iinfo(values.dtype).max
    save(image(top - values, "MONOCHROME1"), folder / "negative.dcm")
    nifti(values.T, folder / "2d.nii")
    nifti(values.T[..., None].astype(np.float32), folder / "float.nii")
    nifti(values.T[..., None], folder / "identity.nii", np.eye(4))
    nifti(values.T[..., None], folder / "unplaced.nii", None)
    nifti(values[::-1].T[..., None], folder / "bottom_up.nii", np.diag([-1.0, 1, 1, 1]))
    sagittal = np.array([[0, 0, 1.0, 0], [-1, 0, 0, 0], [0, -1, 0, 0], [0, 0, 0, 1]])
    nifti(values.T[..., None], folder / "sagittal.nii", sagittal)
    return sorted(folder.iterdir())


def stretched(values):
    black, white = np.percentile(values, [0.5, 99.5])
    return np.clip((values - black) / (white - black), 0, 1)


@pytest.mark.parametrize(("values", "expected"), [(GREY, GREY / 255), (DEEP, stretched(DEEP))])
def test_a_picture_gives_one_input_from_every_format(tmp_path, values, expected):
    for path in in_every_format(values, tmp_path):
        assert_allclose(seen(path)[0], expected, atol=1e-6, err_msg=path.name)


@pytest.mark.parametrize("dtype", [np.uint8, np.int16])
def test_a_volume_gives_one_input_from_dicom_and_nifti(tmp_path, dtype):
    voxels = GREY.reshape(4, 6, 8).astype(dtype)
    series = slices(voxels)
    for dataset in series:
        dataset.Modality = "MR"
    for path in (save_all(series, tmp_path / "a"), nifti(voxels, tmp_path / "a.nii", np.eye(4))):
        assert_allclose(seen(path)[0], stretched(voxels), atol=1e-6)


def test_ct_gets_its_window_wherever_it_is_known_to_be_ct(tmp_path):
    own = {"WindowCenter": -600, "WindowWidth": 1500}
    dicom = save(image(HOUNSFIELD, Modality="CT", **own), tmp_path / "ct.dcm")
    unsaid = [nifti(HOUNSFIELD.T, tmp_path / "a.nii"), save(image(HOUNSFIELD), tmp_path / "ot.dcm")]
    assert_array_equal(seen(dicom)[0], WINDOWED)
    for path in unsaid:
        assert seen(path)[1] == "unknown"
        assert_array_equal(seen(path, modality="ct")[0], WINDOWED)
        assert_array_equal(seen(path, modality="MR")[0], seen(dicom, modality="MR")[0])
    assert seen(dicom, modality="MR")[1] == "percentiles"
    assert seen(dicom, use_file_window=True)[0][0, 0] == pytest.approx(0.234, abs=1e-3)


def test_bytes_are_no_hounsfield_units_but_soft_tissue_is(tmp_path):
    capture = save(image(GREY, Modality="CT"), tmp_path / "capture.dcm")
    assert_allclose(seen(capture)[0], GREY / 255)
    crop = save(image(GREY.astype(np.int16), Modality="CT"), tmp_path / "crop.dcm")
    assert_allclose(seen(crop)[0], (GREY + 160.0) / 400)


def test_monochrome1_ct_is_windowed_before_it_is_inverted(tmp_path):
    path = save(image(HOUNSFIELD, "MONOCHROME1", Modality="CT"), tmp_path / "a")
    assert_array_equal(1 - seen(path)[0], WINDOWED)


@pytest.mark.parametrize("photometric", ["MONOCHROME1", "MONOCHROME2"])
@pytest.mark.parametrize(
    ("filler", "declared"),
    [
        (-2000, {"PixelPaddingValue": ("SS", -2000)}),
        (-2000, {"PixelPaddingValue": ("US", 2**16 - 2000)}),
        (9000, {"PixelPaddingValue": ("SS", 9500), "PixelPaddingRangeLimit": ("SS", 8000)}),
        (-32768, {}),
    ],
)
def test_padding_is_black_and_takes_no_contrast(tmp_path, photometric, filler, declared):
    padded = np.pad(DEEP.astype(np.int16), 3, constant_values=filler)
    dataset = image(padded, photometric, Modality="MR")
    for keyword, (kind, value) in declared.items():
        dataset.add_new(keyword, kind, value)
    inside = stretched(DEEP) if photometric == "MONOCHROME2" else 1 - stretched(DEEP)
    assert_allclose(seen(save(dataset, tmp_path / "a"))[0], np.pad(inside, 3), atol=1e-5)


def test_a_volumes_padding_and_undefined_voxels_turn_with_it(tmp_path):
    voxels = DEEP.reshape(4, 6, 8).copy()
    voxels[0, :2, :3] = 60000
    expected = np.zeros(voxels.shape)
    expected[voxels < 60000] = stretched(voxels[voxels < 60000])
    series = slices(voxels, "coronal")
    for dataset in series:
        dataset.add_new("PixelPaddingValue", "US", 60000)
    holed = np.where(voxels < 60000, voxels, np.nan)[::-1, ::-1]
    for path in (save_all(series, tmp_path / "a"), nifti(holed, tmp_path / "a.nii")):
        assert_allclose(seen(path, modality="MR")[0], expected, atol=1e-6)


def test_twelve_bits_of_colour_in_sixteen_fill_the_range(tmp_path):
    colour = np.dstack([255 - GREY, GREY, GREY]).astype(np.uint16) * 16
    shown, _ = seen(save(image(colour, "RGB"), tmp_path / "a"))
    assert_allclose(shown, colour[..., 0] / 4095, atol=1e-6)


def test_version_1_keeps_the_rules_that_stored_models_learnt_under(tmp_path):
    old = {"version": 1, "use_file_window": True}
    in_every_format(GREY, tmp_path)
    assert_allclose(seen(tmp_path / "a.png", **old)[0], GREY / 255)
    assert_allclose(seen(tmp_path / "plain.dcm", **old)[0], stretched(GREY), atol=1e-6)
    window = np.clip((GREY - 69.5) / 29 + 0.5, 0, 1)
    assert_allclose(seen(tmp_path / "window.dcm", **old)[0], window, atol=1e-6)
    assert seen(tmp_path / "2d.nii", **old)[0].shape == (16, 12, 1)
    signed = GREY.view(np.int8) - 80
    Image.fromarray(signed.view(np.uint8)).save(tmp_path / "signed.tif", tiffinfo={339: 2})
    assert_allclose(seen(tmp_path / "signed.tif", **old)[0], signed.view(np.uint8) / 255)
    assert_allclose(seen(tmp_path / "signed.tif")[0], stretched(signed), atol=1e-6)
