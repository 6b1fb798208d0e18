from datetime import date

import pytest
from pydicom import uid

from fedsim.errors import InputError
from sites.imaging.dicom.headers import DicomHeader, matches_series, read_header, read_tag
from sites.imaging.formats import detect_format, scan_files
from tests.sites.imaging.builders import RAMP, enhanced, image, save, slices


@pytest.mark.parametrize("syntax", [uid.ImplicitVRLittleEndian, uid.DeflatedExplicitVRLittleEndian])
def test_a_header_is_read_without_usable_pixels(tmp_path, syntax):
    dataset = slices(
        PatientID="007 ",
        StudyDate="20190524",
        AccessionNumber="A1",
        StudyInstanceUID="1.2",
        SeriesNumber=4,
        SeriesDescription="Liver",
        Manufacturer="Acme",
        PixelData=b"",
    )[0]
    dataset.file_meta.TransferSyntaxUID = syntax
    assert read_header(save(dataset, tmp_path / "a")) == DicomHeader(
        patient_id="007",
        study_date=date(2019, 5, 24),
        accession="A1",
        study_uid="1.2",
        series_uid="1.2.3",
        series_number="4",
        series_description="Liver",
        modality="CT",
        scanner="Acme",
        frames=1,
        is_placed=True,
    )


def test_an_enhanced_file_is_placed_and_a_picture_is_not(tmp_path):
    picture = read_header(save(image(RAMP, StudyDate=""), tmp_path / "a"))
    volume = read_header(save(enhanced(slices()), tmp_path / "b"))
    assert (picture.is_placed, picture.study_date) == (False, None)
    assert (volume.is_placed, volume.frames) == (True, 6)


def test_doses_masks_and_other_files_have_no_header(tmp_path):
    dose = save(image(RAMP, SOPClassUID=uid.RTDoseStorage), tmp_path / "dose")
    mask = save(image(RAMP, SOPClassUID=uid.SegmentationStorage), tmp_path / "mask")
    (table := tmp_path / "bmi.dcm").write_text("BMI,label\n" * 60)
    assert [read_header(file) for file in (dose, mask, table)] == [None] * 3
    assert [detect_format(file) for file in (dose, table, tmp_path)] == ["DICOM", None, None]
    assert scan_files(tmp_path) == [dose, mask]


def test_digits_match_the_series_number_only():
    header = DicomHeader(series_uid="1.2.3", series_number="04", series_description="Ax T2")
    wanted = ["4", "1.2.3", "t2", "2", "1.2", ""]
    assert [matches_series(header, series) for series in wanted] == [True] * 3 + [False] * 3


def test_a_tag_is_named_by_keyword_or_number(tmp_path):
    path = save(image(RAMP, StationName="CT2", ImageType=["A", "B"]), tmp_path / "a")
    for name in ("StationName", "station name", "(0008,1010)", "0x00081010"):
        assert read_tag(path, name) == "CT2"
    assert (read_tag(path, "ImageType"), read_tag(path, "InstitutionName")) == ("A\\B", "")
    with pytest.raises(InputError, match="Did you mean 'StationName'"):
        read_tag(path, "StatoinName")
