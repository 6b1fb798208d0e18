"""NRRD and MetaImage, as ITK writes them, against the NIfTI file that it writes of the same."""

import shutil

import numpy as np
import pytest
import SimpleITK as itk
from scipy.spatial.transform import Rotation

import fedsim
from fedsim.errors import InputError
from fedsim.settings.sections import ImageSettings
from sites.cases.reading import case_fingerprint, read_case
from sites.catalogue.case import Case
from sites.imaging import read_scan
from sites.imaging.formats import detect_format
from tests.server.runs.test_volumes import VOLUME
from tests.sites.imaging.builders import PHANTOM

SUFFIXES = [".nrrd", ".nhdr", ".mha", ".mhd"]
NRRD = "NRRD0004\ntype: ushort\ndimension: 3\nsizes: 4 5 6\nendian: little\nencoding: raw\n"
META = "NDims = 3\nDimSize = 4 5 6\nElementType = MET_USHORT\n"
UPRIGHT = "TransformMatrix = -1 0 0 0 -1 0 0 0 1\n"
RAW = PHANTOM.tobytes(order="F")


def oblique(voxels=PHANTOM):
    image = itk.GetImageFromArray(voxels.T)
    image.SetSpacing((1, 2, 3))
    image.SetOrigin((-40, 7, 100))
    image.SetDirection(Rotation.from_euler("xyz", [80, 10, 200], True).as_matrix().ravel())
    return image


def written(image, path, packed=False):
    path.parent.mkdir(exist_ok=True)
    itk.WriteImage(image, path, packed)
    return path


def typed(path, header, content=RAW):
    path.write_bytes(header.encode() + content)
    return path


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("dtype", ["u1", "i2", "u4", "i8", "f4"])
def test_a_volume_reads_as_its_nifti_does(tmp_path, suffix, packed, dtype):
    image = oblique(PHANTOM.astype(dtype))
    scan = read_scan(written(image, tmp_path / f"ärm{suffix}", packed))
    nifti = read_scan(written(image, tmp_path / "arm.nii"))
    assert np.array_equal(scan.pixels, nifti.pixels)
    assert np.allclose(scan.affine, nifti.affine, atol=1e-4)
    assert scan.spacing == pytest.approx(nifti.spacing)
    assert (scan.notes, scan.is_8_bit) == ((), nifti.is_8_bit)


@pytest.mark.parametrize("suffix", [".nrrd", ".mha"])
def test_a_single_slice_is_the_picture_that_it_was_made_of(tmp_path, suffix):
    picture = np.arange(12, dtype=np.uint8).reshape(3, 4)
    for pixels in (picture, picture[None]):
        written(itk.GetImageFromArray(pixels), tmp_path / f"flat{suffix}")
        scan = read_case(tmp_path, Case(f"flat{suffix}", ""), ImageSettings())
        assert np.array_equal(scan.pixels[0, ..., 0], picture)


@pytest.mark.parametrize("suffix", [".nrrd", ".mha"])
@pytest.mark.parametrize("join", [itk.Compose, itk.JoinSeries])
def test_one_of_several_volumes_must_be_chosen(tmp_path, suffix, join):
    path = written(join([oblique(), oblique(PHANTOM + 7)]), tmp_path / f"two{suffix}")
    with pytest.raises(InputError, match="holds 2 volumes"):
        read_scan(path)
    alone = read_scan(written(oblique(PHANTOM + 7), tmp_path / "one.nii"))
    assert np.array_equal(read_scan(path, volume=1).pixels, alone.pixels)


@pytest.mark.parametrize(
    ("header", "content"),
    [
        (NRRD + "space: RAS\nspace directions: (1,0,0) (0,1,0) (0,0,1)\n\n", RAW),
        (
            NRRD + "space: left-anterior-superior\nspace directions: (-1,0,0) (0,1,0) (0,0,1)\n\n",
            RAW,
        ),
        (
            NRRD + 'space: LPS\nspace units: "cm" "cm" "cm"\n'
            "space directions: (-0.1,0,0) (0,-0.1,0) (0,0,0.1)\n\n",
            RAW,
        ),
        ((META + UPRIGHT + "ElementDataFile = LOCAL\n").replace("\n", "\r\n"), RAW),
        (META + UPRIGHT + "HeaderSize = -1\nElementDataFile = Local\n", b"padding" + RAW),
        (
            META + UPRIGHT + "ElementByteOrderMSB = True\nElementDataFile = LOCAL\n",
            PHANTOM.byteswap().tobytes(order="F"),
        ),
    ],
    ids=["RAS", "LAS", "centimetres", "Windows", "at the end", "big-endian"],
)
def test_other_programs_headers(tmp_path, header, content):
    scan = read_scan(typed(tmp_path / "no-suffix", header, content))
    assert np.array_equal(scan.pixels, PHANTOM)
    assert (scan.spacing, scan.notes) == (pytest.approx((1, 1, 1)), ())


@pytest.mark.parametrize("header", [NRRD + "\n", META + "ElementDataFile = LOCAL\n"])
def test_a_volume_without_an_orientation_is_not_learnt_from(tmp_path, header):
    typed(tmp_path / "bare", header)
    with pytest.raises(InputError, match="left and right may be swapped"):
        read_case(tmp_path, Case("bare", ""), ImageSettings())


@pytest.mark.parametrize("suffix", [".nrrd", ".mha"])
def test_damaged_voxels_are_never_read_as_others(tmp_path, suffix, capfd):
    noise = oblique(np.random.default_rng(0).integers(0, 999, (4, 5, 6)).astype("u2"))
    plain = written(noise, tmp_path / f"plain{suffix}").read_bytes()
    packed = written(noise, tmp_path / f"packed{suffix}", packed=True).read_bytes()
    flipped = packed[:-60] + bytes([packed[-60] ^ 255]) + packed[-59:]
    for content in (plain[:-2], plain + b"..", packed[:-60], flipped, plain[:90]):
        with pytest.raises(InputError, match=r"bad\b.* is (damaged|cut short)"):
            read_scan(typed(tmp_path / f"bad{suffix}", "", content))
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("header", [NRRD + "\n", META + "ElementDataFile = LOCAL\n"])
def test_a_volume_past_the_limits_is_refused_by_its_header(tmp_path, header):
    with pytest.raises(InputError, match="too large"):
        read_scan(typed(tmp_path / "huge", header.replace("4 5 6", "4000 5000 600")))


@pytest.mark.parametrize("header", [NRRD + "data file: {}\n", META + "ElementDataFile = {}\n"])
def test_a_header_leads_only_to_a_file_beside_it(tmp_path, header):
    (tmp_path / "site").mkdir()
    elsewhere = typed(tmp_path / "other.raw", "")
    for name in (elsewhere, "../other.raw", "other.raw", "LIST"):
        with pytest.raises(InputError, match="one file of voxels in the same folder"):
            read_scan(typed(tmp_path / "site" / "head", header.format(name), b""))
    assert read_scan(typed(tmp_path / "head", header.format("./other.raw"), b"")).is_volume


@pytest.mark.parametrize("suffix", [".nhdr", ".mhd"])
def test_the_voxels_beside_a_header_are_part_of_its_case_and_no_case_themselves(tmp_path, suffix):
    header = written(oblique(), tmp_path / f"arm{suffix}")
    before = case_fingerprint(tmp_path, Case(header.name, ""))
    typed(tmp_path / "arm.raw", "", b"\xff\xd8\xff" + RAW[3:])  # As a JPEG begins.
    assert case_fingerprint(tmp_path, Case(header.name, "")) != before
    assert detect_format(tmp_path / "arm.raw") is None
    with pytest.raises(InputError, match=r"Name the \.mhd or \.nhdr"):
        read_scan(tmp_path / "arm.raw")


def test_sites_in_class_folders_train_and_predict_as_with_nifti(simulate, command, tmp_path):
    rng = np.random.default_rng(0)
    for site, suffix in (("a", ".mhd"), ("b", ".nrrd")):
        (tmp_path / "data" / site).mkdir(parents=True)
        for index, label in enumerate(["small", "large"] * 10):
            voxels = rng.normal(100, 5, (12, 12, 6))
            voxels[: 3 if label == "small" else 9] += 200
            path = tmp_path / "data" / site / label / f"{site}{index}{suffix}"
            written(oblique(voxels.astype("i2")), path)
    checked = command("check", tmp_path / "data")
    assert "MetaImage" in checked.out
    assert ".raw" not in checked.out + checked.err
    report = simulate(tmp_path / "data", VOLUME, schedule="shuffled")
    assert report["summary"]["final_balanced_accuracy"] == 1

    command("export", "--to", tmp_path / "model")
    new = shutil.copytree(tmp_path / "data" / "a" / "large", tmp_path / "new")
    written(itk.ReadImage(new / "a1.mhd"), new / "a1.nii.gz")
    rows = fedsim.load_model(tmp_path / "model").predict(new)
    assert [row["error"] for row in rows] == [None] * 11
    assert rows[0]["probabilities"] == pytest.approx(rows[1]["probabilities"], abs=1e-5)
