import numpy as np
import pytest

from fedsim.methods.resolving import resolve_settings
from sites.features.preprocessing import preprocess
from sites.imaging import Scan


def prepared(pixels, settings, **facts):
    return preprocess(Scan(pixels=np.float32(pixels), **facts), resolve_settings(settings))


@pytest.mark.parametrize(("fit", "white"), [("stretch", 0.5), ("crop", 1.0), ("pad", 0.25)])
def test_ways_to_make_an_image_square(fit, white):
    pixels = np.zeros((1, 16, 32, 1))
    pixels[:, :, 8:24] = 255
    image = prepared(pixels, {"image": {"size": 32, "fit": fit}}, display_range=(0, 255))
    assert image.shape == (3, 32, 32)
    assert float(image.mean()) == pytest.approx(white, abs=0.01)


@pytest.mark.parametrize(
    ("frame", "grey"), [("first", 0), ("middle", 0.1), ("last", 0.8), ("mean", 0.3)]
)
def test_one_image_stands_for_a_cine_loop(frame, grey):
    loop = np.ones((3, 8, 8, 1)) * np.reshape([0, 1, 8], (3, 1, 1, 1))
    image = prepared(loop, {"image.frame": frame}, display_range=(0, 10))
    assert float(image.mean()) == pytest.approx(grey)


@pytest.mark.parametrize(
    ("modality", "settings", "expected"),
    [
        ("CT", {}, [0, 0.4, 0.65, 1]),
        ("CT", {"image.window": [-500, 2000]}, [0.25, 0.75, 0.8, 1]),
        ("", {"image.window": [-500, 2000]}, [0.25, 0.75, 0.8, 1]),
        ("", {}, [0, 0.5, 0.55, 1]),
        ("MR", {"image.window": [-500, 2000]}, [0, 0.5, 0.55, 1]),
    ],
)
def test_ct_gets_a_window_and_the_rest_percentiles(modality, settings, expected):
    volume = np.ones((4, 4, 4)) * [-1000, 0, 100, 1000]
    shape = {"volume": {"size": [4, 4, 4], "patch": [4, 4, 4]}}
    result = prepared(volume, shape | settings, modality=modality)
    assert result[0, :, 0, 0].tolist() == pytest.approx(expected)


def test_percentiles_ignore_gain_and_a_hot_pixel():
    image = np.random.default_rng(0).random((1, 112, 112, 1))
    brighter = image * 900
    brighter[0, 0, 0] = 1e6
    assert (prepared(image, {}) - prepared(brighter, {})).abs().mean() < 1e-3


def test_a_small_object_on_an_empty_background_survives():
    image = np.zeros((1, 112, 112, 1))
    image[0, :2, :2] = 700
    assert prepared(image, {}).max() == pytest.approx(1)
    assert prepared(image * 0, {}).max() == 0


def test_slices_are_laid_out_as_radiologists_view_them():
    volume = np.zeros((8, 4, 2))
    volume[-2:, -1, -1] = 1  # Right, front, head.
    result = prepared(volume, {"volume": {"size": [4, 4, 2], "patch": [2, 2, 2]}})
    assert result.shape == (1, 2, 4, 4)
    assert result.nonzero().tolist() == [[0, 1, 0, 0]]


@pytest.mark.parametrize(("voxels", "mm"), [(20, 1.0), (30, 2.0)])
def test_a_fixed_field_keeps_true_sizes_whatever_the_spacing(voxels, mm):
    inside = np.abs((np.arange(voxels) - voxels / 2 + 0.5) * mm) < 8
    cube = inside[:, None, None] & inside[:, None] & inside
    settings = {"volume": {"size": [8, 8, 8], "patch": [4, 4, 4], "field": [32, 32, 32]}}
    assert float(prepared(cube, settings, spacing=(mm,) * 3).mean()) == pytest.approx(1 / 8)
