"""Comparisons in which some rows have noise."""

import csv
import json
import shutil

import pytest

from tests.helpers import set_flags, write_site


@pytest.fixture
def compare(command, tiny, tmp_path):
    write_site(tmp_path / "pair" / "north", {"red": 20, "grey": 20}, "2015")
    write_site(tmp_path / "pair" / "south", {"red": 15, "grey": 15}, "2020", border=200)
    settings = {key: tiny[key] for key in ("backbone.name", "image.size")}

    def run(*arguments, code=0):
        flags = ["--data", tmp_path / "pair", "--devices", "cpu", "--seeds", "1", "--json"]
        result = command("compare", *flags, *set_flags(settings), *arguments)
        assert result.code == code, result.err
        return result.err if code else json.loads(result.out)

    return run


def test_the_study_pairs_its_rows_and_training_alone_needs_no_noise(compare):
    asked = ("--study", "privacy", "--methods", "routed,local", "--set", "backbone.top_blocks=2")
    plan = {job["row"]: job["settings"] for job in compare(*asked, "--dry-run")}
    assert {row: own["privacy"]["epsilon"] for row, own in plan.items()} == {
        "routed, no noise": None,
        **{f"routed, epsilon {epsilon}": epsilon for epsilon in (16, 8, 4, 2, 1)},
        "local, no noise": None,
    }
    assert {(s["privacy"]["exact_counts"], s["split"]["version"]) for s in plan.values()} == {
        (True, 3)
    }


def test_varying_epsilon_draws_the_score_against_it_and_reuses_runs(compare, tmp_path):
    asked = ("--methods", "simplecil", "--vary", "privacy.epsilon=none,8,2")
    asked += ("--score", "final_accuracy")
    result = compare(*asked, "--to", "out")
    assert [row["against_first"]["n"] for row in result["rows"][1:]] == [1, 1]
    notes = " ".join(result["notes"])
    assert all(words in notes for words in ("no privacy guarantee", "So that rows pair"))
    figure = (tmp_path / "out" / "comparison-privacy.svg").read_text(encoding="utf-8")
    assert "Epsilon (lower is more private): 2;" in figure
    with (tmp_path / "out" / "comparison.csv").open(encoding="utf-8") as file:
        assert [line["epsilon"] for line in csv.DictReader(file)] == ["", "8.0", "2.0"]
    assert [job["state"] for job in compare(*asked, "--dry-run")] == ["finished"] * 3


@pytest.mark.slow
def test_runs_without_fingerprints_pair_over_folds_and_are_reused_only_for_their_data(
    compare, tmp_path
):
    asked = ["--methods", "simplecil,local", "--folds", "2", "--set", "privacy.epsilon=8"]
    asked += set_flags({"privacy.exact_counts": False, "train.epochs": 1, "backbone.top_blocks": 1})
    result = compare(*asked)
    private, alone = result["rows"]
    assert (private["privacy"]["epsilon"], alone["privacy"]["epsilon"]) == (8, None)
    assert private["gain"]["n"] == 2
    assert any("'local' ran without noise" in note for note in result["notes"])
    assert [job["state"] for job in compare(*asked, "--dry-run")] == ["finished"] * 4
    images = tmp_path / "pair" / "north" / "images"
    write_site(tmp_path / "other", {"red": 1})
    shutil.copy(tmp_path / "other" / "images" / "000.png", images / "000.png")
    assert [job["state"] for job in compare(*asked, "--dry-run")] == ["new"] * 4


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("--methods", "simplecil", "--validation"), "no validation scores"),
        (("--methods", "simplecil,dk-ddil"), "'dk-ddil' has no private form"),
        (("--methods", "local"), "None of these methods has a private form"),
    ],
)
def test_what_cannot_be_compared_with_noise_is_refused(compare, arguments, words):
    assert words in compare(*arguments, "--set", "privacy.epsilon=8", code=2)
