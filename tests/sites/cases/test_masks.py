import json

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, ImageFilter

from fedsim.errors import InputError
from fedsim.settings.sections import ImageSettings, Settings, VolumeSettings
from fedsim.tasks.segmentation import overlaps as segmentation
from fedsim.tasks.segmentation.overlaps import of_each as overlaps
from fedsim.tasks.segmentation.overlaps import summed_overlaps
from sites.cases.masks.legend import Legend, make_legend, read_mask
from sites.cases.masks.values import inspect_mask
from sites.cases.reading import reread_case
from sites.catalogue.case import Case
from sites.catalogue.spec import SiteSpec
from sites.features.preprocessing import Geometry
from sites.imaging import read_scan
from tests.helpers import write_masked_federation

ONE = np.zeros((40, 60), np.uint8)
ONE[8:24, 8:32] = 1
TWO = ONE.copy()
TWO[28:, 40:] = 2
PALETTE = np.array([[0, 0, 0], [0, 255, 0], [255, 0, 0]], np.uint8)


@pytest.fixture
def read(tmp_path):
    """The structures and labels of a site's one mask, or of the first in a list."""

    def labels(masks, name="mask.png", **structures):
        Image.fromarray(ONE * 99).save(tmp_path / "image.png")
        names = []
        for mask in masks if isinstance(masks, list) else [masks]:
            names.append(f"{len(names)}{name}")
            picture = mask if isinstance(mask, Image.Image) else Image.fromarray(mask)
            picture.save(tmp_path / names[-1])
        return read_site(tmp_path, "image.png", names, structures)

    return labels


def read_site(root, image, masks, structures=None, **settings):
    cases, settings = [Case(image, "", mask=name) for name in masks], ImageSettings(**settings)
    values = [inspect_mask(root, c, reread_case(root, c, settings), settings) for c in cases]
    legend = make_legend(SiteSpec(name="a", path=root, structures=structures or {}), values)
    legend = Legend.model_validate_json(legend.model_dump_json())
    classes = legend.structures(values[0])
    return classes, read_mask(root, cases[0], legend, classes, settings)


def painted(labels, *colours):
    return np.uint8(colours)[labels]


def with_palette(labels, *colours):
    picture = Image.fromarray(labels)
    picture.putpalette(np.uint8(colours).tobytes())
    return picture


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
    disc = np.uint8(np.hypot(*np.ogrid[-40:40, -60:60]) < 25)
    with pytest.raises(InputError, match="blurred"):
        read(Image.fromarray(painted(disc, (68, 1, 84), (253, 231, 36))).reduce(2))


@pytest.mark.parametrize("top", [100, 140, 65535])
def test_blurred_edges_are_cut_at_half_of_any_brightness(read, top):
    shades = np.asarray(Image.fromarray(ONE * 255).filter(ImageFilter.BoxBlur(1))) / 255
    classes, labels = read((shades * top).astype(np.uint16 if top > 255 else np.uint8))
    assert (classes, labels.tolist()) == (["foreground"], (shades > 0.5).tolist())


NOT_ON_BLACK = {
    "colour map": painted(ONE, (68, 1, 84, 255), (253, 231, 36, 255)),
    "red on white": painted(ONE, (255, 255, 255), (255, 0, 0)),
    "palette": with_palette(ONE, (255, 255, 255), (0, 0, 255)),
    "counted from 1": ONE + 1,
    "16 bits": np.uint16([65535, 300])[ONE],
    "a channel each": painted(ONE, (1, 0, 0), (0, 1, 0)),
    "alpha alone": painted(ONE, (0, 0, 0, 0), (0, 0, 0, 255)),
    "black on transparent": painted(ONE, (255, 0), (0, 128)),
    "white in alpha": painted(ONE, (255, 255, 255, 0), (255, 255, 255, 255)),
}


@pytest.mark.parametrize("kind", NOT_ON_BLACK)
def test_the_background_is_no_structure(read, kind):
    classes, labels = read(NOT_ON_BLACK[kind])
    assert (classes, labels.tolist()) == (["foreground"], ONE.tolist())


def test_empty_masks_have_either_background(read):
    drawn = NOT_ON_BLACK["colour map"]
    for empty in (np.broadcast_to(drawn[0, 0], drawn.shape).copy(), ONE * 0):
        classes, labels = read([empty, drawn, drawn], lesion="#fde724")
        assert (classes, labels.any()) == ([], False)


def test_four_channels_are_a_background_and_three_structures(read):
    three = np.where(TWO == 2, 3, TWO)
    classes, labels = read(painted(three, *255 * np.eye(4)))
    assert (classes, labels.tolist()) == (["1", "3"], TWO.tolist())


@pytest.mark.parametrize(
    ("mask", "name", "white"),
    [
        (255 - 255 * ONE, "mask.png", 255),
        (255 - 255 * ONE, "mask.jpg", 255),
        (ONE == 0, "mask.png", 255),
        (1 - ONE, "mask.png", 1),
    ],
)
def test_black_on_white_is_refused_until_the_background_is_named(read, mask, name, white):
    for structures in ({}, {"lesion": white}):
        with pytest.raises(InputError, match=f"background = {white}, or background = 0 if"):
            read(mask, name, **structures)
    assert np.array_equal(read(mask, name, background=white)[1], ONE)
    assert np.array_equal(read(mask, name, lesion=0, background=white)[1], ONE)
    assert np.array_equal(read(mask, name, background=0)[1], 1 - ONE)


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.uint16])
def test_a_tiff_that_is_shown_inverted_is_read_as_stored(tmp_path, dtype):
    Image.fromarray(ONE * 99).save(tmp_path / "image.png")
    tifffile.imwrite(tmp_path / "mask.tif", (ONE * 255).astype(dtype), photometric="miniswhite")
    assert np.array_equal(read_site(tmp_path, "image.png", ["mask.tif"], {"a": 255})[1], ONE)


@pytest.mark.parametrize("dtype", [np.uint16, np.float32])
def test_colours_may_have_more_than_8_bits(tmp_path, dtype):
    Image.fromarray(ONE * 99).save(tmp_path / "image.png")
    tifffile.imwrite(tmp_path / "mask.tif", PALETTE[TWO].astype(dtype) * 257, photometric="rgb")
    classes, labels = read_site(tmp_path, "image.png", ["mask.tif"])
    assert (classes, labels.tolist()) == (["#00ff00", "#ff0000"], TWO.tolist())


def test_a_frame_that_nobody_outlined_is_not_healthy(tmp_path):
    loop = np.zeros((5, *ONE.shape), np.uint8)
    tifffile.imwrite(tmp_path / "loop.tif", loop + ONE, photometric="minisblack")
    loop[0] = ONE
    tifffile.imwrite(tmp_path / "mask.tif", loop, photometric="minisblack")
    with pytest.raises(InputError, match="drawn only in frame 1 of 5"):
        read_site(tmp_path, "loop.tif", ["mask.tif"])
    assert np.array_equal(read_site(tmp_path, "loop.tif", ["mask.tif"], frame="first")[1], ONE)


def test_a_stored_legend_means_what_it_meant(tmp_path):
    tifffile.imwrite(tmp_path / "mask.tif", ONE * 255, photometric="miniswhite")
    legend = Legend.model_validate_json('{"names": {"255": "a"}, "soft": false}')
    labels = read_mask(tmp_path, Case("gone", "", mask="mask.tif"), legend, ["a"], ImageSettings())
    assert np.array_equal(labels, 1 - ONE)


def test_a_structure_may_fill_most_of_the_image(read):
    rows, columns = np.mgrid[-20:20, -30:30]
    disc, below = np.hypot(rows, columns) < 33, rows > -18
    for mask in (disc, below):
        assert mask.mean() > 0.9
        assert np.array_equal(read(mask)[1], mask)
    assert read([np.ones_like(disc), disc, disc])[1].all()


def test_a_few_inverted_masks_are_named(read):
    right, inverted = ONE * 255, 255 - ONE * 255
    with pytest.raises(InputError, match=r"look inverted.*: 2mask.png"):
        read([right, right, inverted])
    for odd in (right, ONE * 0):
        with pytest.raises(InputError, match=r"look inverted.*: 2mask.png"):
            read([inverted, inverted, odd], background=255)


def test_1_and_255_are_one_structure_unless_a_mask_has_both(read):
    assert read([ONE, ONE * 255])[0] == ["foreground"]
    assert read(painted(TWO, 0, 1, 255))[0] == ["1", "255"]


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
        (ONE, {"a": [0, 1]}, "none of these is clearly the background"),
        (ONE * 0 + 255, {}, "Every mask .* is empty"),
        (np.uint8(np.indices(ONE.shape)[1] // 30 + 1), {}, "none of these is clearly"),
        (painted(TWO, (0, 0, 0, 0), (0, 0, 0, 255), (9, 0, 0, 255)), {}, "black and in colour"),
        (painted(TWO, (0, 0, 0, 0), (9, 0, 0, 0), (0, 0, 0, 9)), {}, "in its transparent part"),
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
