"""Which scans are fit to learn from and to judge."""

import nibabel as nib
import numpy as np
import pytest
from PIL import Image

from fedsim.errors import InputError
from fedsim.settings.sections import ImageSettings
from sites.cases.intensities import each_frame
from sites.cases.reading import read_case, reread_case
from sites.catalogue.case import Case
from sites.imaging import read_scan
from tests.sites.imaging.builders import PHANTOM, RAMP, image, save, save_all, slices


def read(path, reader=read_case, every_frame=False, **settings):
    options = {"every_frame": True} if every_frame else {}
    return reader(path.parent, Case(path.name, ""), ImageSettings(**settings), **options)


@pytest.mark.parametrize("colour", ["black", "white", "red"])
def test_a_picture_of_one_colour_is_refused_and_one_pixel_saves_it(tmp_path, colour):
    picture, path = Image.new("RGB", (9, 7), colour), tmp_path / "a.png"
    picture.save(path)
    with pytest.raises(InputError, match=r"a\.png is blank"):
        read(path)
    assert read(path, reread_case).frames == 1
    picture.putpixel((8, 6), (1, 2, 3))
    picture.save(path)
    assert read(path).notes == ()


@pytest.mark.parametrize(
    ("voxels", "affine", "cause"),
    [
        (PHANTOM, None, "left and right may be swapped. Convert"),
        (PHANTOM * 0, np.eye(4), "is blank"),
        (PHANTOM * np.nan, np.eye(4), "is blank"),
    ],
)
def test_an_unfit_volume_is_read_but_is_no_case(tmp_path, voxels, affine, cause):
    nib.save(nib.Nifti1Image(voxels, affine), path := tmp_path / "a.nii")
    assert read_scan(path).is_volume
    with pytest.raises(InputError, match=cause):
        read(path)


def test_a_scan_that_its_window_hides_is_refused(tmp_path):
    path = save(image(RAMP + 1000, Modality="CT", WindowCenter=9000, WindowWidth=9), tmp_path / "a")
    with pytest.raises(InputError, match=r"from 1000 to 2100.*image\.window"):
        read(path)
    with pytest.raises(InputError, match=r"window hides everything.*use_file_window=false"):
        read(path, use_file_window=True)
    assert read(path, window=(1500, 1000)).notes == ()


@pytest.mark.parametrize(
    ("stride", "thickness", "stated", "lacks"),
    [
        (2, 1.5, 1.5, True),
        (1, 1.5, 1.5, True),  # Numbered again after the loss.
        (2, 3, 1.5, True),  # They overlapped.
        (2, 1.5, None, True),
        (3, None, None, True),
        (None, 1.5, None, True),
        (1, 1, None, False),  # Thin slices far apart, as for the lung.
        (1, 1.5, 3, False),
        (1, 2.5, 0.5, False),  # The gap, given as the spacing.
        (1, 3, 1, False),
        (2, 3, None, False),  # One of two echoes.
        (2, 1.5, 3, False),
        (10, None, None, False),
    ],
)
def test_slices_missing_at_even_steps_are_told_from_true_gaps(
    tmp_path, stride, thickness, stated, lacks
):
    """They lie 3 mm apart."""
    series = slices(SliceThickness=thickness, SpacingBetweenSlices=stated)
    for place, dataset in enumerate(series):
        dataset.InstanceNumber = stride and 1 + stride * place
    folder = save_all(series, tmp_path / "scan")
    if lacks:
        with pytest.raises(InputError, match=r"slices are missing.*Export the whole series"):
            read(folder)
    else:
        assert read(folder).notes == ()


def test_a_loop_says_which_frame_stands_for_it_and_gives_the_others(tmp_path):
    path = save(image(np.stack([RAMP, RAMP * 0, RAMP + 7]), FrameTime=40), tmp_path / "a")
    with pytest.raises(InputError, match=r"middle frame.*is blank.*image\.frame"):
        read(path)
    assert read(path, frame="last").notes == (
        "It is a loop, and its last frame alone stands for it.",
    )
    loop = read(path, every_frame=True)
    frames = dict(each_frame(loop, ImageSettings()))
    assert (list(frames), loop.notes) == ([0, 2], ())
    np.testing.assert_array_equal(frames[2].pixels[..., 0], [RAMP + 7])
    assert np.shares_memory(frames[2].pixels, loop.pixels)
