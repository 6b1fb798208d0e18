"""The page for a paper, against what the test itself put into a run."""

import csv
import re
import shutil
from collections import defaultdict
from copy import deepcopy

import numpy as np
import pytest

from dashboard.blocks import Flow, Table
from dashboard.views.study import cases, paper, risks
from server.reporting.reports import build_report
from server.store import Workspace
from tests.dashboard.invented import answering, record
from tests.dashboard.scenes import simulate, write_noisy_site
from tests.dashboard.views.test_sentences import CANCER, words
from tests.helpers import ROOT, write_masked_site, write_table
from tests.server.runs.clinic import rows_of


def tables(blocks):
    return {block.name: block for block in blocks if isinstance(block, Table)}


@pytest.fixture(scope="module")
def real(tmp_path_factory, tiny):
    """Two images for each patient, and three rows without a label. With each test case's scores."""
    folder = tmp_path_factory.mktemp("study")
    for name, counts, border in (("north", (120, 60), 0), ("south", (40, 120), 128)):
        site = folder / "pair" / name
        write_noisy_site(site, dict(zip(("red", "ash"), counts, strict=True)), "2015", border)
        with (site / "labels.csv").open(newline="") as file:
            rows = [
                row | {"patient_id": f"{name}{n // 2}"}
                for n, row in enumerate(csv.DictReader(file))
            ]
        write_table(site / "labels.csv", [row | {"label": ""} for row in rows[:3]] + rows[3:])
    settings = {key: tiny[key] for key in ("backbone.name", "image.size")}
    settings |= {"split.test": 0.4, "save_case_scores": True, "min_class_size": 1}
    report = simulate(folder, folder / "pair", settings, method="simplecil")
    saved = {}
    for file in (folder / "cache" / "scores").rglob("stage-2.csv"):
        saved[file.parent.name] = list(csv.DictReader(file.read_text("utf-8").splitlines()))
    return report, saved


def test_the_flow_accounts_for_every_row(real):
    report, saved = real
    (flow,) = (block for block in cases.flow(report) if isinstance(block, Flow))
    assert flow.found.title == "340 records at 2 hospitals"
    assert (flow.lost.title, flow.lost.lines) == ("Left out: 6", ["6 records without a label"])
    assert (flow.kept.title, flow.kept.lines) == ("Included: 334 cases", ["from 168 patients"])
    assert sum(int(re.search(r"\d+", part.title)[0]) for part in flow.parts) == 334
    tested = [row for rows in saved.values() for row in rows]
    assert flow.parts[2].title == f"Test: {len(tested)} cases"
    assert f"from {len({row['patient_id'] for row in tested})} patients" in flow.parts[2].lines
    table = tables(cases.each_hospital(report))["cases"]
    for hospital, _, *counts in (row for row in table.rows if row[1] == "Test"):
        labels = [row["label"] for row in saved[hospital.name]]
        assert counts == [labels.count(name) for name in table.header[2:]]


def test_results_by_patient_are_those_of_the_saved_scores(real):
    report, saved = real
    tested = [row for rows in saved.values() for row in rows]
    for name, by_image, by_patient, *_ in tables(paper.study(report))["patients"].rows:
        have, got = (
            {row["patient_id"] for row in tested if row[key] == name} for key in ("label", "answer")
        )
        assert by_patient.note == f"{len(have & got)} of {len(have)}"
        answers = [row["answer"] for row in tested if row["label"] == name]
        assert by_image.note == f"{answers.count(name)} of {len(answers)}"


def test_risks_are_the_saved_scores_at_each_sites_own_prevalence(real):
    report, saved = real
    risk, truth = [], []
    for name, rows in saved.items():
        parts, leaning = report["sites"][name]["classes_by_split"], report["stages"][-1]["leanings"]
        weights = {
            c: (1 + parts["train"][c] + parts["validation"][c]) / leaning[name][c]
            for c in leaning[name]
        }
        for row in rows:
            weighted = {c: float(row[f"p({c})"]) * weight for c, weight in weights.items()}
            risk.append(weighted["red"] / sum(weighted.values()))
            truth.append(row["label"] == "red")
    risk, truth = np.array(risk), np.array(truth)
    found = tables(paper.study(report))
    (row,) = (row for row in found["calibration"].rows if row[0] == "red (by image)")
    assert (row[2].value, row[3].value) == pytest.approx((truth.mean(), risk.mean()), abs=0.005)
    for _, at, benefit, *_ in (row for row in found["benefit"].rows if row[0] == "red (by image)"):
        exact = np.mean((risk >= at) * np.where(truth, 1, -at / (1 - at)))
        assert benefit.value == pytest.approx(exact, abs=0.03)


def test_only_an_interval_that_leaves_out_the_ideal_is_called_a_fault(real):
    report = deepcopy(real[0])
    classes = report["details"]["pooled"]["risks"]["classes"]
    classes["red"]["calibration"]["intervals"] = {"intercept": [-0.9, -0.1], "slope": [0.7, 1.1]}
    classes["ash"]["calibration"]["intervals"] = {"intercept": [-0.1, 0.9], "slope": [0.2, 0.9]}
    told = re.findall(r"chance, the risks of (\w+) .+? are ([^.]+)", words(paper.study(report)))
    assert told == [("red", "too high on average"), ("ash", "too extreme")]


def test_thresholds_are_named_only_where_the_verdict_holds(workspace):
    """Screening finds 190 of 200 and wrongly flags 200 of 800, so it does harm from about 49%."""
    report = record(Workspace(workspace), [answering("h", [800, 200, 0], [200, 10, 0])], CANCER)
    text = words(risks.worth(report, report["stages"][0]["pooled"], report["details"]["pooled"]))
    assert "better than acting on all or on none at thresholds of 5% to 45%." in text
    assert "worse than one of those at thresholds of 60% to 70%." in text
    assert "This cannot be told. Risks must be fitted" in text


def test_an_unfinished_run_says_whom_it_has_not_learnt_from(workspace):
    hospitals = [answering(name, [9, 9, 0], *[[1, 1, 0]] * 2) for name in ("north", "south")]
    text = words(paper.study(record(Workspace(workspace), hospitals, done=1)))
    assert "not yet learnt from: south." in text
    assert "on the test set of north." in text


@pytest.mark.parametrize("each", [1, 2])
def test_one_image_for_each_patient_is_not_shown_twice(workspace, each):
    hospital = answering("h", [12, 12, 0], [1, 1, 0], cases_each=each)
    blocks = list(paper.study(record(Workspace(workspace), [hospital])))
    assert ("has one image" in words(blocks), "patients" in tables(blocks)) == (each == 1, each > 1)


def test_images_without_ids_are_not_passed_off_as_patients(workspace):
    hospital = answering("h", [9, 9, 0], [1, 1, 0], has_ids=False)
    blocks = list(paper.study(record(Workspace(workspace), [hospital])))
    assert "patients" not in tables(blocks)
    assert "a patient's images can be in several parts" in words(blocks)
    assert not re.search(r"\d patient", words(blocks))


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0", "0.3.0"])
def test_a_stored_run_says_what_it_did_not_count(workspace, release):
    shutil.copytree(ROOT / "tests" / "releases" / release / "workspace", workspace)
    report = build_report(Workspace(workspace))
    assert report["details"]["pooled"]["by_patient"]["rows"] is None
    blocks = list(paper.study(report))
    assert "This cannot be told" in words(blocks)
    assert {"flow", "cases", "authors"} == tables(blocks).keys()


@pytest.mark.slow
def test_dice_by_patient_is_the_mean_of_each_patients_mean(tiny, tmp_path):
    site = tmp_path / "masks" / "north"
    write_masked_site(site, {"red": 1}, cases=70)
    write_table(
        site / "labels.csv",
        [row | {"patient_id": f"p{int(n**0.75)}"} for n, row in enumerate(rows_of(site))],
    )
    settings = tiny | {"task": "segmentation", "split.test": 0.5, "save_case_scores": True}
    report = simulate(tmp_path, site.parent, settings | {"min_class_size": 1})
    (file,) = (tmp_path / "cache" / "scores").rglob("*.csv")
    own = defaultdict(list)
    for case in csv.DictReader(file.read_text("utf-8").splitlines()):
        own[case["patient_id"]] += [float(case["dice"])] if case["dice"] else []
    means = [np.mean(each) for each in own.values() if each]
    blocks = list(paper.study(report))
    ((_, by_image, by_patient, *_),) = tables(blocks)["patients"].rows
    assert by_patient.value == pytest.approx(np.mean(means), abs=1e-4)
    assert by_image.value == pytest.approx(np.concatenate([*own.values()]).mean(), abs=1e-4)
    assert by_patient.note == f"among {len(means)}" != by_image.note
    assert "risks" not in words(blocks)
