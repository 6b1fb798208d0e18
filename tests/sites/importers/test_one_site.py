from itertools import product
from pathlib import Path

import pytest
from pydicom import Dataset
from pydicom.dataset import FileMetaDataset
from pydicom.uid import CTImageStorage, ExplicitVRLittleEndian, generate_uid

from fedsim.errors import InputError
from sites.catalogue.federation import read_federation
from sites.catalogue.survey import list_cases
from tests.sites.importers.layouts import touch, write


def stems(result):
    return [
        (name, [Path(case.file).stem for case in list_cases(spec)])
        for name, spec in result.specs.items()
    ]


def dicom(path, slice_number=0, **tags):
    image = Dataset()
    image.file_meta = FileMetaDataset()
    image.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    image.SOPClassUID, image.SOPInstanceUID, image.Modality = CTImageStorage, generate_uid(), "CT"
    image.ImagePositionPatient = [0, 0, slice_number]
    image.ImageOrientationPatient = [1, 0, 0, 0, 1, 0]
    image.update(tags)
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save_as(path, enforce_file_format=True)


@pytest.fixture
def north(source):
    write(
        source / "north/labels.csv",
        "Filename;Diagnosis;Patient ID;Date;Ward;Note",
        "a;Benign;007;2021-06-30;Ward B;=A1",
        "b;malignant;008;2021-07-01;ward b ;",
        "c;benign;007;2018-01-01;CON;",
        "d;benign;009;;;",
        "e;;010;2020-01-01;CON;",
        "gone.png;benign;011;2020-01-01;CON;",
    )
    touch(source / "north/images", [f"{name}.png" for name in "abcde"])
    return source / "north"


def test_a_column_gives_sites_in_order_of_their_dates(north, imported):
    result = imported("site", north.parent, by_column="ward")
    assert stems(result) == [("site-CON", ["c"]), ("Ward-B", ["a", "b"])]
    assert {spec.hospital for spec in result.specs.values()} == {"north"}
    case = list_cases(result.specs["Ward-B"])[0]
    assert (case.label, case.patient_id, str(case.acquired)) == ("benign", "007", "2021-06-30")
    assert (result.specs["Ward-B"].path / case.file).samefile(north / "images/a.png")
    assert result.rows["Ward-B"][0]["Note"] == "'=A1"
    for words in ("is a chronology", "1 row without a label", "1 row without a value", "found: 1"):
        assert words in result.out


def test_a_cut_date_starts_the_later_site(north, imported):
    result = imported("site", north, cut_dates=["2021-07", "2019"])
    assert stems(result) == [
        ("before-2019-01-01", ["c"]),
        ("2019-01-01-to-before-2021-07-01", ["a"]),
        ("from-2021-07-01", ["b"]),
    ]


def test_a_date_on_either_side_of_the_cut_needs_its_order(source, imported):
    write(source / "s/labels.csv", "file,label,date", "a,x,01/01/2019", "b,x,03/08/2020")
    touch(source / "s", ["a.png", "b.png"])
    with pytest.raises(InputError, match="date_order"):
        imported("site", source / "s", cut_dates=["2020-06"])
    write(source / "federation.toml", "[sites.s]", 'date_order = "dmy"')
    result = imported("site", source / "s", cut_dates=["2020-06"])
    assert stems(result) == [("before-2020-06-01", ["a"]), ("from-2020-06-01", ["b"])]


def test_what_the_federation_says_of_the_site_carries_over(source, imported):
    rows = ["a.png,MEL,old,x,1,top", "b.png,nv,old,y,2,top", "c.png,nv,old,y,2,top"]
    write(source / "s/labels.csv", "file,Befund,label,room,patient,subset", *rows)
    touch(source / "s", ["a.png", "b.png", "c.png"])
    write(
        source / "federation.toml",
        "synthetic = true",
        'aliases = { MEL = "melanoma" }',
        'sites.s = { hospital = "general", columns = { label = "Befund", split = "" } }',
    )
    result = imported("site", source / "s", by_column="room")
    assert result.sizes == [("y", 2), ("x", 1)]
    spec = result.specs["x"]
    assert (list_cases(spec)[0].label, spec.hospital, spec.synthetic) == (
        "melanoma",
        "general",
        True,
    )
    assert "not a chronology" in result.out


def test_a_tag_cuts_class_folders_of_series(source, imported):
    for number, (label, station) in enumerate([("ill", "CT/2"), ("well", "CT/2"), ("ill", "CT1")]):
        tags = {"StationName": station, "PatientID": f"p{number}", "StudyDate": f"202{number}0101"}
        for index in range(2):
            path = source / label / f"scan{number}" / f"{index}.dcm"
            dicom(path, index, SeriesInstanceUID=f"1.2.{number}", **tags)
    touch(source, ["well/photo.png"])
    result = imported("site", by_tag="StationName")
    assert stems(result) == [("CT-2", ["scan0", "scan1"]), ("CT1", ["scan2"])]
    assert result.rows["CT1"][0]["patient_id"] == "p2"
    assert "1 row without the DICOM tag StationName" in result.out


@pytest.mark.parametrize("cut", [{"by_column": "ward"}, {"by_tag": "StationName"}])
def test_series_of_a_flat_pacs_export_stay_whole(source, imported, cut):
    write(source / "labels.csv", "Accession,label,ward", "A0,ill,w0", "A1,well,w1", "A9,ill,w1")
    for number in range(2):
        tags = {"AccessionNumber": f"A{number}", "StationName": f"w{number}", "PatientID": "p"}
        for index in range(3):
            dicom(source / f"IM{index}{number}", index, SeriesInstanceUID=f"1.2.{number}", **tags)
    result = imported("site", **cut)
    [case] = list_cases(result.specs["w1"])
    assert (case.label, case.patient_id, case.parts) == ("well", "p", ("IM01", "IM11", "IM21"))
    assert "1 row matching no DICOM image" in result.out


@pytest.mark.parametrize(
    ("cut", "message"),
    [
        ({}, "one of --by-column"),
        ({"by_column": "Ward", "cut_dates": ["2020"]}, "one of --by-column"),
        ({"by_column": "Wart"}, "Did you mean 'Ward'"),
        ({"by_tag": "StationName"}, "No case .* has the DICOM tag"),
        ({"cut_dates": ["soon"]}, "not a date"),
        ({"cut_dates": ["1999"]}, "as one site"),
    ],
)
def test_a_cut_that_cannot_be_made_is_refused(north, imported, cut, message):
    with pytest.raises(InputError, match=message):
        imported("site", north, **cut)


def test_dealing_keeps_each_patient_at_one_site(north, imported):
    result = imported("site", north, deal=3)
    assert list(result.specs) == ["part-1", "part-2", "part-3"]
    assert sorted(files for _, files in stems(result)) == [["a", "c"], ["b"], ["d"]]


def test_more_sites_than_patients_are_refused(north, imported):
    with pytest.raises(InputError, match="only 3 patients for 4 sites"):
        imported("site", north, deal=4)


def test_the_new_sites_keep_what_the_federation_said_of_the_old(north, imported):
    write(
        north.parent / "federation.toml",
        "settings.image.window = [40, 400]",
        'structures.tumour = [1, "#ff0000"]',
        'sites.north = { min_class_size = 9, group = "ct" }',
    )
    result = imported("site", north, by_column="ward")
    assert read_federation(result.dest).settings == {"image.window": [40, 400]}
    assert [(s.min_class_size, s.group, s.structures) for s in result.specs.values()] == [
        (9, "ct", {"tumour": [1, "#ff0000"]})
    ] * 2


def test_a_label_column_that_was_switched_off_stays_off(source, imported):
    write(source / "federation.toml", 'sites.north.columns.label = ""')
    write(source / "north/labels.csv", "file,mask,Class,Ward", "a,m,x,A", "b,n,y,B")
    touch(source / "north", [f"{name}.png" for name in "abmn"])
    result = imported("site", source / "north", by_column="ward")
    assert [case.label for case in list_cases(result.specs["A"])] == [""]


def test_a_federation_moves_with_its_images(source, north, imported, tmp_path):
    write(source / "pacs/labels.csv", "Accession,label,ward", "A0,ill,w0", "A1,well,w1")
    for number, index in product(range(2), repeat=2):
        tags = {"AccessionNumber": f"A{number}", "SeriesInstanceUID": f"1.2.{number}"}
        dicom(source / f"pacs/IM{index}{number}", index, **tags)
    for name in ("north", "pacs"):
        imported("site", source / name, dest=f"cut-{name}", by_column="ward")
    (moved := tmp_path / "moved").mkdir()
    for name in ("downloads", "cut-north", "cut-pacs"):
        (tmp_path / name).rename(moved / name.replace("cut-", "new-"))
    for name, count in (("new-north", 3), ("new-pacs", 2)):
        sites = read_federation(moved / name).sites
        files = [s.path / (c.parts or [c.file])[0] for s in sites for c in list_cases(s)]
        assert [file.exists() for file in files] == [True] * count


def test_a_stated_encoding_ditto_marks_and_grades_survive_the_cut(source, imported):
    text = "file,label,ward\na,-,\u5317\nb,-,ditto\nc,+,\u5357"
    (source / "labels.csv").write_bytes(text.encode("gbk"))
    touch(source, [f"{name}.png" for name in "abc"])
    with pytest.raises(InputError, match="--encoding"):
        imported("site", by_column="ward")
    result = imported("site", by_column="ward", encoding="gbk")
    assert [case.label for case in list_cases(result.specs["\u5317"])] == ["-", "-"]
