"""pandas tables in place of a folder."""

import json
from pathlib import Path

import pandas as pd
import pytest

import fedsim
from fedsim.errors import InputError
from server.coordination.stages import Stages
from sites.catalogue.federation import read_federation
from tests.helpers import write_masked_federation

QUICK = {"method": "simplecil"}


def holding(folder, text):
    return [f for f in Path(folder).rglob("*") if f.is_file() and text.encode() in f.read_bytes()]


def sides(data):
    return {(row["site"], row["patient_id"], row["split"]) for row in fedsim.split(data)}


def test_a_table_gives_its_folders_run_and_no_id_reaches_the_workspace(
    namesakes, simulate, unbroken, workspace
):
    report = simulate(dict(iter(namesakes.groupby("site"))))
    assert report["stages"] == unbroken.report["stages"]
    assert report["fingerprints"] == unbroken.report["fingerprints"]
    fedsim.export("model")
    for text in ("green7", "003.png"):
        assert holding("cache/tables", text)
        assert holding(workspace, text) + holding("model", text) == []
    fedsim.cache(erase_patient_data=True)
    assert holding("cache", "green7") == []


def test_tables_as_people_hold_them_are_read_alike(table, federation):
    for site, own in table.groupby("site"):
        own.assign(file=own["file"].str.split("/", n=2).str[2]).to_csv(
            federation / site / "labels.csv", index=False
        )
    table = table.assign(acquired=pd.to_datetime(table["acquired"], format="mixed"))
    forms = [
        dict(iter(table.groupby("site"))),
        table.rename(columns={"site": "Hospital name"}).assign(site="trunk"),
        table.assign(site=table["site"].mask(table.index == 3, "North ")),
        table.set_index(["site", "patient_id"]),
        table.rename(columns={"site": "Site", "file": "Image path", "label": "Diagnosis"}),
        table.assign(file=table["file"].map(Path), label=table["label"].astype("category")),
        table.assign(file=table["file"].str.replace("/", "\\"), note="=1+1"),
        fedsim.federate(table.assign(file=table["file"].str.removeprefix("trio/")), root="trio"),
    ]
    assert [sides(form) == sides(federation) for form in forms] == [True] * len(forms)
    assert '"2019-05-01"' in json.dumps(fedsim.check(table)["sites"]["east"])
    assert holding("cache", ",=1+1") == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.drop(columns="site"), "needs one column 'site'"),
        (
            lambda t: t.assign(site=t["site"].mask(t.index == 3)),
            "from 0, row 3: the cell under 'site' names no site",
        ),
        (lambda t: t.assign(site=t["site"].mask(t.index == 3, "nort")), '{ "north": "nort" } in'),
        (lambda t: t.assign(site=t["site"].mask(t.index == 3, "unknown")), "names no site"),
        (lambda t: t.assign(site=["trunk", "foot"] * 36), "no parts of the body"),
        (lambda t: t.assign(patient_id=t["patient_id"].str[1:]), "same_patients = True in feder"),
        (lambda t: t.assign(file=t["file"].str[-7:]), "000.png is listed for north and east"),
        (lambda t: t.rename(columns={"file": "where"}), "no column 'file'"),
        (lambda t: t.assign(box=[[1, 2, 3, 4]] * len(t)), "a list in the column 'box'"),
        (lambda t: t[:0], "a row for each image"),
        (lambda t: {"north": "trio/north"}, "The table of north is a str"),
        (lambda t: [t], "is a list"),
        (lambda t: {}, "holds no table"),
    ],
)
def test_a_mistake_is_named_before_anything_is_kept(table, change, message):
    with pytest.raises(InputError, match=message):
        fedsim.simulate(change(table))
    assert not Path("cache/tables").exists()


def test_a_run_is_resumed_and_repeated_from_elsewhere_without_its_table(
    table, simulate, monkeypatch, capsys
):
    with monkeypatch.context() as patch:
        patch.setattr(Stages, "_evaluate", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            simulate(table, **QUICK)
    fedsim.check(table.assign(label="other"))  # Another table leaves the run's own alone.
    monkeypatch.chdir("trio/east")
    assert fedsim.simulate(resume=True)["status"] == "finished"
    fedsim.repeat()
    assert "Every score equals" in capsys.readouterr().err


def test_later_tables_join_update_and_score_in_the_runs_own_cache(table, simulate, capsys):
    early = table[table["site"] != "central"]
    first = simulate(early.drop(index=[0, 1, 2, 3, 4, 5]), cache="own", **QUICK)
    assert fedsim.update(data=early)["change"]["news"]["north"]["new"] == 6
    assert fedsim.join("central", data=table)["order"] == ["north", "east", "central"]
    assert fedsim.score(settings={"positive": "red"})["settings"]["positive"] == ["red"]
    assert fedsim.withdraw("east")["order"] == ["north", "central"]
    assert f"runs delete {first['run']}" in capsys.readouterr().err
    fedsim.delete_run(first["run"])
    assert len(fedsim.runs()) == 4
    assert not Path("cache/tables").exists()


def test_an_erased_patient_leaves_every_table_and_stays_out_of_later_ones(table, simulate):
    namesake = table.assign(patient_id=table["patient_id"].replace("ered3", "nred3"))
    fedsim.check(table.assign(note="an earlier version"))
    simulate(table, **QUICK)
    assert fedsim.erase(site="north", patient="nred3")["change"]["erased"] == ["north"]
    assert simulate(table.assign(note="a later one"), **QUICK)["sites"]["north"]["cases"] == 21
    assert "nred3" not in str(sides(table.assign(site=table["site"].str.title())))
    assert holding("cache", "nred3") == []
    namesake.loc[namesake["patient_id"] == "cred3", "patient_id"] = "nred3"
    namesake = fedsim.federate(namesake, table={"same_patients": False})
    assert {site for site, patient, _ in sides(namesake) if patient == "nred3"} == {"central"}


def test_one_person_at_two_sites_is_in_one_split(namesakes):
    data = fedsim.federate(namesakes, table={"same_patients": True})
    assert len({each[1:] for each in sides(data)}) == namesakes["patient_id"].nunique()
    assert {site.hospital for site in read_federation(data).sites} == {"all sites"}


def test_a_sites_number_is_no_finding_and_findings_may_be_lists(table):
    table = table[table["site"] != "central"].assign(site=lambda t: (t["site"] == "east") * 1)
    marks = table.drop(columns="label").join(pd.get_dummies(table["label"]))
    lists = table.assign(label=[{"blue": ["blue", "green"]}.get(n, []) for n in table["label"]])
    for data in (marks, lists):
        found = fedsim.check(data, task="multilabel")["sites"]["1"]["classes"]
        assert {name: n for name, n in found.items() if n} == {"blue": 10, "green": 10}


def test_what_takes_only_a_folder_says_so(classifier, table):
    with pytest.raises(InputError, match="A DataFrame cannot stand here"):
        fedsim.evaluate(classifier.model, table)


def test_masks_get_their_structures_from_federate(tmp_path):
    folder = write_masked_federation(tmp_path / "outlines")
    tables = {site: pd.read_csv(folder / site / "labels.csv") for site in ("north", "east")}
    data = fedsim.federate(
        tables,
        root=folder,
        sites={site: {"path": site} for site in tables},
        structures={"red": [255, 1], "green": 2},
    )
    ours, theirs = (fedsim.check(each, task="segmentation") for each in (data, folder))
    assert ours["can_run"]
    assert ours["sites"]["east"]["classes"] == theirs["sites"]["east"]["classes"] != {}
    with pytest.raises(InputError, match="structure is not a known key"):
        fedsim.federate(tables, structure={})


def test_the_page_of_a_check_shows_a_tables_images(table):
    fedsim.check(table, html="check.html")
    assert "data:image/" in Path("check.html").read_text(encoding="utf-8")


def test_findings_come_from_a_table_and_get_a_row_each(namesakes, simulate):
    marks = pd.get_dummies(namesakes["label"], dtype=float)
    data = dict(iter(namesakes.drop(columns="label").join(marks).groupby("site")))
    report = simulate(data, {"train.epochs": 1}, task="multilabel")
    assert sorted(report.by_class().index) == ["blue", "green", "red"]
    assert list(report.by_site().index) == report["order"]
    assert "blue" in report._repr_html_()


def test_grades_come_from_a_table_and_get_a_row_each(table, simulate):
    graded = table.assign(label=table["label"].map({"red": 1, "green": 2, "blue": 3}))
    report = simulate(graded, {"train.epochs": 1, "grades": ["1", "2", "3"]}, task="ordinal")
    assert list(report.by_class().index) == ["1", "2", "3"]
    assert len(report.by_stage()) == 9
