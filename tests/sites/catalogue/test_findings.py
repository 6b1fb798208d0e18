"""Tables with several findings for an image."""

import pytest

from sites.catalogue.spec import SiteSpec
from sites.catalogue.survey import survey

EXPECTED = ["effusion=1|mass=1", "effusion=0|mass=0", "effusion=1", "effusion=0|mass=1"]


@pytest.fixture
def listed(tmp_path):
    def read(header, *rows, subgroups=(), **spec):
        for index in range(len(rows)):
            (tmp_path / f"{index}.png").touch()
        lines = [f"file,{header}", *(f"{index}.png,{row}" for index, row in enumerate(rows))]
        (tmp_path / "labels.csv").write_text("\n".join(lines), encoding="utf-8")
        return survey(SiteSpec(name="north", path=tmp_path, **spec), "multilabel", subgroups)

    return read


@pytest.mark.parametrize(
    "table",
    [
        ("effusion,mass", "1,1", "0,0", "1,-1", "0,1"),
        ("Mass,Effusion ,No Finding", "1.0,1.0,", "0.0,0.0,1.0", "-1.0,1.0,", "1.0,0.0,"),
        ("effusion,mass,age", "yes,Yes,50", "no,NO,61", "TRUE,,7", "absent,present,1"),
        ("effusion,mass", "1,1", "0,0", "1,?", "0,1"),
        ("effusion,mass,Sex,fold,is_test", "1,1,0,1,0", "0,0,1,0,0", "1,-1,1,1,1", "0,1,0,0,0"),
        ("label", "effusion|mass", "No Finding", "Effusion|mass?", "MASS"),
        ("label", '"mass, effusion"', "negative", "effusion|mass?", "mass"),
        ("label", "Mass + effusion", "No acute findings", "effusion|mass?", "mass"),
        ("findings", "mass; effusion", "normal", "?mass;effusion", "mass;"),
        ("label", '"mass, effusion"', "none", '"effusion,mass (uncertain)"', "mass"),
        ("label", "\"['mass', 'effusion']\"", "[]", "\"['effusion', 'mass?']\"", "['mass']"),
    ],
)
def test_every_spelling_gives_the_same_findings(listed, table):
    listing = listed(*table)
    assert listing.problems == []
    assert [case.label for case in listing.cases] == EXPECTED


def test_a_site_may_say_which_findings_it_records(listed):
    table = "label", '"mass,effusion"', "none"
    labels = [case.label for case in listed(*table, findings=["Mass", "effusion", "hernia"]).cases]
    assert labels == ["effusion=1|hernia=0|mass=1", "effusion=0|hernia=0|mass=0"]
    assert (
        "lists effusion, which north does not name" in listed(*table, findings=["mass"]).problems[0]
    )


def test_aliases_apply_to_each_finding(listed):
    aliases = {"fluid": "effusion"}
    for table in (("fluid,mass", "1,1", "0,0"), ("label", "fluid|mass", "none")):
        assert [case.label for case in listed(*table, aliases=aliases).cases] == EXPECTED[:2]


@pytest.mark.parametrize(
    "table", [("effusion,mass", "1,1", "0,0", "-1,"), ("label", "effusion|mass", "none", "pending")]
)
def test_an_image_that_nobody_has_read_is_not_healthy(listed, table):
    listing = listed(*table)
    assert [case.label for case in listing.cases] == EXPECTED[:2]
    assert listing.left_out == {"unlabelled": 1}


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        (("effusion,mass", "x,x", ",x", "x,"), "a blank there may mean absent or unknown"),
        (("mass", "1", "0", "1", "0", "2"), "line 6: '2' under mass is no mark"),
        (("mass,Mass", "1,1", "0,0"), "'mass' is the name of 2 columns"),
        (("age", "50", "60"), "no column 'label'"),
    ],
)
def test_a_doubtful_table_is_refused(listed, table, cause):
    assert cause in " ".join(listed(*table).problems)


def test_the_subgroups_never_change_the_findings(listed):
    """Else a resumed run, which reads no subgroups, would find every label changed."""
    table = "effusion,mass,smoker", "1,1,yes", "0,0,no", "1,-1,no", "0,1,yes"
    assert 'label = ["effusion", "mass"]' in listed(*table, subgroups=("smoker",)).problems[0]
    for subgroups in ((), ("smoker",), ("mass",)):
        listing = listed(*table, subgroups=subgroups, columns={"label": ["effusion", "mass"]})
        assert [case.label for case in listing.cases] == EXPECTED
