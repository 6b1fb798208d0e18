import shutil

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fedsim.errors import InputError
from sites.imaging import read_scan
from sites.imaging.opening import read_series
from tests.sites.imaging.builders import (
    AXIAL,
    PHANTOM,
    RAMP,
    SPACING,
    enhanced,
    image,
    item,
    save,
    save_all,
    slices,
)


@pytest.mark.parametrize("plane", ["axial", "coronal", "sagittal"])
def test_any_plane_in_any_file_order_gives_the_same_volume(tmp_path, plane):
    scan = read_scan(save_all(slices(plane=plane, WindowCenter=5, WindowWidth=9), tmp_path))
    assert_array_equal(scan.pixels, PHANTOM)
    assert scan.spacing == pytest.approx(SPACING)
    assert (scan.display_range, scan.notes) == (None, ())


def test_each_slice_has_its_own_rescale_in_classic_and_enhanced_files(tmp_path):
    datasets = slices(RescaleIntercept=-10)
    for slope, dataset in enumerate(datasets, 1):
        dataset.RescaleSlope = slope
    one_file = save(enhanced([datasets[k] for k in (3, 0, 5, 1, 4, 2)]), tmp_path / "one.dcm")
    for path in (save_all(datasets, tmp_path / "many"), one_file):
        scan = read_scan(path)
        assert_array_equal(scan.pixels, PHANTOM * np.arange(1, 7) - 10)
        assert scan.spacing == pytest.approx(SPACING)


@pytest.mark.parametrize("modality", ["CT", "MR"])
def test_frames_without_positions_are_frames_and_no_volume(tmp_path, modality):
    dataset = enhanced(slices())
    dataset.Modality = modality
    del dataset.PerFrameFunctionalGroupsSequence
    scan = read_scan(save(dataset, tmp_path / "one.dcm"))
    assert_array_equal(scan.pixels[..., 0], dataset.pixel_array)
    assert (scan.is_volume, scan.spacing, scan.affine) == (False, (2, 1), None)


def test_a_spect_reconstruction_is_a_volume(tmp_path):
    dataset = image(
        np.stack([one.pixel_array for one in slices()[::-1]]),
        ImageType=["ORIGINAL", "PRIMARY", "RECON TOMO", "EMISSION"],
        PixelSpacing=[2, 1],
        SpacingBetweenSlices=-3,
        DetectorInformationSequence=[
            item(ImagePositionPatient=[0, 0, 15], ImageOrientationPatient=AXIAL)
        ],
    )
    assert_array_equal(read_scan(save(dataset, tmp_path / "nm")).pixels, PHANTOM)


@pytest.mark.parametrize("missing", [1, 2, 4])
def test_one_missing_slice_is_refused(tmp_path, missing):
    datasets = slices()
    del datasets[missing]
    with pytest.raises(InputError, match=r"missing slices.*from 3 to 6 mm"):
        read_scan(save_all(datasets, tmp_path))


def test_rounded_positions_and_a_tilted_gantry_are_no_gap(tmp_path):
    datasets = slices()
    for k, dataset in enumerate(datasets):
        dataset.ImagePositionPatient = [0, round(0.2 * k, 1), round(0.625 * k, 1)]
    scan = read_scan(save_all(datasets, tmp_path))
    assert_array_equal(scan.pixels, PHANTOM)
    assert "tilted by 18 degrees" in scan.notes[0]


@pytest.mark.parametrize("copies", [1, 6])
def test_duplicate_slices_are_refused(tmp_path, copies):
    for file in sorted(save_all(slices(), tmp_path).iterdir())[:copies]:
        shutil.copy(file, f"{file} copy")
    with pytest.raises(InputError, match=r"duplicate slices: IM\d, IM\d copy"):
        read_scan(tmp_path, volume=0)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"PixelSpacing": [2, 2]}, "differ in pixel spacing"),
        ({"Rows": 2}, "differ in size"),
        ({"ImageOrientationPatient": [0, 1, 0, 1, 0, 0]}, "differ in orientation"),
        ({"ImagePositionPatient": None}, "no position"),
        ({"PixelData": b"\0\0"}, "damaged"),
    ],
)
def test_the_odd_slice_is_named(tmp_path, change, cause):
    *usual, odd = slices()
    odd.update(change)
    save(odd, save_all(usual, tmp_path) / "stray")
    with pytest.raises(InputError, match=cause) as refusal:
        read_scan(tmp_path)
    assert "stray" in str(refusal.value)


@pytest.mark.parametrize("kept", [0, 400])
def test_a_broken_end_slice_is_not_passed_over(tmp_path, kept):
    *usual, last = slices()
    file = save(last, save_all(usual, tmp_path) / "last.dcm")
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(InputError, match=r"last\.dcm"):
        read_scan(tmp_path)


def test_other_files_are_skipped_and_noted(tmp_path):
    save_all(slices(), tmp_path / "nested")
    save(slices(plane="coronal", ImageType=["DERIVED", "X", "LOCALIZER"])[0], tmp_path / "scout")
    (tmp_path / "readme.txt").write_text("exported on Monday")
    (tmp_path / "._IM0").write_bytes(b"\0\5\x16\7")
    scan = read_scan(tmp_path)
    assert_array_equal(scan.pixels, PHANTOM)
    assert [note.split()[1] for note in scan.notes] == ["readme.txt:", "scout:"]


@pytest.fixture
def study(tmp_path):
    for number, description in enumerate(["T2", "T2 FLAIR", "T1 post"], 1):
        tags = {"SeriesInstanceUID": f"1.9.{number}", "SeriesDescription": description}
        save_all(slices(PHANTOM + number, SeriesNumber=number, **tags), tmp_path, f"S{number}-")
    return tmp_path


@pytest.mark.parametrize(("series", "number"), [("2", 2), ("1.9.3", 3), ("flair", 2), ("t2", 1)])
def test_a_series_is_chosen_by_number_uid_or_description(study, series, number):
    assert_array_equal(read_scan(study, series=series).pixels, PHANTOM + number)


@pytest.mark.parametrize(
    ("series", "cause"), [(None, "3 series"), ("t", "3 series that match"), ("DWI", "no series")]
)
def test_an_unclear_choice_lists_the_series(study, series, cause):
    with pytest.raises(InputError, match=rf"{cause}.*T2 FLAIR.*`series` under \[sites\.NAME\]"):
        read_scan(study, series=series)


def test_listed_files_are_read_as_one_series(study):
    files = sorted(study.glob("S2-*"))
    assert_array_equal(read_series(files).pixels, PHANTOM + 2)
    assert_array_equal(read_series(files[:1]).pixels, read_scan(files[0]).pixels)
    with pytest.raises(InputError, match="3 series"):
        read_series(sorted(study.iterdir()))


@pytest.mark.parametrize("form", ["TemporalPositionIdentifier", "EchoTime", "enhanced"])
def test_4d_needs_a_choice_of_volume(tmp_path, form):
    keyword = "TemporalPositionIdentifier" if form == "enhanced" else form
    datasets = slices(PHANTOM + 500, **{keyword: 10}) + slices(**{keyword: 9})
    save_all([enhanced(datasets)] if form == "enhanced" else datasets, tmp_path)
    for volume in (None, 2, -1):
        with pytest.raises(InputError, match=r"2 volumes.*image\.volume"):
            read_scan(tmp_path, volume=volume)
    assert_array_equal(read_scan(tmp_path, volume=0).pixels, PHANTOM)
    assert_array_equal(read_scan(tmp_path, volume=1).pixels, PHANTOM + 500)


def test_one_place_over_time_is_a_cine_loop(tmp_path):
    place = {"ImagePositionPatient": [0, 0, 0], "ImageOrientationPatient": AXIAL}
    datasets = [image(RAMP + k, TriggerTime=40 * k, **place) for k in range(4)]
    scan = read_scan(save_all(datasets, tmp_path), volume=3)
    assert_array_equal(scan.pixels[..., 0], [RAMP + k for k in range(4)])


def test_slices_that_are_missing_at_even_steps_are_noted(tmp_path):
    series = slices(SpacingBetweenSlices=3)
    assert read_scan(save_all(series, tmp_path / "all")).notes == ()
    (note,) = read_scan(save_all(series[::2], tmp_path / "half")).notes
    assert "lie 6 mm apart, and the header says 3 mm" in note


def test_frames_that_may_be_slices_are_noted(tmp_path):
    assert read_scan(save(image(PHANTOM, FrameTime=40), tmp_path / "loop")).notes == ()
    (note,) = read_scan(save(image(PHANTOM), tmp_path / "capture")).notes
    assert "no positions or times" in note


def test_slices_that_an_anonymiser_gave_a_uid_each_are_one_volume(tmp_path):
    series = slices()
    for number, dataset in enumerate(series):
        dataset.SeriesInstanceUID = dataset.StudyInstanceUID = f"1.9.{number}"
    assert_array_equal(read_scan(save_all(series, tmp_path)).pixels, PHANTOM)
