"""A finished run is scored again."""

import pytest

from sites.client.site import Site
from tests.server.runs.clinic import add, cases_of, edit, model_of, reported

ASKED = {"positive": ["red"], "target_sensitivity": 0.95, "subgroups": ["scanner", "age"]}
WORDS = ("--set", "positive=red", "--set", "target_sensitivity=0.95")
WORDS += ("--set", 'subgroups=["scanner", "age"]')


@pytest.fixture
def clinic(tmp_path):
    for name, border in ("north", 0), ("east", 128):
        site = tmp_path / "clinic" / name
        add(site, {"red": 40, "ash": 40}, str(2020 + border // 100), border)
        edit(
            site,
            lambda row: (
                row
                | {"scanner": "AB"[int(row["file"][-5]) % 2], "age": 30 + len(row["file"]) % 2 * 33}
            ),
        )
    return tmp_path / "clinic"


def test_it_gives_what_a_run_with_those_settings_gives_without_training(
    simulate, clinic, command, workspace, tmp_path, monkeypatch
):
    direct = simulate(clinic, ASKED | {"train.epochs": 1})
    parent = simulate(clinic, {"train.epochs": 1})
    for case in cases_of(tmp_path / "cache", parent["run"], "north"):
        if case.split == "train":
            (clinic / "north" / case.file).unlink()
    monkeypatch.delattr(Site, "_teachers")
    child = reported(command("score", *WORDS, "--json"))
    assert child["details"]["pooled"]["screening"]
    assert child["details"]["pooled"]["subgroups"].keys() == {"scanner", "age"}
    assert (child["details"], child["stages"]) == (direct["details"], direct["stages"])
    assert model_of(workspace, child) == model_of(workspace, parent)
    assert (child["parent"], child["change"]["trained"]) == (parent["run"], [])


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "with these settings already"),
        (["--set", "train.batch_size=3"], "trains nothing"),
        (["--set", "target_sensitivity=0.8"], "would do nothing"),
        (["--set", "positive=pink"], "pink"),
        (["--set", "subgroups=ward"], "ward"),
    ],
)
def test_what_cannot_be_scored_is_refused_and_leaves_no_run(
    simulate, federation, command, words, cause
):
    parent = simulate(federation, method="simplecil")
    result = command("score", *words)
    assert (result.code, cause in result.err) == (2, True), result.err
    assert [run["run"] for run in reported(command("runs", "--json"))] == [parent["run"]]


def test_corrected_subgroups_are_read_again(simulate, clinic, command):
    simulate(clinic, {"subgroups": ["scanner"]}, method="simplecil")
    edit(clinic / "east", lambda row: row | {"scanner": "C"})
    child = reported(command("score", "--set", "subgroups=scanner", "--json"))
    groups = child["details"]["sites"]["east"]["subgroups"]["scanner"]["groups"]
    assert [name.upper() for name in groups] == ["C"]


def test_with_noise_a_new_column_is_known_and_a_misspelt_one_costs_nothing(
    simulate, clinic, command, tmp_path
):
    def accounts():
        return {f: f.read_bytes() for f in (tmp_path / "cache/accounts").rglob("*") if f.is_file()}

    simulate(clinic, {"privacy.epsilon": 8})
    before = accounts()
    values = ("--set", 'privacy.subgroup_values=["A", "B"]')
    result = command("score", "--set", "subgroups=scaner", *values)
    assert (result.code, "'scaner'" in result.err, accounts()) == (2, True, before)
    child = reported(command("score", "--set", "subgroups=scanner", "--json"))
    assert child["details"]["pooled"]["subgroups"]["scanner"]["not_recorded"] == []
