"""A label, and any other cell, means what the hospital meant."""

import time

import pytest

from fedsim.errors import InputError
from sites.catalogue.aliases import idle_aliases
from sites.catalogue.survey import list_cases, survey
from sites.catalogue.values.labels import tidy_label
from tests.sites.catalogue.test_tables import site


def column(folder, cells, name="label", **entry):
    more = "" if name == "label" else ",label"
    rows = "".join(f"{index:02}.png,{cell}{more and ',x'}\n" for index, cell in enumerate(cells))
    return site(folder, f"file,{name}{more}\n{rows}", **entry)


@pytest.mark.parametrize(
    ("tidy", "spellings"),
    [
        ("1", ["01", "1.0", "+1", "1,00", "1.000000000000000000e+00", "\uff11"]),
        ("-1", ["-1.0", "\u22121", "-01"]),
        ("0", ["00", "-0.0"]),
        ("10", ["10", "010.0"]),
        ("0.5", [".5", "0,50"]),
        ("benign", ["\uff22\uff45\uff4e\uff49\uff47\uff4e", " BENIGN\xa0", "be\xadnign."]),
        ("1,000", ["1,000"]),
    ],
)
def test_spellings_of_a_class(tidy, spellings):
    assert {tidy_label(text) for text in [tidy, *spellings]} == {tidy}


@pytest.mark.parametrize(
    ("cells", "aliases", "classes"),
    [
        (["-", "+", "++", "\u2013", ""], {}, ["-", "+", "++", "-"]),
        (["-", "1+", "2+"], {}, ["-", "1+", "2+"]),
        (["-", "pos"], {"-": "neg"}, ["neg", "pos"]),
        (["-", "pos"], {"-": "n/a"}, ["pos"]),
        (["a", "b", "-", "Pending", "biopsy pending", "TBD", "#NUM!", "??"], {}, ["a", "b"]),
        (["missing", "present"], {"missing": "missing"}, ["missing", "present"]),
    ],
)
def test_what_is_a_class(tmp_path, cells, aliases, classes):
    assert [case.label for case in list_cases(column(tmp_path, cells, aliases=aliases))] == classes


def test_what_is_left_out_is_shown(tmp_path):
    (warning,) = survey(column(tmp_path, ["a", "b", "-", "pending"])).warnings
    assert "'-', 'pending' names no class" in warning


def test_class_folders_follow_the_same_rules(tmp_path):
    listing = survey(site(tmp_path, None, "-/a.png", "+/b.png", "Pending/c.png"))
    assert [case.label for case in listing.cases] == ["+", "-"]
    assert listing.left_out == {"unlabelled": 1}
    assert "'Pending' are left out" in listing.warnings[0]


@pytest.mark.parametrize(
    ("cells", "message"), [(["-", "pos"], "a class or a gap"), (["1.1", "1.10"], "two codes")]
)
def test_a_label_that_could_mean_two_things_is_refused(tmp_path, cells, message):
    with pytest.raises(InputError, match=message):
        list_cases(column(tmp_path, cells))


@pytest.mark.parametrize(
    ("aliases", "stops", "warns"),
    [
        ({"benign": "healthy"}, 0, 0),
        ({"bening": "healthy"}, 1, 0),
        ({"bening": "benign"}, 0, 1),
        ({"grade 2": "high"}, 0, 1),
    ],
)
def test_an_alias_that_matches_no_label(tmp_path, aliases, stops, warns):
    spec = column(tmp_path, ["benign", "grade 1"], aliases=aliases)
    problems, warnings = idle_aliases([(spec, survey(spec))])
    assert ["Did you mean 'benign'" in problem for problem in problems] == [True] * stops
    assert len(warnings) == warns


@pytest.mark.parametrize(
    ("name", "cells", "groups"),
    [
        ("Sex", ["F", "f", "Female", "M", "man", "?"], [*["female"] * 3, "male", "male", None]),
        ("smoker", ["Y", "no", "TRUE"], ["yes", "no", "yes"]),
        ("ward", ["N", "S", "F"], ["n", "s", "f"]),
        (
            "Age (years)",
            ["17.9", "18", "063Y", "90+", "999"],
            ["under 18", "18-39", "60-79", "80+", None],
        ),
        ("age", ["018M", "40-49", "45 years"], ["under 18", "40-49", "40-59"]),
        ("age_band", ["1", "2"], ["1", "2"]),
    ],
)
def test_subgroups_are_spelt_alike_at_every_site(tmp_path, name, cells, groups):
    cases = survey(column(tmp_path, cells, name), subgroups=(name,)).cases
    assert [dict(case.subgroups).get(name) for case in cases] == groups


@pytest.mark.parametrize(
    ("label", "encoding"),
    [("\u826f\u6027", "gbk"), ("\u0440\u0430\u043a", "cp1251"), ("\u0142agodny", "cp1250")],
)
def test_an_encoding_is_stated_or_marked_and_never_guessed(tmp_path, label, encoding):
    text = f"file,label\na.png,{label}"
    with pytest.raises(InputError, match=r"labels.csv is not UTF-8 text.*CSV UTF-8.*encoding = "):
        list_cases(site(tmp_path, text.encode(encoding)))
    for saved in (encoding, "utf-8-sig", "utf-16", "utf-32"):
        assert list_cases(site(tmp_path, text.encode(saved), encoding=encoding))[0].label == label


def test_a_huge_cell_matters_only_in_a_column_that_is_read(tmp_path):
    assert len(list_cases(column(tmp_path, ["x" * 140_000], "report"))) == 1
    with pytest.raises(InputError, match="under 'patient' is over the limit of 4,096 characters"):
        list_cases(column(tmp_path, ["x" * 140_000], "patient"))


def test_folders_nested_too_deep_are_refused(tmp_path):
    with pytest.raises(InputError, match="nested over 100 deep"):
        list_cases(site(tmp_path, None, "x/" * 101 + "a.png"))


def test_missing_files_are_known_without_decoding(tmp_path):
    spec = column(tmp_path, ["a", "b"] * 5_000)
    (tmp_path / "00.png").touch()
    start = time.process_time()
    assert len(survey(spec).missing) == 9_999
    assert time.process_time() - start < 5


def test_two_tables_that_differ_are_refused(tmp_path):
    site(tmp_path, "file\tlabel\na\tx", name="labels.tsv")
    assert len(list_cases(site(tmp_path, "file,label\na,x"))) == 1
    with pytest.raises(InputError, match=r"labels\.csv and labels\.tsv differ"):
        list_cases(site(tmp_path, "file,label\na,y"))
