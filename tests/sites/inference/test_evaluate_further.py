"""Subgroups, case scores, a local threshold and a second model."""

import csv
import json
import os
import shutil
from pathlib import Path

import pytest
from sklearn.metrics import accuracy_score, balanced_accuracy_score

import fedsim
from fedsim.fingerprints import derive_seed
from tests.helpers import write_masked_site, write_site, write_table

POSITIVE = ("ash", "red")


@pytest.fixture
def evaluate(command):
    def run(*arguments):
        result = command("evaluate", *arguments, "--json")
        assert result.code == 0, result.err
        return json.loads(result.out)

    return run


@pytest.fixture
def west(tmp_path):
    rows = write_site(tmp_path / "west", {"ash": 40, "slate": 30}, border=0)
    for number, row in enumerate(rows):
        row |= {"age": 30 + 20 * (number % 2), "room": "=<b>" if number < 68 else "cellar"}
    write_table(tmp_path / "west/labels.csv", rows)
    return rows


def answers(model, rows, **options):
    return fedsim.load_model(model, **options).predict(Path("west", row["file"]) for row in rows)


def read_scores(file="scores.csv"):
    return list(csv.DictReader(Path(file).read_text(encoding="utf-8-sig").splitlines()))


def test_subgroups_and_case_scores_are_those_of_the_predictions(evaluate, classifier, west):
    asked = "--subgroups", "age:40", "--subgroups", "room", "--case-scores", "scores.csv"
    groups = evaluate(classifier.model, "west", *asked)["pooled"]["subgroups"]
    true, said = [row["label"] for row in west], answers(classifier.model, west)
    for name, start in ("under 40", 0), ("40+", 1):
        expected = balanced_accuracy_score(true[start::2], [s["label"] for s in said[start::2]])
        assert groups["age:40"]["groups"][name]["balanced_accuracy"] == pytest.approx(expected)
    assert groups["room"] == {"groups": {}, "withheld": 70}  # It would give the cellar away.
    page = Path("evaluation.html").read_text(encoding="utf-8")
    assert "under 40" in page
    assert "cellar" not in page
    written = read_scores()
    assert [(r["file"], r["patient_id"], r["answer"]) for r in written] == [
        (row["file"], row["patient_id"], s["label"]) for row, s in zip(west, said, strict=True)
    ]
    ash = [each["probabilities"]["ash"] for each in said]
    assert [float(row["p(ash)"]) for row in written] == pytest.approx(ash, abs=1e-4)
    assert written[0]["room"] == "'=<b>"
    assert os.name == "nt" or not Path("scores.csv").stat().st_mode & 0o077


def test_a_local_threshold_is_scored_on_other_patients_and_predict_takes_it(
    evaluate, classifier, west
):
    local = evaluate(classifier.model, "west", "--sensitivity", 0.8)["local_threshold"]
    said = answers(classifier.model, west, threshold=local["threshold"])
    by_patient = {row["patient_id"]: each for row, each in zip(west, said, strict=True)}
    ill = sorted(
        (row["patient_id"] for row in west[:40]),
        key=lambda name: derive_seed("threshold", f"west/id:{name}"),
    )
    choosing, scored = ([by_patient[name] for name in half] for half in (ill[::2], ill[1::2]))
    # Below the fourth lowest of 20 lie 4 in 21 new patients, which is just under a fifth.
    fourth = sorted(sum(s["probabilities"][name] for name in POSITIVE) for s in choosing)[3]
    assert 0.9 * fourth < local["threshold"] <= fourth + 1e-6
    assert (local["chosen_on"], local["positive"], local["negative"]) == (20, 20, 30)
    assert local["missed"] == sum(not each["positive"] for each in scored)
    assert local["false_alarms"] == sum(each["positive"] for each in said[40:])
    assert f"--threshold {local['threshold']}" in Path("evaluation.html").read_text("utf-8")
    assert not any(each["positive"] for each in answers(classifier.model, west, threshold=1))

    strict = evaluate(classifier.model, "west", "--sensitivity", 0.98)["local_threshold"]
    assert strict["threshold"] is None
    assert "takes 97 positive patients" in strict["undefined"]["threshold"]


def test_two_models_are_compared_on_the_cases_that_neither_has_seen(
    evaluate, classifier, export_run, west, tmp_path
):
    same = evaluate(classifier.model, "west", "--against", classifier.model)["against"]
    change = same["changes"]["accuracy"]
    assert (change["difference"], change["verdict"], change["paired"]) == (0, "noise", True)
    assert change["interval"][1] < 0.12  # Unpaired, 70 cases would leave 0.17.

    other = export_run(lambda folder: shutil.copytree(tmp_path / "west", folder / "west"))
    both = "--against", other.model, "--case-scores", "scores.csv"
    result, tested = evaluate(classifier.model, "west", *both), other.report["stages"][-1]["pooled"]
    assert result["pooled"]["n"] == result["against"]["pooled"]["n"] == tested["n"]
    assert sum(result["left_out"].values()) == 70 - tested["n"]
    rows, change = read_scores(), result["against"]["changes"]["accuracy"]
    said = [each["label"] for each in answers(classifier.model, rows)]
    assert change["before"] == pytest.approx(tested["accuracy"])
    assert change["after"] == pytest.approx(accuracy_score([row["label"] for row in rows], said))


def test_masks_have_subgroups_case_scores_and_a_comparison(evaluate, segmenter, tmp_path):
    write_masked_site(tmp_path / "own/west", {"red": 255})
    (tmp_path / "own/federation.toml").write_text("structures.red = 255")
    rows = read_scores("own/west/labels.csv")
    write_table(
        Path("own/west/labels.csv"), [r | {"side": "ab"[i % 2]} for i, r in enumerate(rows)]
    )
    asked = "--subgroups", "side", "--case-scores", "scores.csv", "--against", segmenter.model
    result = evaluate(segmenter.model, "own/west", *asked)
    dice = [float(row["dice"]) for row in read_scores() if row["side"] == "a" and row["dice"]]
    group = result["pooled"]["subgroups"]["side"]["groups"]["a"]
    assert (len(dice), group["dice"]) == (8, pytest.approx(sum(dice) / 8))
    assert result["against"]["changes"]["dice"]["difference"] == 0


def test_mistakes_are_refused_and_overwrite_nothing(command, classifier, segmenter, west):
    table = Path("west/labels.csv").read_bytes()
    for words, message in (
        (["evaluate", classifier.model, "--case-scores", "west/labels.csv"], "exists already"),
        (["evaluate", classifier.model, "--case-scores", "no/scores.csv"], "Cannot write"),
        (["evaluate", classifier.model, "--subgroups", "agee"], "a value for 'agee'"),
        (["evaluate", classifier.model, "--sensitivity", 95], "such as 0.95"),
        (["evaluate", classifier.model, "--sensitivity", "nan"], "such as 0.95"),
        (["evaluate", classifier.model, "--against", segmenter.model], "the same task"),
        (["evaluate", segmenter.model, "--sensitivity", 0.9], "without 'positive'"),
        (["predict", segmenter.model, "--threshold", 0.5], "without 'positive'"),
        (["predict", classifier.model, "--threshold", 20], "between 0 and 1"),
    ):
        result = command(*words, "west")
        assert (result.code, message in result.err) == (2, True), result.err
    assert Path("west/labels.csv").read_bytes() == table
    assert not Path("evaluation.html").exists()
