"""The search for a learning rate."""

import csv
import json

import pytest

from fedsim.errors import RunError
from server.reporting.reports import build_report
from server.store.workspace import Workspace
from sites.client.site import Site
from tests.helpers import set_flags, write_masked_federation, write_table

RATE = 2e-3
"""That of `finetune`."""


def validation(workspace, run, score="log_loss"):
    return build_report(Workspace(workspace), run)["stages"][-1]["validation"][score]


def states(plan):
    return [job["state"] for job in plan]


def failing(monkeypatch, error, when):
    def train(site, request, tensors, honest=Site.train):
        if when(request.settings["train"]["learning_rate"], request):
            raise error
        return honest(site, request, tensors)

    monkeypatch.setattr(Site, "train", train)


@pytest.mark.slow
def test_each_split_takes_its_best_rate_and_a_search_resumes(
    compare, workspace, monkeypatch, tmp_path
):
    asked = ("--methods", "simplecil,finetune", "--seeds", "2", "--search", "1,10,1e-4", "--json")
    with monkeypatch.context() as patch:
        failing(patch, KeyboardInterrupt, lambda rate, ask: (rate, ask.stage) == (10 * RATE, 2))
        compare(*asked[:-1], code=130)
    plan = compare(*asked, "--dry-run")
    assert states(plan) == ["finished"] * 2 + ["stopped"] + ["new"] * 5
    assert [job["factor"] for job in plan[:4]] == [None, 1, 10, 1e-4]

    result = compare(*asked, "--to", "out")
    untrained, row = result["rows"]
    assert len(Workspace(workspace).run_ids()) == 8
    assert (untrained["searches"], untrained["learning_rates"]) == ([], [None, None])
    assert [search["seed"] for search in row["searches"]] == [0, 1]
    for search, run, rate in zip(row["searches"], row["runs"], row["learning_rates"], strict=True):
        tried = {each["run"]: each["learning_rate"] for each in search["candidates"]}
        assert [*tried.values()] == pytest.approx([1e-4 * RATE, RATE, 10 * RATE])
        assert run == min(tried, key=lambda each: validation(workspace, each))
        assert rate == tried[run]
    notes = " ".join(result["notes"])
    assert "nothing to search for 'simplecil'" in notes
    for end, factor in (("lowest", 1e-4), ("highest", 10)):
        assert (f"The {end} rate won" in notes) == any(
            search["factor"] == factor for search in row["searches"]
        )
    lines = csv.DictReader((tmp_path / "out" / "comparison-runs.csv").read_text().splitlines())
    assert [line["learning_rate"] for line in lines] == ["", "", *map(str, row["learning_rates"])]
    assert Workspace(workspace).offered() == row["runs"][1] != Workspace(workspace).run_ids()[-1]
    assert (
        "another comparison" in compare(*asked[:4], "--search", "1,10", "--to", "out", code=2).err
    )


def test_test_labels_change_no_choice_and_one_split_is_searched_once(compare, pair, workspace):
    def relabel(swap):
        for site, rows in tables.items():
            tested = (swap if row["split"] == "test" else {} for row in rows)
            now = [
                r | {"label": s.get(r["label"], r["label"])}
                for r, s in zip(rows, tested, strict=True)
            ]
            write_table(site, now)

    tables = {
        site: [
            row | {"split": ("train", "train", "validation", "test")[number % 4]}
            for number, row in enumerate(csv.DictReader(site.read_text().splitlines()))
        ]
        for site in pair.glob("*/labels.csv")
    }
    asked = ("--methods", "finetune", "--seeds", "2", "--search", "0.01,1", "--json")
    relabel({})
    plan = compare(*asked, "--dry-run")
    assert [job["settings"]["train"]["learning_rate"] for job in plan] == [RATE, RATE / 100, None]
    (before,) = compare(*asked)["rows"]
    assert (len(before["searches"]), len(Workspace(workspace).run_ids())) == (1, 3)
    assert len(set(before["learning_rates"])) == 1
    assert states(compare(*asked, "--dry-run")) == ["finished"] * 3

    relabel({"pale": "red", "red": "grey", "grey": "pale"})
    (after,) = compare(*asked)["rows"]
    assert after["scores"]["final_accuracy"] != before["scores"]["final_accuracy"]
    assert after["learning_rates"] == before["learning_rates"]
    old, new = ([c["score"] for c in row["searches"][0]["candidates"]] for row in (before, after))
    assert old == pytest.approx(new, abs=1e-4)


def test_a_candidate_that_fails_otherwise_is_named(compare, monkeypatch):
    asked = ("--methods", "finetune", "--seeds", "1", "--search", "1,2,3", "--json")
    failing(monkeypatch, FloatingPointError, lambda rate, _: rate == RATE)
    with monkeypatch.context() as patch:
        failing(patch, RunError("spoilt"), lambda rate, _: rate == 2 * RATE)
        result = compare(*asked, code=1)
    assert result["failed"] == ["finetune, seed 0, learning rate 0.004"]
    assert result["rows"][0]["learning_rates"] == [0.006]


def test_a_diverged_rate_is_not_tried_again_unless_all_diverged(compare, monkeypatch, workspace):
    asked = ("--methods", "finetune", "--seeds", "1", "--search", "1,2", "--json")
    with monkeypatch.context() as patch:
        failing(patch, FloatingPointError, lambda *_: True)
        assert compare(*asked, code=1)["failed"] == ["finetune, seed 0"]
    assert states(compare(*asked, "--dry-run")) == ["new", "new"]
    failing(monkeypatch, FloatingPointError, lambda rate, _: rate == RATE)
    result = compare(*asked)
    assert (result["failed"], result["rows"][0]["learning_rates"]) == ([], [2 * RATE])
    assert "and so lost: 'finetune' (1 of 1)." in " ".join(result["notes"])
    assert states(compare(*asked, "--dry-run")) == ["diverged", "finished"]
    assert compare(*asked) == result
    assert len(Workspace(workspace).run_ids()) == 4


def test_every_fold_order_and_variant_is_searched(compare):
    asked = ("--methods", "finetune", "--folds", "2", "--orders", "listed,reverse", "--search")
    plan = compare(*asked, "--vary", "lora.rank=2,4", "--validation", "--dry-run", "--json")
    assert [job["factor"] for job in plan] == [1, 3, 0.3] * 8


@pytest.mark.slow
def test_the_highest_dice_wins(command, tiny, tmp_path, workspace):
    data, settings = write_masked_federation(tmp_path / "masks"), tiny | {"train.epochs": 2}
    asked = ["--task", "segmentation", "--methods", "finetune", "--seeds", "1", "--json"]
    asked += ["--search", "0.001,10", "--validation", *set_flags(settings)]
    (row,) = json.loads(command("compare", "--data", data, *asked).out)["rows"]
    dice = {
        c["run"]: validation(workspace, c["run"], "dice") for c in row["searches"][0]["candidates"]
    }
    assert dice[row["runs"][0]] > min(dice.values())
