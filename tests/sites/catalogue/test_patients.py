"""A patient's images stay together wherever the files say whose they are, and only then."""

from collections import defaultdict

import pytest
from pydicom.uid import generate_uid

from fedsim.settings.sections import Settings
from sites.cases.reading import read_case
from sites.catalogue.spec import SiteSpec
from sites.catalogue.survey import list_cases, survey
from tests.sites.catalogue.test_tables import site
from tests.sites.imaging.builders import RAMP, image, save, slices


def groups(cases):
    found = defaultdict(list)
    for case in cases:
        found[case.patient].append(case.file)
    return sorted(found.values())


def table(folder, ids):
    rows = "".join(f"{index:02}.png,x,{cell}\n" for index, cell in enumerate(ids))
    return list_cases(site(folder, "file,label,patient\n" + rows))


@pytest.mark.parametrize(
    ("one", "other", "is_id"),
    [
        ("patient{}_left.png", "Patient_0{}_right.png", True),
        ("P00{}-1.png", "P00{}-2.png", True),
        ("benign_p{}_a.png", "cyst_p{}_b.png", True),
        ("sub-0{}_T1w.nii.gz", "sub-0{}_T2w.nii.gz", True),
        ("patient {}/a.png", "patient {}/visit 2/p1.png", True),
        ("images/P{}/1.png", "P{}/2.png", True),
        ("A1{}/1.png", "A1{}/later/1.png", False),
        ("batch1/scan{}/p1.png", "batch2/scan{}/p2.png", False),
        ("10{}_left.png", "10{}_right.png", False),
        ("case{}_1.png", "case{}_2.png", False),
    ],
)
@pytest.mark.parametrize("with_table", [False, True])
def test_names_keep_a_patient_together_under_two_classes(tmp_path, one, other, is_id, with_table):
    pairs = [[f"cyst/{one.format(n)}", f"mass/{other.format(n)}"] for n in range(1, 9)]
    files = [file for pair in pairs for file in pair]
    text = "file,label\n" + "".join(f"{file},{file[:4]}\n" for file in files)
    cases = list_cases(site(tmp_path, text if with_table else None, *files))
    assert groups(cases) == pairs
    assert {bool(case.patient_id) for case in cases} == {is_id}


@pytest.mark.parametrize(
    "name",
    [
        *("{label} ({n}).png", "{label}_{n:03}.png", "P10100{n:02}.JPG", "p{n}.png", "{n}.png"),
        *("2019_{n}.png", "pT{half}_{n}.png", "slide_p53_{n}.png", "images/{n}.png"),
        *("201{half}/{n}.png", "{label} type {half}/{n}.png", "img{n}_p1.png"),
    ],
)
def test_names_that_say_nothing_of_patients_join_nobody(tmp_path, name):
    labels = ["cyst"] * 20 + ["mass"] * 20
    files = [f"{c}/{name.format(label=c, n=n, half=n % 2)}" for n, c in enumerate(labels)]
    cases = list_cases(site(tmp_path, None, *files))
    assert len(groups(cases)) == 40
    assert not any(case.patient_id for case in cases)


@pytest.mark.parametrize("name", ["patient{}_a.png", "A{}/a.png", "{}_left.png"])
def test_a_key_outlasts_a_new_class_and_the_loss_of_others(tmp_path, name):
    files = [f"cyst/{name.format(n)}" for n in range(1, 9)]
    before = list_cases(site(tmp_path / "before", None, *files))
    after = list_cases(site(tmp_path / "after", None, f"mass/{name.format(1)}", *files[5:]))
    assert after[-1].patient == before[0].patient


def test_named_patients_in_two_given_splits_are_refused_unless_names_are_off(tmp_path):
    files = ("train/x/patient1.png", "test/x/patient1.png", "test/x/patient2.png")
    (problem,) = survey(site(tmp_path, None, *files)).problems
    assert "test/x/patient1.png and train/x/patient1.png" in problem
    assert "ids_in_names = false" in problem
    assert len(groups(list_cases(site(tmp_path, None, ids_in_names=False)))) == 3


@pytest.mark.parametrize(
    "mark",
    [
        "-do-",
        "same as above.",
        "same as prev",
        '"',
        '""""',
        "''",
        "\u3003",
        "\u201d",
        "ditto",
        "Same",
        "^",
        "do.",
    ],
)
def test_a_ditto_mark_is_the_id_above(tmp_path, mark):
    cases = table(tmp_path, ["A", mark, mark, "B", mark])
    assert [case.patient_id for case in cases] == list("AAABB")


def test_ditto_marks_before_another_column_swallow_no_row(tmp_path):
    cases = list_cases(site(tmp_path, 'file,patient,label\na,A,x\nb,",y\nc,","\nd,B,z'))
    assert [(c.file, c.patient_id, c.label) for c in cases] == [
        *[("a", "A", "x"), ("b", "A", "y"), ("c", "A", "y"), ("d", "B", "z")]
    ]


def test_a_ditto_mark_below_nothing_is_refused(tmp_path):
    (problem,) = survey(site(tmp_path, "file,label,patient\na,x,ditto")).problems
    assert "line 2: the cell under 'patient' is a ditto mark with nothing above" in problem


@pytest.mark.parametrize(
    "filler",
    [
        "000-00-0000",
        "999-99-9999",
        "n.n.",
        "k.A.",
        "no MRN",
        "0",
        "0.0",
        "000",
        "-1",
        "9999",
        "xxx",
        "???",
        "not recorded",
    ],
)
def test_a_placeholder_is_no_id(tmp_path, filler):
    cases = table(tmp_path, ["1", "2", "3", *[filler] * 5])
    assert [case.patient_id for case in cases] == ["1", "2", "3", *[""] * 5]


def test_zero_is_an_id_where_patients_are_counted_from_it(tmp_path):
    assert [case.patient_id for case in table(tmp_path, "001122")] == list("001122")
    doubtful = table(tmp_path, "0001122")[:3]
    assert ({case.patient_id for case in doubtful}, len(groups(doubtful))) == ({""}, 1)


def test_a_row_without_an_id_joins_the_patient_that_its_name_gives(tmp_path):
    text = "file,label,mrn\npatient1_a.png,x,4711\npatient1_b.png,x,0\npatient2_a.png,x,815"
    assert [case.patient_id for case in list_cases(site(tmp_path, text))] == ["4711", "4711", "815"]


def test_spellings_of_an_id_are_one_patient(tmp_path):
    cases = table(
        tmp_path, ["P007", "p 7", "P-007", "\uff30007", "12", "012", "12.0", "1-12", "11-2"]
    )
    assert [len(files) for files in groups(cases)] == [4, 3, 1, 1]


def stills(folder, count=12, **tags):
    for index in range(2 * count):
        own = {name: value.format(index // 2) for name, value in tags.items()}
        still = image(
            RAMP, SeriesInstanceUID=generate_uid(), StudyInstanceUID=f"1.{index // 2}", **own
        )
        save(still, folder / "xy"[index % 2] / f"{index}.dcm")
    return SiteSpec(name="north", path=folder)


@pytest.mark.parametrize(
    ("tags", "is_id"),
    [
        ({"PatientID": "A{}"}, True),
        ({"PatientID": "", "PatientName": "Name^{}"}, True),
        ({"PatientID": "", "PatientName": "Anonymized^^"}, False),
        ({"PatientID": "000000"}, False),
        ({"PatientID": "TRIAL-42"}, False),
    ],
)
def test_dicom_is_grouped_by_patient_or_else_by_study(tmp_path, tags, is_id):
    spec = stills(tmp_path, **tags)
    cases = list_cases(spec)
    (tmp_path / "labels.csv").write_text("file,label\n" + "".join(f"{c.file},x\n" for c in cases))
    for found in (cases, list_cases(spec)):
        assert [len(files) for files in groups(found)] == [2] * 12
        assert {bool(case.patient_id) for case in found} == {is_id}


def test_a_row_without_an_id_joins_the_patient_that_its_tags_give(tmp_path):
    spec = stills(tmp_path, 2, PatientID="A{}")
    rows = "x/0.dcm,x,study-1\ny/1.dcm,y,0\nx/2.dcm,x,study-2\ny/3.dcm,y,"
    (tmp_path / "labels.csv").write_text(f"file,label,patient\n{rows}")
    assert groups(list_cases(spec)) == [["x/0.dcm", "y/1.dcm"], ["x/2.dcm", "y/3.dcm"]]


def scatter(folder, datasets):
    for index, dataset in enumerate(datasets):
        dataset.SeriesInstanceUID, dataset.StudyInstanceUID = generate_uid(), generate_uid()
        save(dataset, folder / f"{index}.dcm")


def test_slices_with_a_uid_each_are_one_volume(tmp_path):
    for name in ("x/first", "y/second"):
        scatter(tmp_path / name, slices())
    cases = list_cases(SiteSpec(name="north", path=tmp_path))
    assert groups(cases) == [["x/first"], ["y/second"]]
    assert read_case(tmp_path, cases[0], Settings().image).pixels.shape == (4, 5, 6)


def test_anonymous_volumes_are_joined_by_their_folders_name(tmp_path):
    for name in ("x/A17", "y/A17", "y/A18"):
        scatter(tmp_path / name, slices())
    cases = list_cases(SiteSpec(name="north", path=tmp_path))
    assert groups(cases) == [["x/A17", "y/A17"], ["y/A18"]]


def test_single_slices_of_different_people_are_not_stacked(tmp_path):
    datasets = slices()
    for dataset, depth in zip(datasets, (0, 2, 30, 75, 91, 160), strict=True):
        dataset.ImagePositionPatient = [0, 0, depth]
    scatter(tmp_path / "x" / "images", datasets)
    assert len(groups(list_cases(SiteSpec(name="north", path=tmp_path)))) == 6


def test_a_word_that_many_rows_share_among_numbers_is_no_id(tmp_path):
    cases = table(tmp_path, [*range(101, 121), *["ontbreekt"] * 8])
    assert [case.patient_id for case in cases[19:]] == ["120"] + [""] * 8


@pytest.mark.parametrize(
    "files",
    [
        [f"x/p{stain}_{n:03}.png" for stain in (16, 53, 63) for n in range(30)],
        [f"x/{year}/{n}.png" for year in range(2015, 2025) for n in range(9)],
    ],
)
def test_stains_and_years_are_no_patients(tmp_path, files):
    assert len(groups(list_cases(site(tmp_path, None, *files)))) == 90
