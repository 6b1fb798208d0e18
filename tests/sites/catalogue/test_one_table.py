"""One table for all hospitals, with a column that names them."""

import csv
import io
import json
import re
import shutil

import pytest

from fedsim.errors import InputError
from sites.catalogue.federation import read_federation
from sites.catalogue.survey import list_cases
from sites.check.federation import check_federation
from sites.inference.evaluate.own_data import sites_in
from tests.helpers import write_site, write_table
from tests.sites.importers.layouts import touch, workbook, write


def make(folder, *sites, toml="", column="site", name="labels.csv"):
    """A row for each of `sites`, with the file and the patient of its number."""
    rows = [
        {"file": f"{n}.png", "label": "ab"[n % 2], "patient_id": f"P{n}", column: site}
        for n, site in enumerate(sites, start=1)
    ]
    write_table(folder / name, rows)
    touch(folder / "images", [row["file"] for row in rows])
    if toml:
        write(folder / "federation.toml", toml)
    return folder


def numbers(folder):
    sites = read_federation(folder).sites
    return {s.name: [int(case.patient_id[1:]) for case in list_cases(s)] for s in sites}


@pytest.mark.parametrize("column", ["site", "Hospital", "Centre ID", "center_name", "INSTITUTION"])
@pytest.mark.parametrize("name", ["labels.csv", "metadata.csv"])
def test_each_site_has_its_own_rows(tmp_path, column, name):
    make(tmp_path, "south", "north", "south", column=column, name=name)
    assert numbers(tmp_path) == {"north": [2], "south": [1, 3]}


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        (["St. Mary's", "st marys", "St. Mary's", "B"], {"B": [4], "St. Mary's": [1, 2, 3]}),
        (["Zürich", "ZURICH", "Zürich", "Bern"], {"Bern": [4], "Zürich": [1, 2, 3]}),
        (["1", "1.0", "01", "1", "0"], {"0": [5], "1": [1, 2, 3, 4]}),
        (["1-2", "12"], {"1-2": [1], "12": [2]}),
        (["north", "ditto", "south", "ditto"], {"north": [1, 2], "south": [3, 4]}),
        (["Site A", "Site B", "NYU", "NU"], {"NU": [4], "NYU": [3], "Site A": [1], "Site B": [2]}),
        (["Mayo East", "Mayo West"], {"Mayo East": [1], "Mayo West": [2]}),
        (["Skin Clinic", "Breast Centre"], {"Breast Centre": [2], "Skin Clinic": [1]}),
        (["北京", "上海"], {"上海": [2], "北京": [1]}),
    ],
)
def test_spellings_of_one_site_are_joined_and_no_others(tmp_path, typed, expected):
    assert numbers(make(tmp_path, *typed)) == expected


@pytest.mark.parametrize(
    ("typed", "toml", "message"),
    [
        (["north", "", "south", "N/A"], "", "line 3, 5: the cell under 'site' names no site"),
        (["north", "nort", "south"], "", "'nort' and 'north' under 'site' may be one site"),
        (["St Mary", "Saint Mary Hospital"], "", "may be one site"),
        (["trunk", "head_neck_face", "foot", ""], "", "holds parts of the body"),
        (["left breast", "right breast"], "", "holds parts of the body"),
        (["north", "north"], "", "so it is one site"),
        (["north", "south"], "[sites.nroth]", "no row of labels.csv has it .* mean 'north'"),
        (["north", "south"], 'table.site = "sight"', "no table with a column of sites"),
        (["north", "south"], 'table.columns.file = "x"', r"under \[table.columns\]"),
        ([f"h{n}" for n in range(201)], "", "over the limit of 200"),
    ],
)
def test_what_is_in_doubt_is_refused(tmp_path, typed, toml, message):
    with pytest.raises(InputError, match=message):
        read_federation(make(tmp_path, *typed, toml=toml))


@pytest.mark.parametrize(
    ("typed", "toml", "expected"),
    [
        (["north", "nort", "x"], 'table.aliases.nort = "north"', {"north": [1, 2], "x": [3]}),
        (["north", "nort"], 'order = ["north", "nort"]', {"north": [1], "nort": [2]}),
        (["Hand", "Foot"], 'table.site = "site"', {"Foot": [2], "Hand": [1]}),
        (["1", "2"], 'table.aliases = {1 = "Ulm", 2 = "Bonn"}', {"Bonn": [2], "Ulm": [1]}),
        (["NORTH", "south"], "[sites.south]\n[sites.North]", {"south": [2], "North": [1]}),
    ],
)
def test_the_federation_file_settles_it(tmp_path, typed, toml, expected):
    assert list(numbers(make(tmp_path, *typed, toml=toml)).items()) == list(expected.items())


def test_a_body_site_beside_the_hospital_is_passed_over(tmp_path):
    header = ["file", "label", "patient_id", "site", "hospital id", "hospital"]
    rows = [["1.png", "a", "P1", "trunk", 7, "Ulm"], ["2.png", "a", "P2", "trunk", 8, "Bonn"]]
    workbook(tmp_path / "labels.xlsx", [["Our study"], header, *rows])
    assert numbers(tmp_path) == {"Bonn": [2], "Ulm": [1]}
    rows = [[*row[:3], "ward 1", *row[4:]] for row in rows]
    workbook(tmp_path / "labels.xlsx", [header, *rows])
    with pytest.raises(InputError, match="several columns that could name the site"):
        read_federation(tmp_path)


def test_a_sites_entry_applies_to_its_rows_alone(tmp_path):
    toml = '[sites.south]\njoined = 2019\naliases.a = "cyst"\nmin_class_size = 9'
    south, north = read_federation(make(tmp_path, *["north"] * 2, "x", "south", toml=toml)).sites[
        :2
    ]
    assert (south.joined.year, south.min_class_size, north.joined) == (2019, 9, None)
    assert [[case.label for case in list_cases(s)] for s in (south, north)] == [
        ["cyst"],
        ["b", "a"],
    ]


def test_files_that_sites_name_alike_are_never_taken_from_another(tmp_path):
    write(tmp_path / "labels.csv", "file,label,site", "1,a,North", "1,b,South", "2.png,a,North")
    with pytest.raises(InputError, match="lists '1' for North and South"):
        read_federation(tmp_path)
    touch(tmp_path, ["north/scans/1.png", "south/1.png", "south/2.png"])
    files = [[case.file for case in list_cases(s)] for s in read_federation(tmp_path).sites]
    assert files == [["north/2.png", "north/scans/1.png"], ["south/1.png"]]


@pytest.mark.parametrize(("name", "toml"), [("split.csv", ""), ("labels.csv", "[sites.north]")])
@pytest.mark.parametrize("inside", [["a/1.png", "b/2.png"], ["labels.csv"]])
def test_an_overview_beside_the_sites_folders_changes_nothing(tmp_path, name, toml, inside):
    for site in ("north", "south"):
        touch(tmp_path / site, inside)
    write(tmp_path / name, "site,file,label", "north,1.png,a", "south,2.png,b")
    write(tmp_path / "federation.toml", toml, "[table]\nsite = ''" * bool(toml and inside[1:]))
    assert [s.path.name for s in read_federation(tmp_path).sites] == ["north", "south"]


def test_a_site_with_a_table_of_its_own_may_lie_beside(tmp_path):
    make(make(tmp_path, "north", "south") / "west", "trunk", "foot", "hand")
    shutil.rmtree(tmp_path / "west" / "images")
    assert numbers(tmp_path) == {"north": [1], "south": [2], "west": [1, 2, 3]}


def test_evaluation_takes_hospitals_apart_but_not_parts_of_the_body(tmp_path):
    assert [s.name for s in sites_in(make(tmp_path / "a", "x", "y"), ["a", "b"])] == ["x", "y"]
    assert [s.name for s in sites_in(make(tmp_path / "b", "hand", "foot"), ["a", "b"])] == ["b"]


def study(folder, toml="table.same_patients = false"):
    """Three hospitals that all call their patients red0, red1 and so on."""
    rows = []
    for number, site in enumerate(("north", "south", "west")):
        own = write_site(folder / site, {"red": 12, "green": 12}, str(2015 + number), hospital=site)
        (folder / site / "labels.csv").unlink()
        rows += [row | {"file": f"{site}/{row['file']}"} for row in own]
    write_table(folder / "labels.csv", rows)
    write(folder / "federation.toml", toml)
    return rows


def sides(command, folder):
    rows = csv.DictReader(io.StringIO(command("split", folder).out))
    return {(row["site"], row["patient_id"]): row["split"] for row in rows}


def test_an_id_at_two_sites_is_one_person_or_two_as_stated(tmp_path, command):
    study(data := tmp_path / "data", "")
    assert re.search(
        r"red0 \(north and south and west\).*same_patients", command("check", data).err
    )
    write(data / "federation.toml", "table.same_patients = true")
    split = sides(command, data)
    assert len(split) == 72
    assert len({(patient, side) for (_, patient), side in split.items()}) == 24
    write(data / "federation.toml", "table.same_patients = false")
    report = check_federation(data).as_json()
    assert [site["problems"] for site in report["sites"].values()] == [[], [], []]
    assert "belong to no case" not in json.dumps(report)


def test_a_deployment_needs_folders_which_the_import_makes(tmp_path, command):
    study(data := tmp_path / "data", "table.same_patients = false\nsites.west.joined = 2001")
    refusal = command(
        "deploy", "init", tmp_path / "kits", "--data", data, "--address", "localhost:9092"
    )
    assert "DEST --by-column hospital" in " ".join(refusal.err.split())
    assert not (tmp_path / "kits").exists()
    assert command("import", "site", data, tmp_path / "apart", "--by-column", "hospital").code == 0
    assert sides(command, tmp_path / "apart") == sides(command, data)
    federation = read_federation(tmp_path / "apart")
    assert (federation.sites[0].joined.year, federation.ordered) == (2001, False)
    assert "south" not in (tmp_path / "apart" / "north" / "labels.csv").read_text()


@pytest.mark.slow
def test_a_run_is_joined_updated_and_erased_from(tmp_path, simulate, command):
    rows = study(data := tmp_path / "data")
    early = [row for row in rows if row["hospital"] != "west"]
    write_table(data / "labels.csv", early)
    before = sides(command, data)
    assert simulate(data)["order"] == ["north", "south"]
    assert sides(command, data) == before

    def report(*words):
        result = command(*words, "--json")
        assert result.code == 0, result.err
        return json.loads(result.out)

    write_table(data / "labels.csv", rows[:69])
    assert report("join", "west")["order"] == ["north", "south", "west"]
    write_table(data / "labels.csv", rows)
    updated = report("update")
    assert report("run", "--resume", updated["run"])["run"] == updated["run"]
    assert command("export", updated["run"], "--to", tmp_path / "model").code == 0
    assert [*report("evaluate", tmp_path / "model", data)["sites"]] == ["north", "south", "west"]
    assert "--by-column" in command("monitor", tmp_path / "model", data).err
    report("erase", "--site", "north", "--patient", "red3")
    left = sides(command, data)
    assert len(left) == 71
    assert ("north", "red3") not in left
    assert [len(site.cases) for site in check_federation(data).sites] == [23, 24, 24]


def test_an_import_still_cuts_what_a_run_would_ask_about(tmp_path, command):
    make(data := tmp_path / "data", "St. Mary's", "st marys", "", "south")
    result = command("import", "site", data, tmp_path / "cut", "--by-column", "site")
    assert "Left out 1 row" in result.out
    assert numbers(tmp_path / "cut") == {"St.-Mary-s": [1, 2], "south": [4]}


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"method": "pooled"}, {"privacy.epsilon": 8}])
def test_pooling_and_noise_take_it_too(tmp_path, simulate, settings):
    study(data := tmp_path / "data")
    assert simulate(data, settings)["order"] == ["north", "south", "west"]
