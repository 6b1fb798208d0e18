import csv
import io

import numpy as np
import pytest
from PIL import Image

from sites.cases.likeness import copies, picture_of
from sites.imaging import Scan
from tests.helpers import shared


def picture(image):
    pixels = np.asarray(image, np.float32)
    return picture_of(Scan(pixels=pixels.reshape(1, *pixels.shape[:2], -1)))


def saved_again(image, quality, scale=1):
    file = io.BytesIO()
    size = (round(image.width * scale), round(image.height * scale))
    image.resize(size, Image.Resampling.LANCZOS).save(file, "JPEG", quality=quality)
    return Image.open(file)


def pairs(images):
    return {tuple(sorted(pair)) for pair in copies([*map(picture, images)])}


@pytest.mark.parametrize(("quality", "scale"), [(90, 1), (60, 1), (85, 0.6)])
def test_real_lesions_are_known_again_and_none_is_taken_for_another(quality, scale):
    site = shared("data/skin_dermoscopy/ham_queensland")
    with (site / "labels.csv").open() as table:
        images = [Image.open(site / row["file"]) for row in list(csv.DictReader(table))[:80]]
    again = [saved_again(image, quality, scale) for image in images]
    assert pairs(images + again) == {(index, 80 + index) for index in range(80)}


def test_pictures_that_share_their_anatomy_are_no_copies_but_a_copy_among_them_is():
    rng, (rows, columns) = np.random.default_rng(0), np.mgrid[:128, :128]
    atlas = 60 + 120 * (np.hypot(rows - 64, columns - 64) < 40)
    images = [Image.fromarray(rng.normal(atlas, 1.5).astype(np.uint8)) for _ in range(40)]
    assert pairs([*images, saved_again(images[3], 100)]) == {(3, 40)}


def test_different_scans_on_one_scanners_screen_are_no_copies():
    rng = np.random.default_rng(0)
    screen = Image.fromarray(255 * (rng.random((30, 40)) > 0.8).astype(np.uint8)).resize((800, 600))
    images = [screen.copy() for _ in range(6)]
    for image in images:
        scan = Image.fromarray(rng.integers(0, 255, (20, 20), np.uint8)).resize((320, 240))
        image.paste(scan, (240, 180))
    assert pairs([*images, saved_again(images[2], 75)]) == {(2, 6)}


def test_grey_is_the_same_in_colour_and_flat_pictures_differ():
    grey = Image.fromarray(np.random.default_rng(0).integers(0, 255, (9, 9), np.uint8))
    flat = [Image.new("L", (9, 9), value) for value in (10, 200)]
    assert pairs([grey, grey.convert("RGB"), *flat]) == {(0, 1)}
