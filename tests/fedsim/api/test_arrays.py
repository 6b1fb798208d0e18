"""Images in memory get the answers of the same images as files."""

from pathlib import Path

import nibabel
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import fedsim
from fedsim.errors import InputError

RGB = np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8)
GREY = RGB[..., 0]


@pytest.fixture(scope="module")
def model(classifier):
    return fedsim.load_model(classifier.model)


def answer(model, image, **options):
    (row,) = model.predict(image, **options)
    assert row["error"] is None
    return row["probabilities"]


def test_a_picture_gets_its_files_answer_in_any_form(model):
    deep, turn = GREY.astype(np.uint16) * 9, Image.Exif()
    turn[0x0112] = 6
    for name, values in {"rgb": RGB, "grey": GREY, "deep": deep}.items():
        Image.fromarray(values).save(f"{name}.png")
    Image.fromarray(RGB).save("turned.jpg", exif=turn)
    Image.fromarray(RGB).convert("P").save("palette.png")
    Image.fromarray(GREY[::-1] / np.float32(300)).save("float.tif")
    forms = {
        "rgb.png": [RGB, RGB.astype(int), RGB / 255, torch.from_numpy(RGB)],
        "grey.png": [GREY, GREY[..., None], GREY.astype(float)],
        "deep.png": [deep, deep.astype(">i4")],
        **{name: [] for name in ("turned.jpg", "palette.png", "float.tif")},
    }
    for file, arrays in forms.items():
        with Image.open(file) as opened:
            for image in (*arrays, opened):
                assert answer(model, image) == pytest.approx(answer(model, file), abs=1e-6), file
    assert len({str(answer(model, file)) for file in forms}) == len(forms)


def test_rows_keep_their_order_and_name_no_temporary_file(model):
    Image.fromarray(RGB).save("rgb.png")
    rows = model.predict([RGB, "rgb.png", 0 * RGB, RGB])
    assert [row["file"] for row in rows] == ["image 0", "rgb.png", "image 2", "image 3"]
    assert rows[2]["error"].startswith("image 2 is blank")
    assert model.predict(pd.Series(["rgb.png"]))[0]["label"] == rows[0]["label"]


@pytest.mark.parametrize(
    ("image", "options", "message"),
    [
        (np.moveaxis(RGB, -1, 0), {}, "channels come first"),
        (np.zeros((3, 20, 3), np.uint8), {}, "channels come first"),
        (np.stack([GREY] * 8), {}, "several pictures"),
        (RGB[None], {}, "several pictures"),
        (GREY / 255, {}, "runs from 0 to 1"),
        (RGB / 64 - 2, {}, "before normalising"),
        (GREY > 9, {}, "holds bool"),
        (np.array([["a.png"]]), {}, "a list of paths"),
        (pd.DataFrame({"where": ["a.png"]}), {}, "needs one column 'file'"),
        (RGB, {"regions": GREY}, "trained without regions"),
        ([[1, 2], [3, 4]], {}, "A list is no image"),
        (RGB, {"spacing": (1, 1)}, "reads 2D images"),
        ("a.nii", {"spacing": (1, 1, 1)}, "A file says"),
        (RGB, {"masks": True}, "draws no masks"),
    ],
)
def test_what_is_ambiguous_is_refused(model, image, options, message):
    with pytest.raises(InputError, match=message):
        model.predict(image, **options)


def test_a_mask_comes_back_as_an_array(segmenter):
    model, file = fedsim.load_model(segmenter.model), segmenter.data / "east/1.png"
    (written,) = model.predict(file, masks="masks")
    with Image.open(written["mask"]) as mask, Image.open(file) as picture:
        expected, pixels = np.array(mask), np.array(picture)
    assert {*expected.flat} == {0, 1, 2}
    for (row,) in (model.predict(pixels), model.predict(file, masks=True)):
        np.testing.assert_array_equal(row["mask"], expected)
    assert "mask" not in model.predict(file)[0]


@pytest.mark.slow
def test_a_volumes_mask_lies_on_the_array_that_was_given(export_run):
    def write(folder):
        (site := folder / "north").mkdir(parents=True)
        rng, rows = np.random.default_rng(0), []
        for number in range(12):
            mask = np.zeros((20, 18, 12), np.uint8)
            mask[number // 2 : number // 2 + 10, 2:11, 1:8] = 1
            voxels = (rng.normal(100, 10, mask.shape) + 400.0 * mask).astype(np.int16)
            for name, values in ((f"{number}.nii", voxels), (f"{number}_mask.nii", mask)):
                nibabel.save(nibabel.Nifti1Image(values, np.diag([1.0, 2, 3, 1])), site / name)
            rows.append({"file": f"{number}.nii", "mask": f"{number}_mask.nii"})
        pd.DataFrame(rows).to_csv(site / "labels.csv", index=False)

    settings = {
        "volume.size": [16, 16, 8],
        "volume.patch": [4, 4, 4],
        "train.learning_rate": 0.02,
        "train.repeats": 2,
    }
    made = export_run(write, settings, task="segmentation")
    model, file = fedsim.load_model(made.model), nibabel.load(made.data / "north/0.nii")
    (written,) = model.predict(file.get_filename(), masks=Path("masks"))
    voxels, mask = np.asarray(file.dataobj), np.asarray(nibabel.load(written["mask"]).dataobj)
    assert 0 < mask.mean() < 1

    def as_in_itk(values):
        return values[::-1, ::-1].T

    for turn, place in [
        (np.asarray, {"spacing": np.array([1, 2, 3]), "axes": "RAS"}),
        (np.asarray, {"affine": file.affine}),
        (as_in_itk, {"spacing": (3, 2, 1), "axes": "SPL"}),
    ]:
        (row,) = model.predict(turn(voxels), **place)
        np.testing.assert_array_equal(row["mask"], turn(mask))
        assert row["millilitres"] == pytest.approx(written["millilitres"])
    for place, message in [
        ({}, "does not say how it lies"),
        ({"spacing": (1, 2, 3)}, "does not say how it lies"),
        ({"spacing": (1, 2, 3), "axes": "RAS", "affine": file.affine}, "Or give only"),
        ({"spacing": (1, 2, -3), "axes": "RAS"}, "above 0"),
        ({"spacing": (1, 2), "axes": "RAS"}, "three numbers"),
        ({"spacing": (1, 2, 3), "axes": "RLS"}, "one each"),
        ({"spacing": (1, 2, 3), "axes": "zyx"}, "one each"),
    ]:
        with pytest.raises(InputError, match=message):
            model.predict(voxels, **place)
