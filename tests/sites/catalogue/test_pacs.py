from datetime import date

import numpy as np
import pytest
from pydicom import Dataset
from pydicom.uid import CTImageStorage, ExplicitVRLittleEndian, generate_uid

from fedsim.errors import InputError
from fedsim.settings.sections import Settings
from sites.cases.reading import read_case
from sites.catalogue.spec import SiteSpec
from sites.catalogue.survey import list_cases, survey
from sites.gate import admit_site
from tests.sites.imaging.builders import enhanced, save, slices


def write_series(folder, study, number=1, description="Axial", slices=3, **tags):
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng([study, number])
    for index in range(slices):
        image = Dataset()
        image.update(
            {
                "SOPClassUID": CTImageStorage,
                "SOPInstanceUID": generate_uid(),
                "Modality": "CT",
                "PatientID": f"P{study}",
                "StudyDate": f"2020030{study}",
                "AccessionNumber": f"00{study}",
                "StudyInstanceUID": f"1.2.{study}",
                "SeriesInstanceUID": f"1.2.{study}.{number}",
                "SeriesNumber": number,
                "SeriesDescription": description,
                "ImagePositionPatient": [0, 0, index],
                "ImageOrientationPatient": [1, 0, 0, 0, 1, 0],
                "PixelSpacing": [1, 1],
                **tags,
            }
        )
        image.set_pixel_data(rng.integers(0, 999, (4, 4), dtype=np.uint16), "MONOCHROME2", 16)
        image.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
        image.save_as(folder / f"IM{study}{number}{index}", enforce_file_format=True)


def export(folder, table, **entry):
    for study in (1, 2):
        write_series(folder / "export", study)
        write_series(folder / "export", study, 2, "Scout", slices=1)
    (folder / "labels.csv").write_text(table)
    return SiteSpec(name="north", path=folder, **entry)


@pytest.mark.parametrize(
    ("table", "series"),
    [
        ("Accession Number,label\n001,x\n002,y\n009,x", "axial"),
        ("StudyInstanceUID,label\n1.2.1,x\n1.2.2,y\n1.2.9,x", "1"),
        ("accession,Series UID,label\n001,1.2.1.1,x\n002,1.2.2.1,y\n001,1.2.1.9,x", None),
    ],
)
def test_rows_find_their_series_with_its_patient_and_date(tmp_path, table, series):
    manifest = admit_site(export(tmp_path, table, series=series), Settings()).manifest
    assert [(case.label, case.patient_id, case.parts) for case in manifest.cases] == [
        ("x", "P1", ("export/IM110", "export/IM111", "export/IM112")),
        ("y", "P2", ("export/IM210", "export/IM211", "export/IM212")),
    ]
    assert manifest.earliest() == date(2020, 3, 1)
    assert (manifest.is_volume, manifest.left_out) == (True, {"unmatched": 1})


@pytest.mark.parametrize(
    ("table", "series", "message"),
    [
        ("accession,label\n001,x", None, "2 series to choose from: 1 'Axial', 2 'Scout'"),
        ("accession,label\n001,x", "coronal", "no DICOM image of the series 'coronal'"),
        ("accession,label\n001,x\n001,y", "axial", "conflicting labels"),
    ],
)
def test_what_is_ambiguous_or_matches_nothing_is_refused(tmp_path, table, series, message):
    with pytest.raises(InputError, match=message):
        list_cases(export(tmp_path, table, series=series))


def test_the_table_overrules_the_tags(tmp_path):
    table = "accession,label,patient,date\n001,x,Q,2023\n002,y,,"
    cases = list_cases(export(tmp_path, table, series="axial"))
    assert [(c.patient_id, c.acquired) for c in cases] == [("Q", date(2023, 1, 1)), ("P2", None)]


def test_the_filter_picks_from_a_folder_that_a_row_names(tmp_path):
    write_series(tmp_path / "one", 3)
    write_series(tmp_path / "one", 3, 2, "Thin", slices=2)
    (case,) = list_cases(export(tmp_path, "file,label\none,x", series="thin"))
    assert case.parts == ("one/IM320", "one/IM321")


def test_in_class_folders_a_series_is_one_case_and_ultrasound_stills_are_not(tmp_path):
    write_series(tmp_path / "cyst" / "first", 1)
    write_series(tmp_path / "mass" / "second", 2, slices=2, Modality="US")
    (tmp_path / "cyst" / "first" / "preview.jpg").touch()
    cases = list_cases(SiteSpec(name="north", path=tmp_path))
    assert [(case.file, case.label, case.patient_id, case.acquired.day) for case in cases] == [
        ("cyst/first", "cyst", "P1", 1),
        ("mass/second/IM210", "mass", "P2", 2),
        ("mass/second/IM211", "mass", "P2", 2),
    ]


def test_what_an_anonymiser_left_is_no_patient_and_no_date(tmp_path):
    for study in (1, 2):
        write_series(tmp_path / "x", study, slices=1, PatientID="ANONYMOUS", StudyDate="19000101")
    cases = list_cases(SiteSpec(name="north", path=tmp_path))
    assert len({case.patient for case in cases}) == 2
    assert [case.acquired for case in cases] == [None, None]


def test_a_damaged_file_is_not_passed_over(tmp_path):
    write_series(tmp_path / "x", 1, slices=1)
    (tmp_path / "x" / "broken.dcm").write_text("not DICOM")
    (problem,) = survey(SiteSpec(name="north", path=tmp_path)).unreadable
    assert "broken.dcm" in problem


def test_a_whole_description_wins_over_a_part(tmp_path):
    write_series(tmp_path / "export", 1, 3, "Axial thin")
    listing = survey(export(tmp_path, "accession,label\n001,x\n002,y", series="axial"))
    assert [case.parts[0] for case in listing.cases] == ["export/IM110", "export/IM210"]
    assert listing.problems == listing.warnings == []


@pytest.mark.parametrize("table", [None, "accession,label\n001,x\n002,y"])
def test_a_filter_that_picks_different_scans_is_doubted(tmp_path, table):
    write_series(tmp_path / "x" / "first", 1, description="T2")
    write_series(tmp_path / "y" / "second", 2, description="T2 FLAIR")
    if table:
        (tmp_path / "labels.csv").write_text(table)
    (warning,) = survey(SiteSpec(name="north", path=tmp_path, series="T2")).warnings
    assert "'T2' (1), 'T2 FLAIR' (1)" in warning


def test_a_worklists_count_of_images_names_no_file(tmp_path):
    table = "Accession,Diagnosis,Images\n001,x,3\n002,y,3"
    assert [len(case.parts) for case in list_cases(export(tmp_path, table, series="1"))] == [3, 3]


def test_a_preview_is_not_taken_for_the_series_of_its_name(tmp_path):
    write_series(tmp_path / "series" / "p1", 1)
    (tmp_path / "p1.jpg").touch()
    with pytest.raises(InputError, match=r"could be p1\.jpg, series/p1"):
        list_cases(export(tmp_path, "file,label\np1,x"))


def write_enhanced(folder, *parts):
    """A file for each of `parts`, (series number, slices), in one study."""
    for index, (number, part) in enumerate(parts):
        file = enhanced(part)
        file.AccessionNumber, file.SeriesDescription = "A1", f"T2 take {number}"
        file.SeriesInstanceUID = f"1.2.{number}"
        save(file, folder / f"IM{index}")
    (folder / "labels.csv").write_text("accession,label\nA1,x")
    return SiteSpec(name="north", path=folder, series="T2")


def test_a_series_of_several_enhanced_files_is_one_volume(tmp_path):
    (case,) = list_cases(write_enhanced(tmp_path, (1, slices()[:3]), (1, slices()[3:])))
    assert read_case(tmp_path, case, Settings().image).pixels.shape == (4, 5, 6)


def test_a_filter_that_fits_two_enhanced_volumes_is_refused(tmp_path):
    with pytest.raises(InputError, match="2 series to choose from"):
        list_cases(write_enhanced(tmp_path, (1, slices()), (2, slices())))
