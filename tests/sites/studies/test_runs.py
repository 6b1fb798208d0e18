"""Regions and joined cases together, through whole runs and all that follows one."""

import csv
import shutil
from functools import partial

import numpy as np
import pytest
from PIL import Image
from safetensors import safe_open

import fedsim
from fedsim.errors import InputError
from fedsim.fingerprints import file_fingerprint
from tests.helpers import outcome, write_table
from tests.server.runs.clinic import cases_of, edit, model_of, reported, rows_of
from tests.server.runs.test_resume import stop_at_commit
from tests.sites.studies.views import BOTH, LABELS, add_view, write_pair, write_views

QUICK = BOTH | {"train.epochs": 1}
GUARDS = {
    "exact": {},
    "guarded": {"privacy.exact_counts": False, "privacy.classes": [*LABELS]},
    "noisy": {"privacy.epsilon": 100, "privacy.classes": [*LABELS]},
}


def as_findings(folder):
    for site in folder.iterdir():
        edit(site, lambda row: {key: cell for key, cell in row.items() if key != "label"})
    return folder


@pytest.fixture
def pair(tmp_path):
    return write_pair(tmp_path / "pair")


@pytest.fixture(scope="module", params=["classification", "multilabel"])
def made(export_run, request):
    """With views that disagree, so that no answer is sure and a wrong joining would show."""
    write = partial(write_pair, doubt=0.3)
    if request.param == "multilabel":
        settings = BOTH | {"save_case_scores": True}
        return export_run(lambda f: as_findings(write(f)), settings, task="multilabel")
    return export_run(write, BOTH | {"save_case_scores": True, "positive": ["red"]})


def csv_rows(file):
    with file.open(encoding="utf-8-sig", newline="") as text:
        return [*csv.DictReader(text)]


def chance_of_red(rows):
    own = (row for row in rows if row.get("finding", "red") == "red")
    return {row["file"]: float(row.get("p(red)") or row["probability"]) for row in own}


def test_a_run_predict_and_evaluate_give_each_case_the_same_answer(made, command, tmp_path):
    site, run = made.data / "east", made.report["run"]
    tested = {case.case_id for case in cases_of(made.cache, run, "east") if case.split == "test"}
    assert made.report["stages"][-1]["sites"]["east"]["n"] == len(tested)
    assert made.report["sites"]["east"]["cases"] == 24
    stored = csv_rows(made.cache / "scores" / run / "east" / "stage-2.csv")
    of_the_run = chance_of_red(stored)
    assert len(of_the_run) == len(tested) < sum(1 + name.count("|") for name in of_the_run)

    rows = fedsim.load_model(made.model, device="cpu").predict(site)
    assert sorted(row["case_id"] for row in rows) == sorted(f"c{n}" for n in range(24))
    assert sum(0.02 < chance < 0.98 for name, chance in of_the_run.items() if "|" in name) >= 2
    names = ["|".join(f"images/{f[len(str(site)) + 8 :]}" for f in row["files"]) for row in rows]
    predicted = {name: row["probabilities"]["red"] for name, row in zip(names, rows, strict=True)}
    assert {name: predicted[name] for name in of_the_run} == pytest.approx(of_the_run, abs=1e-3)

    shutil.copytree(site, tmp_path / "ours")
    options = "--cache", made.cache, "--case-scores", "scores.csv", "--json", "--device", "cpu"
    result = reported(command("evaluate", made.model, tmp_path / "ours", *options))
    assert result["pooled"]["n"] == len(tested)
    assert sum(result["left_out"].values()) == 24 - len(tested)
    evaluated = chance_of_red(csv_rows(tmp_path / "scores.csv"))
    assert evaluated == pytest.approx(of_the_run, abs=1e-3)


def test_predict_needs_a_region_and_no_label_and_does_without_a_view(made, command, tmp_path):
    site, model = tmp_path / "new", fedsim.load_model(made.model, device="cpu")
    rows = write_views(site, 3)
    write_table(
        site / "labels.csv", [{k: row[k] for k in ("file", "mask", "case_id")} for row in rows]
    )
    views = [site / row["file"] for row in rows if row["case_id"] == "c2"]
    alone = [model.predict(view)[0] for view in views]
    (two,) = model.predict(views[:2], attention=tmp_path / "maps")
    assert two["notes"] == ["Only 2 of its case's 3 images were given."]
    odds = [p / (1 - p) for p in (row["probabilities"]["red"] for row in (*alone[:2], two))]
    assert odds[2] == pytest.approx(np.sqrt(odds[0] * odds[1]), rel=0.02)
    for view, drawn in zip(views[:2], two["attention"], strict=True):
        heated = (np.asarray(Image.open(drawn)) != np.asarray(Image.open(view))).any(-1)
        region = np.asarray(Image.open(site / "drawn" / view.name)) > 0
        assert heated[region].mean() > 0.9
        assert heated.sum() <= 14 * 16

    table = command("predict", made.model, site, "--csv", "--device", "cpu").out
    assert [row["files"].count("|") for row in csv.DictReader(table.splitlines())] == [0, 1, 2]
    assert "Images" in command("predict", made.model, site, "--device", "cpu").out
    views[1].write_bytes(b"broken")
    assert [bool(row["error"]) for row in model.predict(site)] == [False, False, True]
    (site / "labels.csv").unlink()
    assert "comes without a mask" in model.predict(views[0])[0]["error"]


def test_monitoring_crops_images_that_have_no_label(made, command, tmp_path):
    rows = write_views(tmp_path / "new")
    kept = ("file", "mask", "case_id", "patient_id")
    write_table(tmp_path / "new/labels.csv", [{k: row[k] for k in kept} for row in rows])
    result = reported(command("monitor", made.model, "new", "--json", "--device", "cpu"))
    assert [period["images"] for period in result["periods"]] == [len(rows)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "method", "guard"),
    [
        ("classification", "local", "exact"),
        ("classification", "fedavg", "guarded"),
        ("classification", "routed", "noisy"),
        ("ordinal", "pooled", "exact"),
        ("ordinal", "routed", "guarded"),
        ("ordinal", "fedavg", "noisy"),
        ("multilabel", "fedavg", "exact"),
        ("multilabel", "local", "guarded"),
        ("multilabel", "routed", "noisy"),
    ],
)
def test_every_task_and_method_counts_cases(simulate, pair, tmp_path, task, method, guard):
    own = {"grades": [*LABELS]} if task == "ordinal" else {}
    data = as_findings(pair) if task == "multilabel" else pair
    settings = QUICK | own | GUARDS[guard] | {"region.by": "box", "split.test": 0.4}
    report = simulate(data, settings | {"min_class_size": 1}, task=task, method=method)
    cases = cases_of(tmp_path / "cache", report["run"], "east")
    tested = len({case.case_id for case in cases if case.split == "test"})
    slack = 0 if guard == "exact" else 4
    assert report["stages"][-1]["sites"]["east"]["n"] == pytest.approx(tested, abs=slack)
    assert report["sites"]["east"]["cases"] == pytest.approx(24, abs=2 * slack)


def move_mask(site, case):
    mask = np.asarray(Image.open(site / case.mask))
    Image.fromarray(mask[:, ::-1]).save(site / case.mask)


@pytest.mark.slow
def test_a_run_resumes_only_with_its_own_masks_and_cases(simulate, pair, workspace, tmp_path):
    unbroken = outcome(first := simulate(pair, QUICK), workspace)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        stop_at_commit(patch, 3)
        simulate(pair, QUICK)
    site, case = pair / "east", cases_of(tmp_path / "cache", first["run"], "east")[0]
    move_mask(site, case)
    with pytest.raises(InputError, match="mask, case or patient"):
        simulate(pair, QUICK, resume=True)
    move_mask(site, case)
    rows = rows_of(site)
    edit(site, lambda row: row | {"case_id": row["file"]})
    with pytest.raises(InputError, match="mask, case or patient"):
        simulate(pair, QUICK, resume=True)
    write_table(site / "labels.csv", rows)
    assert outcome(simulate(pair, QUICK, resume=True), workspace) == unbroken


def feature_keys(cache):
    keys = set()
    for shard in cache.glob("features/*/*.shard"):
        with safe_open(shard, "np") as file:
            keys |= {row.tobytes().hex() for row in file.get_tensor("keys")}
    return keys


@pytest.mark.slow
@pytest.mark.parametrize("guard", ["exact", "noisy"])
def test_an_update_takes_new_masks_and_views_and_an_erasure_every_crop(
    simulate, pair, workspace, tmp_path, command, guard
):
    cache, site = tmp_path / "cache", pair / "east"
    first = simulate(pair, QUICK | GUARDS[guard])
    cases, before = cases_of(cache, first["run"], "east"), feature_keys(cache)
    tested = next(case for case in cases if case.split == "test")
    trained = next(case for case in cases if case.split == "train")
    move_mask(site, trained)
    move_mask(site, tested)
    row = next(row for row in rows_of(site) if row["file"] == tested.file)
    late = row | add_view(site, "late", tested.label, np.random.default_rng(0))
    write_table(site / "labels.csv", [*rows_of(site), late])
    second = reported(command("update", "--json", "--device", "cpu"))
    now = cases_of(cache, second["run"], "east")
    assert {(c.case_id, c.split) for c in now} == {(c.case_id, c.split) for c in cases}
    if guard == "exact":  # With noise only new patients make an update.
        assert len(now) == len(cases) + 1
        assert len(feature_keys(cache) - before) == 3
        assert model_of(workspace, second) != model_of(workspace, first)
        assert second["stages"][-1]["pooled"]["n"] == first["stages"][-1]["pooled"]["n"]

    start = file_fingerprint(site / trained.file)[:32]
    assert any(key.startswith(start) for key in feature_keys(cache))
    result = command("erase", "--site", "east", "--patient", trained.patient_id, "--json")
    assert result.code == 0, result.err
    assert not any(key.startswith(start) for key in feature_keys(cache))


@pytest.mark.slow
def test_the_label_is_learnt_only_from_the_crop(simulate, pair):
    settings = {"split.test": 0.5, "train.epochs": 1}
    whole, cropped = (simulate(pair, settings | more) for more in ({}, {"region.by": "box"}))
    assert whole["summary"]["final_accuracy"] < 0.8 < 0.95 < cropped["summary"]["final_accuracy"]
