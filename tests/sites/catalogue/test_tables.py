import csv
import io
import tempfile
import time
from datetime import date, datetime
from pathlib import Path

import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedsim.errors import InputError
from sites.catalogue.case import Case
from sites.catalogue.spec import SiteSpec
from sites.catalogue.survey import list_cases, survey
from sites.catalogue.tables.sheets import MAX_ROWS
from sites.catalogue.values.dates import parse_date

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=120)


def site(folder, text, *files, name="labels.csv", **entry):
    for file in files:
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).touch()
    if text is not None:
        (folder / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return SiteSpec(name="north", path=folder, **entry)


def labels(spec):
    return {case.file: case.label for case in list_cases(spec)}


def workbook(*pages):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for rows in pages:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    return book


@seeded
@given(
    rows=st.lists(
        st.tuples(
            st.sampled_from(["naïve", "none", "a, b", "c; d", 'the "e" sign', "bénin", "größe"]),
            st.sampled_from(["", "007", "7", "Müller", "P 1"]),
            st.dates(date(1990, 1, 1), date(2025, 1, 1)),
        ),
        min_size=1,
        max_size=12,
    ),
    header=st.sampled_from(
        [
            ["file", "label", "patient_id", "acquired"],
            ["Filename", "Diagnosis", "Patient ID", "Date"],
            [" IMAGE ", "Class", "patient", "Study date"],
        ]
    ),
    places=st.permutations(range(4)),
    form=st.sampled_from([",", ";", "\t", "xlsx"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "cp1252", "utf-16"]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    above=st.sampled_from([[], [["Images, by date; 2024"], []], [["Date", "today"], ["Image"]]]),
    spelling=st.sampled_from(["%Y-%m-%d", "%Y/%m/%d", "%Y%m%d", "%d %b %Y", "%B %d, %Y 10:30"]),
    name=st.sampled_from(["scans/{}.png", "scans\\{}.png", "{}", "./SCANS/{}.PNG"]),
    untidy=st.booleans(),
)
def test_a_table_reads_the_same_however_it_is_saved(
    rows, header, places, form, encoding, newline, above, spelling, name, untidy
):
    expected, grid = [], [*above, [header[place] for place in places]]
    for index, (label, patient, day) in enumerate(rows):
        expected.append(Case(f"scans/{index:02}.png", label, patient, day))
        cells = [name.format(f"{index:02}"), label, patient, day.strftime(spelling)]
        if untidy:
            cells[1:3] = f" {label.title()}\xa0", f"{patient} "
            grid.append(["", "", "", ""])
        grid.append([cells[place] for place in places])
    with tempfile.TemporaryDirectory() as folder:
        stated = encoding if encoding == "cp1252" else None
        spec = site(Path(folder), None, *(case.file for case in expected), encoding=stated)
        if form == "xlsx":
            workbook(grid).save(spec.path / "labels.xlsx")
        else:
            text = io.StringIO()
            csv.writer(text, delimiter=form, lineterminator=newline).writerows(grid)
            (spec.path / "labels.csv").write_bytes(text.getvalue().encode(encoding))
        found = list_cases(spec)
    # Where the file system ignores letter case, a name stays as it was typed.
    assert [vars(case) | {"file": case.file.lower()} for case in found] == list(map(vars, expected))


@seeded
@given(st.binary(max_size=60) | st.text('ab1/.,;"\n\t\\', max_size=60).map(str.encode))
def test_any_content_gives_cases_or_a_message(content):
    with tempfile.TemporaryDirectory() as folder:
        listing = survey(site(Path(folder), b"file,label,date\n" + content))
    assert listing.cases or listing.problems


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("file,label\n", "lists no image"),
        ("thing,label\na.png,x", "no column 'file'"),
        ("file,age\na.png,51", "no column 'label'"),
        ("file,label\na.png,N/A", "no row with a label"),
        ("file,Class,Diagnosis\na.png,x,y", "could be 'label': Class, Diagnosis"),
        ("file,label,label\na.png,x,y", "several columns"),
        ("file,label\na.png,naevus, atypical", "line 2: it has more cells"),
        ('file,label,note\na.png,x,"big\nb.png,y,\n', "line 2: a quotation mark"),
        ('file,label,note\na.png,x,"big\nb.png,y,"small\n', "line 2: a quotation mark"),
        ("title\n\nfile,label\n,x", "line 4: the file is blank"),
        ("file,label,patient\na.png,x,1.23457E+15", "rounded an id"),
        ("file,label,split\na.png,x,dev", "'dev' is no split"),
        ("file,label,date\na.png,x,2019-02-30", "'2019-02-30' is not a date"),
        ("file,label\na.png,x\nA,y", "conflicting labels: x and y"),
        ("file,label\nb,x", "could be b.jpg, b.png"),
        ("file,MEL,NV\na.png,1,1", "MEL and NV are marked together"),
        ("file,MEL,NV\na.png,1,0\nb.png,0,1\nc,0,1\nd,0.5,0", "'0.5' under MEL"),
        (b"PK\x03\x04 cut short", "is damaged"),
    ],
)
def test_a_bad_table_is_explained(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        list_cases(site(tmp_path, text, "a.png", "b.png", "b.jpg"))


def test_unlabelled_rows_are_counted_and_none_is_a_label(tmp_path):
    text = "file,label\na,None\nb,normal\nc,\nd,N/A\ne,#N/A\nf,1.0\ng,unsure"
    listing = survey(site(tmp_path, text, aliases={"unsure": "n/a"}))
    assert [case.label for case in listing.cases] == ["none", "normal", "1"]
    assert listing.left_out == {"unlabelled": 4}


def test_one_hot_columns(tmp_path):
    text = "image,age,MEL,NV,UNK\na,51,1.0,0.0,0.0\nb,7,0.0,1.0,0.0\nc,1,0.0,0.0,0.0"
    spec = site(tmp_path, text, "a.jpg", "b.jpg", aliases={"mel": "melanoma"})
    assert labels(spec) == {"a.jpg": "melanoma", "b.jpg": "nv"}


def test_class_columns_can_be_listed_and_a_column_ignored(tmp_path):
    text = "file,cyst,mass,biopsy,date\na,X,,X,spring\nb,,X,X,"
    spec = site(tmp_path, text, columns={"label": ["cyst", "mass"], "acquired": ""})
    assert labels(spec) == {"a": "cyst", "b": "mass"}


def test_an_id_is_shown_in_one_letter_case_and_with_its_zeros(tmp_path):
    text = 'file,label,patient\na,x,P1\nb,x,p1\nc,x,P1\nd,x,="007"\ne,x,7\nf,x,N/A'
    ids = [case.patient_id for case in list_cases(site(tmp_path, text))]
    assert ids == ["P1", "P1", "P1", "007", "7", ""]


def test_names_without_extension_find_images_and_masks_apart(tmp_path):
    files = ("images/a.1.nii.gz", "masks/a.1.nii.gz", "dicom/b/1.dcm", "masks/b.nii")
    cases = list_cases(site(tmp_path, "file,mask\na.1,a.1\nb,b", *files))
    assert [(case.file, case.mask) for case in cases] == [
        ("dicom/b", "masks/b.nii"),
        ("images/a.1.nii.gz", "masks/a.1.nii.gz"),
    ]


def test_a_path_from_another_computer(tmp_path):
    spec = site(tmp_path, f"file,label\nD:\\work\\{tmp_path.name}\\i\\a.png,x", "i/a.png")
    assert labels(spec) == {"i/a.png": "x"}


def test_a_workbook_is_read_as_it_shows(tmp_path):
    rows = [["File", "Label", "Patient", "Date"], ["a", 1, 7, datetime(2019, 2, 1)], ["b", 2.0]]  # noqa: DTZ001
    book = workbook([["Read me first"]], rows)
    book.worksheets[1]["C2"].number_format = "000"
    book.worksheets[1].merge_cells("C2:C3")
    book.save(tmp_path / "cohort.xlsx")
    assert list_cases(site(tmp_path, None, "~$cohort.xlsx")) == [
        Case("a", "1", "007", date(2019, 2, 1)),
        Case("b", "2", "007"),
    ]


def test_two_sheets_of_cases_are_refused(tmp_path):
    rows = [["file", "label"], ["a", "x"]]
    workbook(rows, rows).save(tmp_path / "labels.xlsx")
    with pytest.raises(InputError, match="several sheets"):
        list_cases(site(tmp_path, None))


def test_which_file_is_the_table(tmp_path):
    spec = site(tmp_path, "topic,text\nx,y", "cyst/a.png", name="notes.csv")
    assert labels(spec) == {"cyst/a.png": "cyst"}
    with pytest.raises(InputError, match="no column 'file'"):
        list_cases(site(tmp_path, "Bild,Befund\na,mass", name="one.csv"))
    with pytest.raises(InputError, match=r"several tables: one\.csv, two\.tsv"):
        list_cases(site(tmp_path, "file\tlabel\na\tmass", name="two.tsv"))
    assert labels(site(tmp_path, None, table="two.tsv")) == {"cyst/a.png": "mass"}


def test_too_many_rows_are_refused_at_once(tmp_path):
    spec = site(tmp_path, "file,label\n" + "a,x\n" * (MAX_ROWS + 1))
    start = time.process_time()
    with pytest.raises(InputError, match="limit of 1,000,000 rows"):
        list_cases(spec)
    assert time.process_time() - start < 1


@pytest.mark.parametrize(
    "text",
    [
        *("2019-05-31T10:00:00+02:00", "31/05/2019", "5/31/19", "31.05.2019 14:30", "31-May-19"),
        *("Friday, May 31st, 2019", "20190531", "20190531143000", "43616", "5/31/2019 2:30 PM"),
        *("31MAY2019:00:00:00", "31MAY19:10:30:00.000", "31may2019", "2019\u5e745\u670831\u65e5"),
    ],
)
def test_spellings_of_a_day(text):
    assert parse_date(text) == date(2019, 5, 31)


@pytest.mark.parametrize(
    ("dates", "entry", "first", "at_most"),
    [
        (["01/02/2024", "13/02/2024"], {}, date(2024, 2, 1), None),
        (["01/02/2024", "02/13/2024"], {}, date(2024, 1, 2), None),
        (["01/02/2024"], {"date_order": "dmy"}, date(2024, 2, 1), None),
        (["01/02/2024", "2019-2022"], {}, date(2019, 1, 1), None),
        (["01/02/2024"], {}, date(2024, 1, 2), date(2024, 2, 1)),
        (["01/02/2024", "13/02/2024", "02/13/2024"], {}, date(2024, 1, 2), date(2024, 2, 1)),
    ],
)
def test_day_and_month_are_settled_or_reported(tmp_path, dates, entry, first, at_most):
    text = "file,label,date\n" + "".join(f"{i},x,{day}\n" for i, day in enumerate(dates))
    listing = survey(site(tmp_path, text, **entry))
    assert min(case.acquired for case in listing.cases) == first
    assert listing.earliest_at_most == at_most
    assert ["ambiguous" in warning for warning in listing.warnings] == [True] * bool(at_most)


def test_a_folder_named_for_an_image_leads_to_the_image(tmp_path):
    spec = site(tmp_path, "Image,label\nIMD1,x", "IMD1/IMD1.bmp", "IMD1/IMD1_lesion.bmp")
    assert labels(spec) == {"IMD1/IMD1.bmp": "x"}


@pytest.mark.parametrize(
    "day",
    ["1900-01-01", "0201-03-01", "30/12/1899", "1970-01-01", "9999-12-31", "2091-03-05", "21613"],
)
def test_a_placeholder_or_a_slip_does_not_date_a_site(tmp_path, day):
    with pytest.raises(InputError, match=f"line 2: '{day}' is not a date"):
        list_cases(site(tmp_path, f"file,label,date\na.png,x,{day}", "a.png"))


@pytest.mark.parametrize(("given", "problems"), [(None, 1), (["male", "female"], 0), ("Result", 0)])
def test_guessed_class_columns_are_refused_beside_a_column_of_words(tmp_path, given, problems):
    text = "file,Result,male,female\na,cyst,1,0\nb,mass,1,0\nc,cyst,0,1\nd,mass,0,1"
    listing = survey(site(tmp_path, text, *"abcd", columns={"label": given}))
    assert ['label = "Result"' in problem for problem in listing.problems] == [True] * problems


@pytest.mark.parametrize("folder", ["study-images_and_masks", "images_masks", "scans with masks"])
def test_a_folder_of_images_and_masks_holds_images(tmp_path, folder):
    spec = site(tmp_path, "file,label\na.png,x", f"{folder}/a.png", "lesion_masks/a.png")
    assert labels(spec) == {f"{folder}/a.png": "x"}


def test_a_word_for_no_patient_joins_no_rows(tmp_path):
    text = "file,label,patient_id\na.png,x,Unknown\nb.png,x,unknown\n"
    assert len({case.patient for case in list_cases(site(tmp_path, text, "a.png", "b.png"))}) == 2
