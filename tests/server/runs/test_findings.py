"""Whole runs with several findings for an image, and with grades."""

import csv
import io
import json

import pytest
from sklearn.metrics import roc_auc_score

import fedsim
from fedsim.errors import InputError
from tests.findings import finding_rows, write_finding_federation, write_finding_site
from tests.helpers import outcome, write_federation, write_site, write_table
from tests.server.runs.clinic import cases_of, edit, reported, rows_of
from tests.server.runs.test_resume import stop_at_commit

GRADES = {"task": "ordinal", "grades": ["Red", "green", "blue"]}


def as_a_list(row, between="|"):
    names = [name for name in ("red", "green") if row.pop(name) == "1"]
    return row | {"label": between.join(names) or "No Finding"}


@pytest.fixture(scope="module")
def made(export_run):
    return export_run(write_finding_federation, task="multilabel")


@pytest.fixture
def data(tmp_path):
    return write_finding_federation(tmp_path / "data")


def test_a_finding_that_a_site_does_not_record_is_unknown_there(made):
    last = made.report["stages"][-1]
    assert [*last["sites"]["north"]["findings"]] == ["green", "red"]
    assert last["pooled"]["findings"]["blue"] == last["sites"]["east"]["findings"]["blue"]
    assert last["pooled"]["finding_auroc"] > 0.95
    # So the model is not taught that north has none, and finds it there.
    rows = fedsim.load_model(made.model).predict(sorted(made.data.glob("north/*.png")))
    truth = [index // 4 % 2 for index in range(len(rows))]
    assert roc_auc_score(truth, [row["probabilities"]["blue"] for row in rows]) > 0.9


def test_predict_and_evaluate_give_the_runs_own_scores(made, command):
    tested = [c for c in cases_of(made.cache, made.report["run"], "east") if c.split == "test"]
    files = [made.data / "east" / case.file for case in tested]
    rows = [*csv.DictReader(io.StringIO(command("predict", made.model, *files, "--csv").out))]
    found = sum("red" in row["findings"].split("|") for row in rows)
    own = made.report["stages"][-1]["sites"]["east"]["findings"]
    assert found == own["red"]["true_positives"] + own["red"]["false_positives"]
    words = "evaluate", made.model, made.data / "east", "--cache", made.cache
    assert reported(command(*words, "--json"))["pooled"]["findings"] == own
    assert "Each finding" in command(*words).out


@pytest.mark.slow
@pytest.mark.parametrize("method", ["local", "pooled", "fedavg"])
def test_the_baselines_learn_them(simulate, data, method):
    report = simulate(data, method=method, task="multilabel")
    assert report["summary"]["final_finding_auroc"] > 0.9
    if method == "local":  # One site's model says nothing of what it never recorded.
        (row,) = fedsim.predict(fedsim.export("north", site="north"), data / "north/2015-005.png")
        assert ([*row["probabilities"]], row["findings"]) == (["green", "red"], ["red"])


@pytest.mark.slow
def test_a_resumed_run_is_the_same(simulate, data, workspace, monkeypatch):
    whole = outcome(simulate(data), workspace)
    with monkeypatch.context() as patch:
        stop_at_commit(patch, 3)
        with pytest.raises(KeyboardInterrupt):
            simulate(data)
    assert outcome(fedsim.simulate(resume=True, device="cpu"), workspace) == whole


@pytest.mark.slow
@pytest.mark.parametrize("privacy", [{}, {"privacy.epsilon": 8}, {"privacy.exact_counts": False}])
def test_the_life_of_a_model(simulate, tmp_path, command, privacy):
    data = write_finding_federation(tmp_path / "data", cases=240)
    scores = simulate(data, privacy)["stages"][-1]
    assert scores["pooled"]["finding_auroc"] > 0.85
    assert "blue" not in scores["sites"]["north"]["findings"]
    north = data / "north"
    later = finding_rows(north, acquired="2024", cases=120)
    write_table(north / "labels.csv", [row | {"blue": -1} for row in rows_of(north)] + later)
    updated = reported(command("update", "--json"))
    assert updated["turns"] == ["north", "east", "north"]
    assert updated["change"]["news"].get("north", {}).get("changed", 0) == 0
    write_finding_site(data / "south", ["blue"], "2025", border=255, cases=120)
    assert reported(command("join", "south", "--json"))["order"][-1] == "south"
    lines = [
        ["report", "--html", "--to", "report.html"],
        ["audit", "--data", data],
        ["export", "--to", "model"],
        ["monitor", "model", north],
        *[["finish", "model", "--data", north, "--to", "own"], ["predict", "own", north]]
        * ("privacy.epsilon" in privacy),
    ]
    for words in lines:
        result = command(*words)
        assert result.code == 0, result.err
    if "privacy.epsilon" in privacy:  # At home it learns from both batches.
        assert fedsim.load_model("own").predict(north / "2024-005.png")[0]["findings"] == [
            "red",
            "blue",
        ]


def test_a_finding_that_few_patients_lack_is_not_sent(simulate, data, command):
    edit(data / "north", lambda row: row | {"red": int(row["file"] > "2015-001.png")})
    report = simulate(data, {"train.epochs": 1})
    assert report["sites"]["north"]["withheld"] == ["red"]
    assert "patients with it, or without it" in " ".join(command("report").out.split())


def test_under_noise_no_patient_decides_which_findings_are_recorded(simulate, data):
    edit(data / "north", as_a_list)
    settings = {"privacy.epsilon": 8, "privacy.classes": ["red", "green", "blue"]}
    with pytest.raises(InputError, match=r'findings = \["green", "red"\]'):
        simulate(data, settings)
    with (data / "federation.toml").open("a") as file:
        file.write("[sites.north]\nfindings = ['red', 'green']\n")
    assert [*simulate(data, settings)["sites"]["north"]["classes"]] == ["green", "red"]


@pytest.mark.parametrize("between", ["|", "; ", ", "])
def test_lists_of_findings_do_not_pass_for_classes(command, tmp_path, between):
    write_finding_site(north := tmp_path / "data" / "north", ("red", "green"))
    edit(north, lambda row: as_a_list(row, between))
    refused = command("check", north.parent)
    assert (refused.code, "Give --task multilabel" in refused.err) == (2, True)
    assert command("check", north.parent, "--task", "multilabel").code == 0
    edit(north, lambda row: row | {"label": row["label"].replace(f"red{between}", "pale, ")})
    assert command("check", north.parent).code == 0


def test_a_run_too_small_to_judge_says_so(simulate, tmp_path, command):
    report = simulate(write_finding_federation(tmp_path / "data", cases=12), {"train.epochs": 1})
    assert report["stages"][-1]["pooled"]["findings_judged"] == []
    assert "Left out of the means over findings" in command("report").out


def test_grades_are_learnt_as_classes_and_scored_by_distance(simulate, tmp_path, command):
    data = tmp_path / "data"
    write_site(data / "north", {"red": 40, "green": 40, "blue": 40})
    plain, report = (simulate(data, settings) for settings in ({}, GRADES))
    assert report["summary"]["final_accuracy"] == plain["summary"]["final_accuracy"]
    assert [*report["details"]["pooled"]["confusion"]] == ["red", "green", "blue"]
    assert "Kappa" in command("report").out
    assert command("export", "--to", "model").code == 0
    assert "one of the grades red, green, blue" in (tmp_path / "model/MODEL_CARD.md").read_text(
        "utf-8"
    )
    scores = reported(command("evaluate", "model", data / "north", "--json"))["pooled"]
    assert scores["kappa"] == report["summary"]["kappa"] > 0.9
    write_site(tmp_path / "other", {"red": 5, "ash": 5})
    assert "grades does not name 'ash'" in command("evaluate", "model", tmp_path / "other").err


@pytest.mark.slow
def test_grades_with_noise(simulate, tmp_path):
    write_site(tmp_path / "data" / "north", {"red": 100, "green": 100, "blue": 100})
    scores = simulate(tmp_path / "data", GRADES | {"privacy.epsilon": 8})["stages"][-1]["pooled"]
    assert scores["kappa"] > 0.6
    assert sum(row["n"] for row in scores["by_distance"]) == scores["n"]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"task": "ordinal"}, json.dumps(["blue", "green", "red"])),
        (GRADES | {"grades": "red,green,blue"}, json.dumps(["blue", "green", "red"])),
        (GRADES | {"grades": ["red", "green"]}, "grades does not name 'blue'"),
        (GRADES | {"grades": ["red", "Red"]}, "names something twice"),
        ({"grades": ["red", "green", "blue"]}, "only the task ordinal"),
    ],
)
def test_the_order_must_be_declared(simulate, tmp_path, settings, cause):
    with pytest.raises(InputError) as refused:
        simulate(write_federation(tmp_path / "trio"), settings)
    assert cause in str(refused.value)
