"""Numbers fall into the same bands at every site, and DICOM tags can stand for a column."""

import re

import numpy as np
import pytest
from pydicom.datadict import dictionary_VR

from fedsim.errors import InputError
from sites.catalogue.spec import SiteSpec
from sites.catalogue.studies.subgroups import TAGS
from sites.catalogue.survey import survey
from tests.helpers import ROOT, write_site, write_table
from tests.sites.catalogue.test_pacs import export, write_series
from tests.sites.catalogue.test_tables import site
from tests.sites.imaging.builders import image, save

LOW, MIDDLE, HIGH = "under 18.5", "18.5 to under 25", "25+"


def listed(folder, entry, cells, name=None):
    rows = "".join(f"{index:03}.png;x;{cell}\n" for index, cell in enumerate(cells))
    spec = site(folder, f"file;label;{name or entry.partition(':')[0]}\n{rows}")
    return survey(spec, subgroups=(entry,))


def groups(listing, entry):
    assert listing.problems == []
    return [dict(case.subgroups).get(entry) for case in listing.cases]


@pytest.mark.parametrize(
    ("entry", "cells", "expected"),
    [
        ("age:40,60", ["39.9", "40", "059Y", "60"], ["under 40", "40-59", "40-59", "60+"]),
        ("Age: 1, 2", ["11 months", "018M", "2 y"], ["under 1", "1 to under 2", "2+"]),
        ("age:40,60", [">89", "90+", "40-49", "<40"], ["60+", "60+", "40-59", "under 40"]),
        ("age:40", ["-1", "999", "unknown", "n/a", "", "0"], [*[None] * 5, "under 40"]),
        ("bmi:18.5,25", ["18.49", "18.5", "24.999", "2.5e1"], [LOW, MIDDLE, MIDDLE, HIGH]),
        ("bmi:18,5;25", ["18,49", "18,50", "24,999", "25"], [LOW, MIDDLE, MIDDLE, HIGH]),
        ("t:-2.5,0", ["\u22123", "-2,5", "-0"], ["under -2.5", "-2.5 to under 0", "0+"]),
        ("ca:1000", ["1,234.5", "1.234,5", "1,200,300", "0,999"], [*["1000+"] * 3, "under 1000"]),
        ("ca:1000", ["1\xa0250,5", "1'250.5"], ["1000+"] * 2),
        ("ca:1", ["1,200"], ["1+"]),
    ],
)
def test_numbers_fall_into_bands(tmp_path, entry, cells, expected):
    assert groups(listed(tmp_path, entry, cells), entry) == expected


def test_a_band_does_not_depend_on_the_other_patients(tmp_path):
    values = np.random.default_rng(0).normal(22, 4, 60).round(2)
    expected = [[LOW, MIDDLE, HIGH][place] for place in np.digitize(values, [18.5, 25])]
    for count in (1, 60):
        (folder := tmp_path / str(count)).mkdir()
        found = groups(listed(folder, "bmi:18.5,25", values[:count]), "bmi:18.5,25")
        assert found == expected[:count]


@pytest.mark.parametrize(
    ("entry", "cells", "message"),
    [
        ("size:10", ["12 mm", "1.2 cm"], "no plain number: '12 mm', '1.2 cm'.*same unit"),
        ("age:45", ["40-49", "50"], "several of its bands: '40-49'\\."),
        ("age:95", ["90+"], "several of its bands"),
        ("ca:100", ["1,200", "7"], "several of its bands: '1,200'\\."),
        ("ca:100", ["1.200", "7,5"], "several of its bands: '1.200'\\."),
        ("bmi", [f"2{n},5" for n in range(10)] + ["31"], "many different numbers.*'bmi:10,20'"),
        *(
            (entry, ["1"], "needs rising numbers")
            for entry in ("a:60,40", "a:18,5,25", "a:40-60", "a:", "a:0,05", "a:<40")
        ),
    ],
)
def test_what_has_no_one_band_is_refused(tmp_path, entry, cells, message):
    (problem,) = listed(tmp_path, entry, cells).problems
    assert re.search(message, problem)


@pytest.mark.parametrize(
    ("entry", "cells"),
    [
        ("grade", ["1", "2", "3"]),
        ("ward", [str(n) for n in range(15)] * 10),
        ("dilution 1:2", ["a", "b"]),
    ],
)
def test_codes_stay_groups_of_their_own(tmp_path, entry, cells):
    assert groups(listed(tmp_path, entry, cells, entry), entry) == cells


def pictures(folder):
    said = [("GE", "045Y", "F"), ("SIEMENS ", "070Y", "O"), ("", "000Y", "")]
    for index, (maker, age, sex) in enumerate(said):
        tags = {"Manufacturer": maker, "PatientAge": age, "PatientSex": sex, "PatientName": "A^B"}
        picture = image(np.zeros((4, 4), np.uint8), SeriesInstanceUID=f"1.{index}", **tags)
        save(picture, folder / "cyst" / f"{index}.dcm")
    return SiteSpec(name="north", path=folder)


def test_a_site_without_a_table_reads_tags(tmp_path):
    expected = {
        "Manufacturer": ["ge", "siemens", None],
        "PatientAge": ["40-59", "60-79", None],
        "age:50": ["under 50", "50+", None],
        "sex": ["female", "other", None],
    }
    listing = survey(pictures(tmp_path), subgroups=tuple(expected))
    assert {entry: groups(listing, entry) for entry in expected} == expected


def test_a_column_overrules_its_tag(tmp_path):
    spec = pictures(tmp_path)
    (tmp_path / "labels.csv").write_text("file,label,sex\ncyst/0.dcm,a,M\ncyst/1.dcm,a,\n")
    listing = survey(spec, subgroups=("Manufacturer", "sex"))
    assert [case.subgroups for case in listing.cases] == [
        (("Manufacturer", "ge"), ("sex", "male")),
        (("Manufacturer", "siemens"),),
    ]


def test_a_volume_has_the_tags_of_its_series(tmp_path):
    spec = export(tmp_path, "accession,label\n001,a\n002,b\n", series="Axial")
    write_series(tmp_path / "export", 2, SliceThickness="2.50")
    entry = "SliceThickness:2"
    assert groups(survey(spec, subgroups=(entry,)), entry) == [None, "2+"]


@pytest.mark.parametrize(
    "tag", ["PatientName", "PatientID", "PatientBirthDate:1950", "StudyDate", "ImageComments"]
)
def test_a_tag_that_could_identify_a_patient_is_refused(tmp_path, tag):
    listing = survey(pictures(tmp_path), subgroups=(tag, "patient_name"))
    assert ["could identify a patient" in problem for problem in listing.problems] == [True]
    assert [case.subgroups for case in listing.cases] == [()] * 3


def test_the_tags_are_those_of_the_manual_and_none_is_a_name_date_or_text():
    manual = (ROOT / "docs/reference/data.md").read_text(encoding="utf-8")
    table = manual.partition("| Of | Tags |")[2].partition("\n\n")[0]
    assert sorted(re.findall(r"`(\w+)`", table)) == sorted(TAGS)
    assert {dictionary_VR(tag) for tag in TAGS} <= {"AS", "CS", "DS", "IS", "US", "SH", "LO"}


def aged(folder):
    rows = write_site(folder / "north", {"red": 120, "green": 120})
    rows = [row | {"age": 30 + 20 * (n % 2), "split": "train"} for n, row in enumerate(rows)]
    write_table(
        folder / "north/labels.csv",
        [row | {"split": "test"} if n % 4 < 2 else row for n, row in enumerate(rows)],
    )
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("exact", [True, False])
def test_a_run_scores_each_band(tmp_path, simulate, exact):
    settings = {"subgroups": "age:40,60", "privacy.exact_counts": exact}
    report = simulate(aged(tmp_path / "data"), settings)
    found = report["details"]["pooled"]["subgroups"]["age:40,60"]["groups"]
    assert list(found) == ["under 40", "40-59"]
    assert {name: group["n"] for name, group in found.items()} == {"under 40": 60, "40-59": 60}


def test_a_public_list_without_the_bands_is_refused(tmp_path, simulate):
    settings = {"privacy.exact_counts": False, "privacy.subgroup_values": ["young", "old"]}
    with pytest.raises(InputError, match=r'Add "under 40", "40\+" to it'):
        simulate(aged(tmp_path / "data"), settings | {"subgroups": "age:40"})
