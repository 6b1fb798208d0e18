import json

import nibabel
import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter

from fedsim.config import ImageSettings, Settings, VolumeSettings
from fedsim.errors import InputError
from fedsim.metrics import segmentation
from fedsim.metrics.counting import summed_overlaps
from fedsim.metrics.overlap import overlaps
from sites.case import Case
from sites.federation import SiteSpec
from sites.geometry import Geometry
from sites.imaging import read_scan
from sites.masks import inspect_mask, make_legend, read_mask
from tests.helpers import write_masked_federation

ONE = np.zeros((40, 60), np.uint8)
ONE[8:24, 8:32] = 1
TWO = ONE.copy()
TWO[28:, 40:] = 2
PALETTE = np.array([[0, 0, 0], [0, 255, 0], [255, 0, 0]], np.uint8)


@pytest.fixture
def read(tmp_path):
    def labels(mask, name="mask.png", **structures):
        Image.new("L", (60, 40), 99).save(tmp_path / "image.png")
        (mask if isinstance(mask, Image.Image) else Image.fromarray(mask)).save(tmp_path / name)
        case, settings = Case("image.png", "", mask=name), ImageSettings()
        values = inspect_mask(tmp_path, case, read_scan(tmp_path / "image.png"), settings)
        legend = make_legend(SiteSpec(name="a", path=tmp_path, structures=structures), [values])
        classes = legend.structures(values)
        return classes, read_mask(tmp_path, case, legend, classes, settings)

    return labels


@pytest.mark.parametrize(
    "mask",
    [ONE, ONE * 255, ONE * 37, ONE.astype(bool), ONE.astype(np.uint16) * 1000, PALETTE[ONE]],
    ids=["0/1", "0/255", "0/37", "one bit", "16 bits", "green"],
)
def test_any_sole_value_is_the_one_structure(read, mask):
    classes, labels = read(mask)
    assert len(classes) == 1
    assert np.array_equal(labels, ONE)


def test_blurred_edges_are_cut_at_half(read):
    assert np.array_equal(read(ONE * 255, "mask.jpg")[1], ONE)
    blurred = Image.fromarray(ONE * 255).filter(ImageFilter.GaussianBlur(1.5))
    assert (read(blurred)[1] != ONE).sum() <= 12


def test_edges_with_only_a_few_greys_are_blurred_too(read):
    disc = np.hypot(*np.ogrid[-40:40, -60:60]) < 25
    halved = np.asarray(Image.fromarray(disc * np.uint8(255)).reduce(2))
    assert len(np.unique(halved)) == 5
    classes, labels = read(halved)
    assert (len(classes), labels.tolist()) == (1, (halved >= 128).tolist())


def test_many_labels_are_not_taken_for_blurred_edges(read):
    stripes = np.tile(np.arange(60, dtype=np.uint8) // 3, (40, 1))
    assert len(read(np.where(stripes == 19, 255, stripes))[0]) == 19
    colours = np.array([(0, 0, 0), *((255, 12 * i, 0) for i in range(19))], np.uint8)
    assert len(read(colours[stripes])[0]) == 19


def test_blurring_does_not_join_structures(read):
    with pytest.raises(InputError, match="cannot be told apart"):
        read(Image.fromarray(PALETTE[TWO]).filter(ImageFilter.GaussianBlur(1)))
    with pytest.raises(InputError, match="blurred its labels"):
        read(Image.fromarray(np.uint8([0, 120, 255])[TWO]).filter(ImageFilter.GaussianBlur(1)))
    with pytest.raises(InputError, match="blurred its labels"):
        read(ONE, "mask.jpg")


def test_a_mask_saved_without_its_volumes_orientation_is_refused(tmp_path):
    voxels = np.zeros((6, 8, 4), np.uint8)
    voxels[:2, :3] = 1
    image = nibabel.Nifti1Image(voxels, np.diag([-1.0, -1, 1, 1]))
    image.to_filename(tmp_path / "image.nii")

    def inspect(mask):
        mask.to_filename(tmp_path / "mask.nii")
        case, scan = Case("image.nii", "", mask="mask.nii"), read_scan(tmp_path / "image.nii")
        return inspect_mask(tmp_path, case, scan, ImageSettings())

    assert inspect(image.as_reoriented([[1, -1], [2, 1], [0, -1]])).values == {"1"}
    with pytest.raises(InputError, match=r"does not fit .* another orientation"):
        inspect(nibabel.Nifti1Image(voxels, np.eye(4)))


def test_several_values_are_several_structures_unless_they_are_joined(read):
    assert read(TWO * 100)[0] == ["100", "200"]
    classes, labels = read(PALETTE[TWO])
    assert (classes, labels.tolist()) == (["#00ff00", "#ff0000"], TWO.tolist())
    classes, labels = read(PALETTE[TWO], Lesion=["#00FF00", "#ff0000"])
    assert (classes, labels.tolist()) == (["lesion"], (TWO > 0).tolist())
    assert np.array_equal(read(TWO, lesion=1, background=2)[1], ONE)


@pytest.mark.parametrize(
    ("mask", "structures", "message"),
    [
        (ONE[:, :59], {}, "does not fit .* it is 40 x 59 and the image 40 x 60"),
        (ONE * 0, {}, "Every mask .* is empty"),
        (TWO, {"lesion": 1}, "stand for no structure: 2"),
        (TWO, {"a": 1, "b": [1, 2]}, "value 1 to both"),
        (ONE, {"a": [0, 1]}, "black is always background"),
        (np.random.default_rng(0).integers(0, 256, (40, 60, 3), np.uint8), {}, "like an image"),
    ],
)
def test_bad_masks_are_refused(read, mask, structures, message):
    with pytest.raises(InputError, match=message):
        read(mask, **structures)


@pytest.mark.parametrize("fit", ["stretch", "pad", "crop"])
def test_a_mask_lies_over_its_image_and_comes_back(tmp_path, fit):
    mask = np.zeros((40, 60), np.uint8)
    mask[4:20, 14:36] = 1
    Image.fromarray(mask * 255).save(tmp_path / "a.png")
    settings = Settings(image=ImageSettings(size=120, fit=fit))
    round_trip(Geometry.of(read_scan(tmp_path / "a.png"), settings), torch.from_numpy(mask))


def test_a_volumes_mask_lies_over_it_and_comes_back():
    mask = torch.zeros(6, 8, 4, dtype=torch.uint8)
    mask[:2, 3:, 1:3] = 1
    round_trip(
        Geometry(mask.shape, mask.shape, VolumeSettings(size=(18, 24, 12), patch=(6, 6, 6)).size),
        mask,
    )


def round_trip(geometry, mask):
    fitted, pixels = geometry.fit_mask(mask), geometry.fit_pixels(mask[None].float())[0]
    assert (fitted != (pixels > 0.5)).sum() < 0.1 * fitted.sum()
    assert torch.equal(geometry.restore_mask(torch.stack([1 - fitted, fitted]).float()), mask)


def test_dice_is_the_mean_over_cases_with_the_structure_and_false_alarms_stand_apart():
    cases = [
        ([1, 1, 1, 0], [1, 0, 0, 0]),
        ([1, 0, 0, 0], [0, 0, 0, 0]),
        ([0, 0, 0, 0], [0, 1, 0, 0]),
        ([0, 0, 0, 0], [0, 0, 0, 0]),
        ([0, 0, 0, 0], [0, 0, 0, 0]),
    ]
    pairs = [tuple(torch.tensor(each, dtype=torch.uint8) for each in case) for case in cases]
    table = {"lesion": summed_overlaps(overlaps(pairs, 1))[0]}
    assert segmentation.dice(table) == pytest.approx((2 * 1 / 4 + 0) / 2)
    assert segmentation.false_alarm_rate(table) == pytest.approx(1 / 3)


def test_check_counts_structures_and_names_every_mask_that_does_not_fit(command, tmp_path):
    data = write_masked_federation(tmp_path / "masked")
    result = command("check", data, "--task", "segmentation", "--json")
    assert result.code == 0
    assert json.loads(result.out)["sites"]["east"]["classes"] == {"green": 16, "red": 16}
    Image.new("L", (5, 5)).save(data / "east" / "1_mask.png")
    Image.new("L", (48, 32), 9).save(data / "north" / "1_mask.png")
    result = command("check", data, "--set", "task=segmentation", "--json")
    east, north = (json.loads(result.out)["sites"][n]["problems"][0] for n in ("east", "north"))
    assert (result.code, "does not fit" in east, "no structure: 9" in north) == (2, True, True)
