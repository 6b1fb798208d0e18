import json
import shutil

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import recall_score

import fedsim
from server.reporting.monitoring import stored_watches
from server.store import Workspace
from tests.helpers import ROOT, write_masked_site, write_site, write_table
from tests.sites.imaging.builders import image, save

USUAL = {"red": 8, "ash": 8, "slate": 8}


@pytest.fixture
def monitor(command):
    def run(*arguments):
        result = command("monitor", *arguments, "--json")
        assert result.code == 0, result.err
        return json.loads(result.out) | {"err": result.err}

    return run


def write_months(folder, months, change=lambda row: row):
    """`months` gives each date its counts and its border."""
    rows = []
    for number, (day, (counts, border)) in enumerate(months.items(), 1):
        for row in write_site(folder / f"batch{number}", counts, day, border):
            row |= {"file": f"batch{number}/{row['file']}"}
            rows.append(change(row | {"patient_id": f"Mrs{number}{row['patient_id']}"}))
        (folder / f"batch{number}/labels.csv").unlink()
    write_table(folder / "labels.csv", rows)
    return rows


def verdicts(result):
    """The tiny backbone has so few features that a quarter of unchanged months stay unclear."""
    words = {"familiar": "quiet", "unclear": "quiet"}
    found = ((each, each["looks"]["verdict"]) for each in result["periods"])
    return {each["title"]: (each["images"], words.get(word, word)) for each, word in found}


def test_unchanged_months_seldom_raise_an_alarm(monitor, classifier, tmp_path):
    months = {f"{year}-{n:02d}": (USUAL, 0) for year in (2023, 2024) for n in range(1, 11)}
    write_months(tmp_path / "new", months, lambda row: row | {"label": ""})
    found = [each["looks"]["verdict"] for each in monitor(classifier.model, "new")["periods"]]
    assert len(found) == 20
    assert found.count("changed") <= 1
    assert found.count("familiar") > 10


def test_a_changed_scanner_is_found_in_its_month_unless_the_model_knows_it(
    monitor, command, classifier, tmp_path
):
    months = {
        "2024-01-31": (USUAL, 0),
        "2024-02-01": ({"blue": 8, "ash": 8, "slate": 8}, 128),
        "2024-03-15": (USUAL, 255),
        "": ({"red": 4}, 0),
    }
    write_months(tmp_path / "new", months, lambda row: {k: row[k] for k in row if k != "label"})
    result = monitor(classifier.model, "new")
    assert verdicts(result) == {
        "2024-01": (24, "quiet"),
        "2024-02": (24, "quiet"),
        "2024-03": (24, "changed"),
        "Undated": (4, "too_few"),
    }
    assert result["periods"][0]["looks"]["like"] == "north"
    assert [each["performance"] for each in result["periods"]] == [None] * 4
    text = command("monitor", classifier.model, "new").out
    assert "2024-03: These images do not look like what the model knows." in text
    assert "nothing here says whether the answers are right" in text


def test_labels_are_held_against_the_sites_own_tests(monitor, export_run, tmp_path):
    def write(folder):
        write_site(folder / "north", {"red": 40, "green": 40}, "2015")
        write_site(folder / "east", {"red": 6, "green": 6}, "2019", border=128)

    def relabelled(row):
        swapped = {"red": "green", "green": "red"}[row["label"]]
        label = {"2024-02": swapped, "2024-03": ""}.get(row["acquired"], row["label"])
        return row | {"label": label}

    made = export_run(write, {"split.test": 0.3, "train.epochs": 1})
    months = {f"2024-0{n}": ({"red": 12, "green": 8}, 0) for n in (1, 2, 3)}
    rows = write_months(tmp_path / "new", months, relabelled)
    result = monitor(made.model, "new")
    good, bad, unlabelled = (each["performance"] for each in result["periods"])
    assert (good["verdict"], bad["verdict"], unlabelled) == ("noise", "worse", None)
    assert verdicts(result)["2024-03"] == (20, "quiet")
    assert "left out" not in result["err"]
    said = fedsim.load_model(made.model).predict(tmp_path / "new" / r["file"] for r in rows[20:40])
    pair = [row["label"] for row in rows[20:40]], [each["label"] for each in said]
    assert bad["after"] == pytest.approx(recall_score(*pair, average="macro"))
    north = made.report["stages"][-1]["sites"]["north"]["balanced_accuracy"]
    assert (bad["against"], bad["before"]) == ("north", pytest.approx(north))
    sentence = result["periods"][1]["sentences"]["performance"]
    assert sentence.startswith("The model does worse")
    assert f"is {bad['after']:.1%}, against {north:.1%} at north" in sentence
    # East tested too few patients of each class, whose results no export holds.
    assert json.loads((made.model / "manifest.json").read_text())["site_results"]["east"] == {}
    east = monitor(made.model, "new", "--site", "east")["periods"][1]
    assert (east["performance"]["verdict"], east["performance"]["classes"]) == (None, {})


def test_dates_come_from_headers_and_folders_and_small_months_wait(monitor, classifier, tmp_path):
    rows = write_site(tmp_path / "source", {"red": 20, "ash": 20})
    for number, row in enumerate(rows):
        file = tmp_path / "source" / row["file"]
        if number < 24:
            day = ("20240105", "20240220")[number >= 12]
            tags = {"StudyDate": day, "PatientID": f"K{number // 2}"}
            tags |= {"SeriesInstanceUID": f"1.2.{number}", "StudyInstanceUID": f"1.3.{number}"}
            pixels = np.asarray(Image.open(file))
            save(image(pixels, "RGB", **tags), tmp_path / f"new/dicom/{number}.dcm")
        else:
            folder = tmp_path / "new" / ("2024/05" if number < 34 else "rest")
            folder.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, folder)
    periods = monitor(classifier.model, "new")["periods"]
    assert [(each["title"], each["images"], each["patients"]) for each in periods] == [
        ("2024-01 to 2024-02", 24, 12),
        ("2024-05", 10, 10),
        ("Undated", 6, 6),
    ]


def test_each_month_may_be_a_site_and_a_year_is_no_january(monitor, classifier, tmp_path):
    write_site(tmp_path / "months/2024-01", USUAL, acquired="")
    write_site(tmp_path / "months/2024-02", USUAL, acquired="", border=255)
    found = verdicts(monitor(classifier.model, "months"))
    assert found == {"2024-01": (24, "quiet"), "2024-02": (24, "changed")}
    write_months(tmp_path / "years", {"2019-2022": (USUAL, 0), "2023": (USUAL, 0)})
    assert list(verdicts(monitor(classifier.model, "years"))) == ["2019 to 2022", "2023"]


def test_what_is_stored_names_nobody_and_goes_with_the_run(monitor, classifier, tmp_path):
    store, run = Workspace(tmp_path / "workspace"), classifier.report["run"]
    few = {"red": 12, "ash": 2, "zebra": 1}
    write_months(tmp_path / "a", {"2024-01": (few, 0), "2024-02": (USUAL, 0), "": ({"red": 2}, 0)})
    write_months(tmp_path / "b", {"2024-02": (USUAL, 255), "2024-03": ({"red": 3}, 0)})
    monitor(classifier.model, "a")
    assert not store.folder.exists()
    shutil.copytree(classifier.workspace, store.folder)
    for folder in "ab":
        monitor(classifier.model, folder, "--site", "north")
    (watch,) = stored_watches(store, run)
    assert verdicts(watch) == {"2024-01": (15, "quiet"), "2024-02": (24, "changed")}
    (file,) = store.run_folder(run).rglob("*.json")
    assert not any(word in file.read_text() for word in ("Mrs", ".png", "batch", "zebra"))
    assert "ash" not in watch["periods"][0]["performance"]["classes"]
    store.delete(run)  # The command would also take it from the cache, which other tests share.
    assert not file.exists()


def test_masks_are_watched_with_and_without_their_table(monitor, segmenter, tmp_path):
    write_masked_site(tmp_path / "own/2024-01", {"red": 255}, "")
    write_masked_site(tmp_path / "own/2024-02", {"red": 255}, "", border=200)
    (tmp_path / "own/federation.toml").write_text("structures.red = 255")
    result = monitor(segmenter.model, "own")
    assert verdicts(result) == {"2024-01": (20, "quiet"), "2024-02": (20, "changed")}
    (tmp_path / "own/2024-01/labels.csv").rename("table.csv")
    (bare,) = monitor(segmenter.model, "own/2024-01")["periods"]
    assert bare["looks"]["shift"] == pytest.approx(result["periods"][0]["looks"]["shift"], abs=2e-3)
    assert bare["performance"] is None


def test_a_private_model_says_what_it_cannot_and_a_finished_one_can(
    monitor, command, export_run, tmp_path
):
    def write(folder):
        write_site(folder / "north", {"red": 30, "green": 30}, "2015")
        write_site(folder / "east", {"red": 30, "green": 30}, "2019", border=128)

    made = export_run(write, {"privacy.epsilon": 8, "privacy.classes": ["red", "green"]})
    shutil.copytree(made.workspace, tmp_path / "workspace")
    months = {f"2024-0{n}": ({"red": 10, "green": 10}, b) for n, b in ((1, 0), (2, 128))}
    write_months(tmp_path / "new", months)
    result = monitor(made.model, "new")
    assert [each["looks"]["shift"] for each in result["periods"]] == [None, None]
    assert "familiar" not in {each["looks"]["verdict"] for each in result["periods"]}
    assert "fedsim finish" in result["cautions"][0]
    where = "--data", made.data, "--site", "north", "--cache", made.cache
    assert command("finish", made.model, *where, "--to", "own").code == 0
    found = verdicts(monitor("own", "new"))
    assert found == {"2024-01": (20, "quiet"), "2024-02": (20, "changed")}
    store = Workspace(tmp_path / "workspace")
    assert stored_watches(store, made.report["run"]) == []
    monitor("own", "new", "--workspace", store.folder)
    assert [each["finished_at"] for each in stored_watches(store, made.report["run"])] == ["north"]


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0", "0.3.0"])
def test_an_older_export_says_what_it_lacks(monitor, tmp_path, release):
    record = ROOT / "tests/releases" / release
    write_site(tmp_path / "new", {"red": 10, "green": 10}, "2024-01")
    result = monitor(record / "model", "new", "--backbone", record / "backbone")
    assert result["periods"][0]["looks"]["shift"] is not None
    assert "Export its run again" in result["cautions"][0]


def test_a_model_without_a_router_leaves_it_to_the_labels(monitor, export_run, tmp_path):
    counts = {"red": 30, "green": 30}
    made = export_run(lambda folder: write_site(folder / "north", counts), method="simplecil")
    write_site(tmp_path / "new", {"red": 6, "green": 6}, "2024-01")
    result = monitor(made.model, "new")
    (period,) = result["periods"]
    assert (period["looks"]["verdict"], period["performance"]["verdict"]) == ("unknown", "noise")
    assert "only labels can show a change" in result["cautions"][0]


def test_mistakes_are_refused_with_their_cause(monitor, command, classifier, tmp_path):
    (tmp_path / "empty").mkdir()
    write_site(tmp_path / "vague", {"red": 6}, "03/04/2024")
    write_site(tmp_path / "alien", {"cat": 6})
    rows = write_months(tmp_path / "torn", {"2024-01": (USUAL, 0)}, lambda r: r | {"label": ""})
    (tmp_path / "torn" / rows[0]["file"]).unlink()
    for words, message in (
        (["nowhere"], "is not a folder"),
        (["empty"], "empty"),
        ([classifier.data], "holds several sites"),
        (["vague"], "date_order"),
        (["alien"], "none of the model's classes"),
        (["torn"], "give --skip-bad-files"),
        (["torn", "--site", "nort"], "Did you mean 'north'"),
        (["torn", "--workspace", "empty"], "There is no run"),
    ):
        result = command("monitor", classifier.model, *words)
        assert (result.code, message in result.err) == (2, True), result.err
    result = monitor(classifier.model, "torn", "--skip-bad-files")
    assert (result["left_out"], result["periods"][0]["images"]) == ({"unreadable": 1}, 23)


def test_the_cases_that_taught_the_model_are_left_out(monitor, classifier):
    result = monitor(classifier.model, classifier.data / "north")
    tested = classifier.report["stages"][-1]["sites"]["north"]["n"]
    assert (result["name"], [*verdicts(result).values()]) == ("north", [(tested, "quiet")])
    assert result["left_out"] == {"trained or tuned on": 60 - tested}
