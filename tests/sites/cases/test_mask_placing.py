"""Masks in NIfTI and DICOM files, whose headers say where they lie."""

import nibabel
import numpy as np
import pytest
from nibabel.affines import from_matvec
from PIL import Image
from scipy.ndimage import uniform_filter

from fedsim.errors import InputError
from tests.sites.cases.test_masks import ONE, TWO, read_site
from tests.sites.imaging import builders

LABELS = np.zeros((12, 14, 8), np.uint8)
LABELS[2:6, 3:9, 1:5], LABELS[7:9, 9:12, 4:7] = 1, 2
AFFINE = from_matvec(np.diag([1.0, 2, 3]), [-40, 7, 100])
LPS = np.diag([-0.2, -0.2, 1, 1])


def nifti(voxels, affine=AFFINE):
    return nibabel.Nifti1Image(voxels, affine)


def moved(*millimetres):
    return from_matvec(np.eye(3), millimetres) @ AFFINE


@pytest.fixture
def read(tmp_path):
    nifti(LABELS * np.float32(50)).to_filename(tmp_path / "image.nii")

    def labels(mask, image="image.nii", structures=None, **settings):
        mask.to_filename(tmp_path / "mask.nii")
        return read_site(tmp_path, image, ["mask.nii"], structures, **settings)[1]

    return labels


VALID = {
    "turned": nifti(LABELS).as_reoriented([[1, -1], [2, 1], [0, -1]]),
    "rounded origin": nifti(LABELS, moved(0.05, 0.05, -0.05)),
    "cropped": nifti(LABELS).slicer[2:10, 1:, 1:7],
    "cropped and turned": nifti(LABELS).slicer[2:10, 1:].as_reoriented([[1, -1], [2, 1], [0, 1]]),
    "padded": nifti(np.pad(LABELS, 1), moved(-1, -2, -3)),
    "one-hot": nifti(np.eye(3, dtype=np.uint8)[LABELS]),
    "one-hot without background": nifti(np.eye(3, dtype=np.float32)[LABELS][..., 1:]),
    "one-hot as a vector": nifti(255 * np.eye(3, dtype=np.uint8)[LABELS][:, :, :, None]),
}


@pytest.mark.parametrize("kind", VALID)
@pytest.mark.parametrize("volume", [None, 0])
def test_a_volumes_mask_is_laid_where_its_header_says(read, kind, volume):
    assert np.array_equal(read(VALID[kind], volume=volume), LABELS)


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (nifti(LABELS, moved(3, 0, 0)), "another origin, 3 mm from"),
        (nifti(LABELS, np.diag([1.0, 2, 3, 1])), "another origin"),
        (nifti(LABELS, AFFINE * [-1, 1, 1, 1]), "another orientation"),
        (nifti(LABELS, AFFINE + 0.2 * np.eye(4, k=1)), "another orientation"),
        (nifti(LABELS, AFFINE * [1, 1, 2, 1]), "its voxels are 1 x 2 x 6 mm"),
        (nifti(LABELS[2:]), "it is 10 x 14 x 8 and the image 12 x 14 x 8"),
        (nifti(LABELS[2:], moved(9, 0, 0)), "outside the image"),
        (nifti(LABELS[2:], moved(90, 0, 0)), "outside the image"),
        (nifti(np.stack([LABELS > 0, LABELS > 1], -1).astype("u1")), "2 volumes that overlap"),
        (nifti(np.eye(3, dtype=np.uint8)[(LABELS + 2) % 3]), "background = 2"),
        (nifti(LABELS / 4), "holds fractions"),
    ],
)
def test_a_mask_that_cannot_be_placed_is_refused(read, mask, message):
    with pytest.raises(InputError, match=message):
        read(mask)


def test_a_mask_for_each_time_follows_its_image(read, tmp_path):
    times = np.stack([LABELS[::-1], LABELS], axis=-1)
    nifti(times).to_filename(tmp_path / "times.nii")
    assert np.array_equal(read(nifti(times), "times.nii", volume=1), LABELS)


def test_labels_that_were_scaled_into_bytes_are_whole_and_probabilities_are_not(read):
    header, names = nifti(LABELS).header, {"a": 1, "b": 12}
    scaled = nibabel.Nifti1Image(np.float64([0, 1, 12])[LABELS], AFFINE, header)
    assert np.array_equal(read(scaled, structures=names), LABELS)
    with pytest.raises(InputError, match="holds fractions"):
        read(nibabel.Nifti1Image(np.float64([0, 0.9, 1])[LABELS], AFFINE, header))


def test_a_volumes_blurred_edges_are_no_structures(read, tmp_path):
    whole = np.pad(np.full((16, 16, 4), 255.0), 4)
    nifti(whole).to_filename(tmp_path / "image.nii")
    blurred = np.rint(uniform_filter(whole, (3, 3, 1))).astype(np.uint8)
    assert np.array_equal(read(nifti(blurred)), blurred > 127)


def test_a_mask_of_a_tilted_series_may_lack_the_tilt(read, tmp_path):
    series = builders.slices(LABELS.astype(np.uint16))
    for index, each in enumerate(series):
        each.ImagePositionPatient = [0, index, 3 * index]
    builders.save_all(series, tmp_path / "series")
    straight = nifti(LABELS[::-1, ::-1], np.diag([-1.0, -2, 3, 1]))
    assert np.array_equal(read(straight, "series"), LABELS)


FLAT = {
    "ITK": nifti(TWO.T[..., None], LPS),
    "two axes": nifti(TWO.T, LPS),
    "rows upside down": nifti(TWO.T[..., None], LPS).as_reoriented([[0, 1], [1, -1], [2, 1]]),
    "an array as it was": nifti(TWO, np.eye(4)),
    "an array transposed": nifti(TWO.T, np.eye(4)),
    "one-hot": nifti(np.eye(3, dtype=np.uint8)[TWO.T[..., None]], LPS),
    "one-hot in three axes": nifti(np.eye(3, dtype=np.uint8)[TWO], np.eye(4)),
}


@pytest.mark.parametrize("kind", FLAT)
def test_a_pictures_mask_may_be_a_nifti_file(read, tmp_path, kind):
    Image.fromarray(ONE * 99).save(tmp_path / "image.png")
    assert np.array_equal(read(FLAT[kind], "image.png"), TWO)


def test_a_flat_nifti_image_and_its_mask_are_turned_alike(read, tmp_path):
    FLAT["ITK"].to_filename(tmp_path / "flat.nii")
    assert np.array_equal(read(FLAT["rows upside down"], "flat.nii"), TWO)


def test_a_square_mask_needs_an_orientation(read, tmp_path):
    Image.fromarray(ONE[:, :40] * 99).save(tmp_path / "image.png")
    assert np.array_equal(read(nifti(ONE[:, :40].T, LPS), "image.png"), ONE[:, :40])
    with pytest.raises(InputError, match="rows cannot be told from its columns"):
        read(nifti(ONE[:, :40], np.eye(4)), "image.png")


def test_the_mask_of_another_slice_is_refused(read, tmp_path):
    def save(name, depth):
        place = {"ImagePositionPatient": [0, 0, depth], "ImageOrientationPatient": builders.AXIAL}
        builders.save(builders.image(TWO, PixelSpacing=[0.2, 0.2], **place), tmp_path / name)

    def at(depth):
        return nifti(TWO.T[..., None], from_matvec(LPS[:3, :3], [0, 0, depth]))

    save("image.dcm", 30)
    save("other.dcm", 33)
    assert np.array_equal(read(at(30), "image.dcm"), TWO)
    assert np.array_equal(read(at(0), "image.dcm"), TWO)
    with pytest.raises(InputError, match="another origin, 3 mm"):
        read(at(33), "image.dcm")
    with pytest.raises(InputError, match="another place"):
        read_site(tmp_path, "image.dcm", ["other.dcm"])
