"""Which rows a comparison has, and which of their runs it reuses."""

import hashlib
import json
import shutil
from collections import Counter
from pathlib import Path

import pytest
from safetensors.torch import load_file, save

from fedsim.methods.registry import METHODS
from server.compare.studies import STUDIES
from server.reporting.reports import build_report
from server.store.workspace import Workspace
from tests.helpers import write_site
from tests.server.compare.test_compare import states
from tests.server.reporting.test_hospitals import forget_patients


def test_a_label_names_no_value_that_the_study_overrides(compare):
    asked = ("--study", "components", "--vary", "contrast.intra=2,3", "--seeds", "1")
    plan = compare(*asked, "--dry-run", "--json")
    weights = {job["row"]: job["settings"]["contrast"]["intra"] for job in plan}
    assert weights["dk-ddil, full, contrast.intra=3"] == 3
    assert [row for row in weights if "without DCL" in row] == ["dk-ddil, without DCL"]


def test_a_method_without_an_order_has_one_row_in_the_study_of_orders(compare, pair):
    write_site(pair / "west", {"pale": 8, "grey": 8}, "2022")
    asked = ("--study", "orders", "--methods", "fedavg,simplecil", "--seeds", "1")
    rows = [job["row"] for job in compare(*asked, "--dry-run", "--json")]
    assert (rows[0], len(rows), rows[-1]) == ("fedavg", 5, "simplecil, reverse")


@pytest.mark.parametrize("study", STUDIES)
def test_the_rows_of_a_study_all_differ(compare, study):
    plan = compare("--study", study, "--seeds", "1", "--dry-run", "--json")
    sizes = {"components": 5, "fusion": 4, "contrast": 8, "orders": 2, "dcrm-vit": 7, "privacy": 6}
    distinct = {json.dumps(job["settings"]) for job in plan}
    assert len(distinct) == len(plan) == sizes.get(study, len(METHODS))


@pytest.mark.parametrize(("study", "row"), [("components", "with DCL"), ("contrast", "all terms")])
def test_a_study_switches_dcl_on_where_the_default_has_it_off(compare, study, row):
    plan = compare("--study", study, "--methods", "routed", "--seeds", "1", "--dry-run", "--json")
    weights = {job["row"]: set(job["settings"]["contrast"].values()) for job in plan}
    assert [name for name, each in weights.items() if each == {1}] == [f"routed, {row}"]


@pytest.mark.slow
def test_the_ablation_of_dcrm_vit_trains_seven_different_models(compare):
    brief = ("--seeds", "1", "--set", "meta.rounds_per_epoch=3")
    rows = compare("--study", "dcrm-vit", *brief, "--validation", "--json")["rows"]
    assert len({row["scores"]["validation_log_loss"]["mean"] for row in rows}) == 7
    assert all(name.startswith("validation_") for name in rows[0]["scores"])


def test_a_setting_goes_to_the_methods_that_have_it(compare):
    asked = ("--methods", "simplecil,fedavg", "--orders", "listed,reverse", "--folds", "2")
    plan = compare(*asked, "--vary", "lora.rank=2,4", "--dry-run", "--json")
    rows = ["simplecil, listed", "simplecil, reverse", "fedavg, lora.rank=2", "fedavg, lora.rank=4"]
    assert [job["row"] for job in plan] == rows * 2
    assert [job["settings"]["split"]["fold"] for job in plan] == [1] * 4 + [2] * 4


def test_a_method_whose_sites_take_no_turns_ignores_the_federations_schedule(compare, pair):
    (pair / "federation.toml").write_text('[settings]\nschedule = "reverse"')
    plan = compare("--methods", "finetune,pooled", "--seeds", "1", "--dry-run", "--json")
    schedules = {job["row"]: job["settings"]["schedule"] for job in plan}
    assert schedules == {"finetune": "reverse", "pooled": "joint"}


def test_a_plan_counts_the_runs_that_are_left(compare):
    compare("--methods", "simplecil", "--seeds", "1")
    words = " ".join(compare("--methods", "simplecil", "--seeds", "3", "--dry-run").out.split())
    assert words.endswith(
        "simplecil 1 0 2 Seeds 0, 1, 2. 2 of 3 runs are left to do. None was started."
    )


def test_a_run_whose_sites_counted_less_is_not_reused(compare, workspace):
    asked = ("--methods", "simplecil", "--seeds", "1")
    assert "add local to --methods" in compare(*asked).out
    forget_patients(Workspace(workspace), [1, 2])
    assert states(compare(*asked, "--dry-run", "--json")) == ["new"]


def test_planning_hashes_no_file_more_often_for_more_runs(compare, monkeypatch):
    hashed = []

    def digest(file, name, honest=hashlib.file_digest):
        hashed.append(Path(file.name).name)
        return honest(file, name)

    monkeypatch.setattr(hashlib, "file_digest", digest)
    compare("--methods", "routed,finetune", "--seeds", "2", "--folds", "2", "--dry-run")
    counts = Counter(hashed)
    assert (counts["000.png"], counts["model.safetensors"]) == (2, 1)  # Each site has a 000.png.


@pytest.mark.slow
def test_no_run_is_reused_once_weights_patients_or_dates_have_changed(compare, pair, tiny_weights):
    weights = Path(shutil.copytree(tiny_weights, "weights")) / "model.safetensors"
    asked = ("--methods", "simplecil", "--seeds", "1", "--set", "backbone.name=weights")
    asked += ("--set", "split.by=image")
    compare(*asked)
    table, tensors = pair / "north" / "labels.csv", load_file(weights)
    changes = [
        (weights, save(tensors | {"cls_token": tensors["cls_token"] + 1})),
        (table, table.read_bytes().replace(b"pale11,", b"pale10,")),
        (table, table.read_bytes().replace(b"2015", b"2024")),
    ]
    for file, changed in changes:
        original = file.read_bytes()
        for content, state in ((changed, "new"), (original, "finished")):
            file.write_bytes(content)
            assert states(compare(*asked, "--dry-run", "--json")) == [state]


@pytest.mark.slow
def test_a_setting_reaches_only_the_rows_on_which_it_acts(compare, pair, workspace):
    (pair / "federation.toml").write_text("[settings]\nlora.rank = 2")
    asked = ("--methods", "simplecil,finetune", "--seeds", "1")
    rows = compare(*asked, "--vary", "train.learning_rate=0.01,0.02", "--json")["rows"]
    rates = [f"finetune, train.learning_rate={rate}" for rate in (0.01, 0.02)]
    assert [row["label"] for row in rows] == ["simplecil", *rates]
    assert build_report(Workspace(workspace))["settings"]["lora"]["rank"] == 2
