"""Regions and cases under a site's own column names, in one table for all, and through a cut."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

import fedsim
from fedsim.errors import InputError
from sites.cases.state import scores_folder
from sites.catalogue.federation import read_federation
from sites.catalogue.spec import SiteSpec
from sites.catalogue.studies.joining import images_by_case
from sites.catalogue.survey import survey
from sites.erasure.patients import erase_patient
from tests.helpers import write_table
from tests.server.runs.clinic import edit, reported, rows_of
from tests.sites.studies.test_joining import files, listed
from tests.sites.studies.test_runs import as_findings, csv_rows
from tests.sites.studies.views import BOTH, write_pair, write_views

OWN_NAMES = {"case_id": "Visit", "box": "ROI", "mask": "Outline"}
DESCRIBED = """
[table]
file = "all.csv"
columns = { case_id = "Visit", box = "ROI", mask = "Outline" }
[structures]
lesion = 2
"""


def as_one_table(folder):
    """Both sites number their files and cases alike, and each mask also outlines all else."""
    rows = []
    for site in sorted(folder.iterdir()):
        own = rows_of(site)
        rows += [{OWN_NAMES.get(k, k): v for k, v in r.items()} | {"site": site.name} for r in own]
        (site / "labels.csv").unlink()
    for file in folder.glob("*/drawn/*.png"):
        mask = 2 * (np.asarray(Image.open(file)) > 0).astype(np.uint8)
        mask[1:-1, 1:-1] = mask[1:-1, 1:-1].clip(1)
        mask[[0, -1]] = mask[:, [0, -1]] = 0
        Image.fromarray(mask).save(file)
    write_table(folder / "all.csv", rows)
    (folder / "federation.toml").write_text(DESCRIBED)
    return folder


def read(folder, task="classification"):
    """Each site's cases, as their files, boxes and masks."""
    found = {}
    for spec in read_federation(folder).sites:
        listing = survey(spec, task, region="box", by_case=True)
        assert (listing.problems, listing.warnings, listing.missing) == ([], [], set())
        found[spec.name] = {
            frozenset(
                ((spec.path / c.file).resolve(), (spec.path / c.mask).resolve(), c.crop, c.label)
                for c in images
            )
            for images in images_by_case(listing.cases)
        }
    return found


def test_a_site_names_its_own_columns_of_boxes_and_cases(tmp_path):
    table = "file,label,MRN,Visit,ROI a.png,x,p,1,x=0:2;y=1:3 b.png,x,p,1, c.png,x,p,2,"
    assert files(listed(tmp_path, table, columns={"case_id": "visit"})) == ["ab", "c"]
    spec = SiteSpec(name="s", path=tmp_path, columns={"box": "ROI", "case_id": "Exam"})
    assert survey(spec, region="box").cases[0].crop.box == ((0, 2), (1, 3))
    assert not survey(spec).problems
    assert "no column 'Exam'" in survey(spec, by_case=True).problems[0]
    table = "file,label,patient_id,case_id a.png,x,p,1 b.png,x,p,1"
    assert files(listed(tmp_path, table, columns={"case_id": ""})) == ["a", "b"]


@pytest.mark.parametrize(("column", "cases"), [("MRN", ["abc"]), ("Accession", ["ab", "c"])])
def test_the_column_of_cases_keeps_its_other_meaning(tmp_path, column, cases):
    table = "file,label,MRN,Accession a.png,x,p,1 b.png,x,p,1 c.png,x,p,2"
    listing = listed(tmp_path, table, columns={"case_id": column})
    assert (files(listing), listing.warnings) == (cases, [])
    assert {case.patient_id for case in listing.cases} == {"p"}


def test_a_named_column_of_cases_keeps_them_in_one_split_without_the_setting(tmp_path):
    table = "file,label,Visit a.png,x,1 b.png,x,1 c.png,x,2"
    a, b, c = listed(tmp_path, table, by_case=False, columns={"case_id": "Visit"}).cases
    assert a.patient == b.patient != c.patient


def test_two_tables_that_differ_only_in_a_box_are_refused(tmp_path):
    (tmp_path / "labels.csv").write_text("file,label,box\na.png,x,x=0:2 y=0:2\n")
    (tmp_path / "labels.tsv").write_text("file\tlabel\tbox\na.png\tx\tx=0:9 y=0:2\n")
    assert "differ" in survey(SiteSpec(name="s", path=tmp_path), region="box").problems[0]


@pytest.mark.parametrize("task", ["classification", "multilabel"])
def test_one_table_and_its_cut_by_site_give_the_cases_of_the_folders(tmp_path, command, task):
    pair = write_pair(tmp_path / "pair", 6)
    expected = read(as_findings(pair) if task == "multilabel" else pair, task)
    assert read(as_one_table(pair), task) == expected
    cut = command("import", "site", pair, "cut", "--by-column", "site", "--task", task)
    assert cut.code == 0, cut.err
    assert read(tmp_path / "cut", task) == expected


@pytest.mark.parametrize("patients", ["no column", "on first rows"])
def test_dealing_keeps_a_case_whole(tmp_path, command, patients):
    rows = write_views(site := tmp_path / "north", 12)
    for row in rows:
        if patients == "no column":
            del row["patient_id"]
        elif "v0n" not in row["file"]:
            row["patient_id"] = ""
    write_table(site / "labels.csv", rows)
    assert command("import", "site", site, "cut", "--deal", 3).code == 0
    sizes = [len(case) for cases in read(tmp_path / "cut").values() for case in cases]
    assert sorted(sizes) == sorted([1, 2, 3] * 4)


def test_an_erasure_names_the_images_that_are_the_patients_by_their_case(tmp_path):
    write_views(site := tmp_path / "north", 3)
    edit(site, lambda row: row | {"patient_id": row["patient_id"] * ("v0n" in row["file"])})
    erased = erase_patient(SiteSpec(name="north", path=site), "north2", tmp_path / "cache", None)
    assert erased.files == [f"images/v{view}n2.png" for view in range(3)]


def test_sites_that_differ_in_letter_case_keep_their_scores_apart(tmp_path):
    names, made = ["North", "north", "NORTH"], []
    for name in names:
        made.append(scores_folder(tmp_path, "run", name))
        made[-1].mkdir(parents=True)
    assert (made[0].name, len({folder.name.lower() for folder in made})) == ("North", 3)
    made[0].rmdir()
    assert [scores_folder(tmp_path, "run", name) for name in names] == made


@pytest.mark.slow
def test_predict_reads_one_table_as_the_run_did(export_run, command, tmp_path):
    made = export_run(
        lambda folder: as_one_table(write_pair(folder, doubt=0.3)),
        BOTH | {"save_case_scores": True, "train.epochs": 1},
    )
    stored = csv_rows(scores_folder(made.cache, made.report["run"], "east") / "stage-2.csv")
    expected = {row["file"].split("|")[0]: float(row["p(red)"]) for row in stored}
    model, moved = fedsim.load_model(made.model, device="cpu"), tmp_path / "moved"
    rows = model.predict(shutil.copytree(made.data, moved))
    assert (len(rows), {row["error"] for row in rows}) == (48, {None})
    found = {row["file"][len(str(moved)) + 1 :].replace("\\", "/"): row for row in rows}
    answers = {file: found[file]["probabilities"]["red"] for file in expected}
    assert answers == pytest.approx(expected, abs=1e-3)

    options = "--cache", made.cache, "--json", "--device", "cpu"
    evaluated = reported(command("evaluate", made.model, made.data, *options))
    assert evaluated["pooled"]["n"] == made.report["stages"][-1]["pooled"]["n"]
    (moved / "federation.toml").write_text(DESCRIBED.replace("Visit", "Exam"))
    with pytest.raises(InputError, match="no column 'Exam'"):
        model.predict(moved / "east")


def test_a_check_counts_cases_as_a_run_does_and_says_that_it_shows_crops(tmp_path, command):
    pair = as_one_table(write_pair(tmp_path / "pair", 24))
    flags = "--set", "by_case=true", "--set", "region.by=mask", "--html", "page.html", "--json"
    east = json.loads(command("check", pair, *flags).out)["sites"]["east"]
    assert (east["cases"], east["classes"]) == (24, {"green": 12, "red": 12})
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "east</a></th><td>24</td>" in page
    assert "Each is cropped to its mask" in page
