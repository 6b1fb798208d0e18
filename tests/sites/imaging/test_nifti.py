import nibabel as nib
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fedsim.errors import InputError
from sites.imaging import read_scan
from sites.imaging.formats import scan_files
from sites.imaging.volumes import in_file_order
from tests.sites.imaging.builders import PHANTOM, SPACING

RAS = np.diag([*SPACING, 1])
LPS = np.diag([-1.0, -2, 3, 1])
SLA = np.array([[0, -1.0, 0, 0], [0, 0, 2, 0], [3, 0, 0, 0], [0, 0, 0, 1]])


@pytest.fixture
def read(tmp_path):
    def write_and_read(image, name="scan.nii", **options):
        nib.save(image, tmp_path / name)
        return read_scan(tmp_path / name, **options)

    return write_and_read


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz", "a.hdr", "a.img", "a.img.gz"])
@pytest.mark.parametrize(
    ("voxels", "affine"),
    [(PHANTOM, RAS), (PHANTOM[::-1, ::-1], LPS), (PHANTOM[::-1].transpose(2, 0, 1), SLA)],
)
def test_every_storage_order_gives_the_same_volume(read, name, voxels, affine):
    scan = read(nib.Nifti1Image(voxels, affine), name)
    assert_array_equal(scan.pixels, PHANTOM)
    assert scan.spacing == pytest.approx(SPACING)
    assert (scan.format, scan.notes) == ("NIfTI", ())


def test_conflicting_forms_are_refused_and_a_lone_qform_is_used(read):
    image = nib.Nifti1Image(PHANTOM, None)
    image.header.set_qform(LPS, 1)
    assert_array_equal(read(image).pixels, PHANTOM[::-1, ::-1])
    image.header.set_sform(RAS, 2)
    with pytest.raises(InputError, match=r"scan\.nii has a qform and an sform that disagree"):
        read(image)
    image.header.set_sform(LPS @ np.diag([1.1, 1, 1, 1]), 4)
    assert "sform was used" in read(image).notes[0]


@pytest.mark.parametrize(
    ("kind", "name"), [(nib.Nifti1Image, "a.nii"), (nib.AnalyzeImage, "a.hdr")]
)
def test_a_guessed_orientation_is_noted(read, kind, name):
    assert "no orientation" in read(kind(PHANTOM.astype(np.int16), None), name).notes[0]


def test_scaling_is_applied_once_and_units_become_millimetres(read):
    image = nib.Nifti1Image(PHANTOM, RAS)
    image.header.set_slope_inter(0.5, -10)
    image.header.set_xyzt_units("micron", "sec")
    scan = read(image)
    assert_array_equal(scan.pixels, PHANTOM / 2 - 10)
    assert scan.spacing == pytest.approx((0.001, 0.002, 0.003))


@pytest.mark.parametrize("shape", [(4, 5, 6, 2), (4, 5, 6, 1, 2)])
def test_only_true_4d_needs_a_choice(read, shape):
    assert_array_equal(read(nib.Nifti1Image(PHANTOM[..., None], RAS), volume=7).pixels, PHANTOM)
    both = nib.Nifti1Image(np.stack([PHANTOM, PHANTOM + 500], -1).reshape(shape), RAS)
    with pytest.raises(InputError, match=r"2 volumes.*image\.volume"):
        read(both)
    assert_array_equal(read(both, "a.nii.gz", volume=1).pixels, PHANTOM + 500)


def test_undefined_voxels_become_zero_and_are_counted(read):
    scan = read(nib.Nifti1Image(np.array([[[np.nan, 2, np.inf]]]), RAS))
    assert_array_equal(scan.pixels, [[[0, 2, 0]]])
    assert scan.notes[0].startswith("2 voxels")


def test_complex_voxels_are_refused(read):
    with pytest.raises(InputError, match="colour or complex"):
        read(nib.Nifti1Image(PHANTOM.astype(np.complex64), RAS))


@pytest.mark.parametrize(("saved", "renamed"), [("a.nii", "b.nii.gz"), ("a.nii.gz", "b")])
def test_the_name_need_not_match_the_packing(tmp_path, saved, renamed):
    nib.save(nib.Nifti1Image(PHANTOM, RAS), tmp_path / saved)
    assert_array_equal(read_scan((tmp_path / saved).rename(tmp_path / renamed)).pixels, PHANTOM)


@pytest.mark.parametrize(("kept", "lost"), [("a.hdr", "a.img"), ("a.img", "a.hdr")])
def test_a_pair_is_one_scan_and_needs_both_halves(tmp_path, kept, lost):
    nib.save(nib.Nifti1Pair(PHANTOM, RAS), tmp_path / kept)
    assert scan_files(tmp_path / kept) == [tmp_path / "a.hdr", tmp_path / "a.img"]
    (tmp_path / lost).unlink()
    with pytest.raises(InputError, match=f"Put the {lost[1:]} file"):
        read_scan(tmp_path / kept)


def test_a_half_turn_may_be_written_with_few_decimals(tmp_path):
    header = nib.Nifti1Image(PHANTOM, None).header
    header["qform_code"], header["quatern_b"], header["quatern_c"] = 1, 0.70711, 0.70711
    (tmp_path / "a.nii").write_bytes(header.binaryblock + bytes(4) + PHANTOM.tobytes("F"))
    assert_array_equal(read_scan(tmp_path / "a.nii").pixels, PHANTOM.swapaxes(0, 1)[:, :, ::-1])


@pytest.mark.parametrize(
    ("fields", "voxels"),
    [
        ({"dim": [4, 4, 5, 6, 0, 0, 0, 0]}, PHANTOM),
        ({"dim": [3, 4, 5, 0, 0, 0, 0, 0]}, PHANTOM[..., :1]),
        ({"srow_z": 0}, PHANTOM[..., :1]),
        ({"scl_slope": 1, "scl_inter": np.nan}, PHANTOM),
    ],
)
def test_fields_that_a_writer_left_unused_are_no_damage(tmp_path, fields, voxels):
    header = nib.Nifti1Image(voxels, RAS).header
    for name, value in fields.items():
        header[name] = value
    (tmp_path / "a.nii").write_bytes(header.binaryblock + bytes(4) + voxels.tobytes("F"))
    assert_array_equal(read_scan(tmp_path / "a.nii").pixels, voxels)


@pytest.mark.parametrize("affine", [RAS, LPS, SLA])
def test_the_turn_to_ras_can_be_undone(read, affine):
    assert_array_equal(in_file_order(read(nib.Nifti1Image(PHANTOM, affine))), PHANTOM)
