"""Cross-validation pools each site's test cases, as the sites' own case scores show."""

import csv
import json

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from server.reporting.reports import build_report
from server.store import Workspace
from tests.helpers import set_flags, write_masked_federation, write_site
from tests.server.compare.test_validation import cases_of

pytestmark = pytest.mark.slow


@pytest.fixture
def compare(command, tiny, tmp_path):
    def run(data, *arguments):
        flags = set_flags(tiny | {"train.epochs": 2, "save_case_scores": True})
        asked = ("--data", data, "--devices", "cpu", "--folds", "2", "--json", "--to", "out")
        result = command("compare", *flags, *asked, *arguments)
        assert result.code == 0, result.err
        return json.loads(result.out), " ".join(
            (tmp_path / "out/comparison.txt").read_text().split()
        )

    return run


def table(tmp_path, name, *keys):
    lines = csv.DictReader((tmp_path / f"out/comparison-{name}.csv").read_text().splitlines())
    return {tuple(line[key] for key in keys): line for line in lines}


def test_each_site_has_one_estimate_and_one_test_of_each_score(compare, tmp_path, workspace):
    write_site(tmp_path / "pair/north", {"pale": 50, "grey": 30}, "2015")
    write_site(tmp_path / "pair/south", {"pale": 40, "grey": 21}, "2020", border=200)
    asked = ("--methods", "simplecil,finetune", "--set", "positive=pale")
    comparison, text = compare(tmp_path / "pair", *asked, "--set", "min_class_size=1")

    def expected(row, site):
        flagged, cases = [], []
        for run in row["runs"]:
            threshold = build_report(Workspace(workspace), run)["details"]["pooled"]["screening"]
            cases += (own := cases_of(tmp_path, [run], site, 2))
            flagged += [float(case["p(pale)"]) >= threshold["threshold"] for case in own]
        ill, flagged = np.array([case["label"] == "pale" for case in cases]), np.array(flagged)
        right = np.array([case["label"] == case["answer"] for case in cases])
        return {
            "site_mean_balanced": (right[ill].mean() + right[~ill].mean()) / 2,
            "site_mean_auroc": roc_auc_score(ill, [float(case["p(pale)"]) for case in cases]),
            "patient_sensitivity": flagged[ill].mean(),
            "patient_specificity": 1 - flagged[~ill].mean(),
        }, right, ill  # fmt: skip

    first, second = comparison["rows"]
    hospitals = table(tmp_path, "hospitals", "row", "site")
    classes = table(tmp_path, "classes", "row", "site", "class")
    tests = table(tmp_path, "tests", "site", "score", "class")
    rights = []
    for site in ("north", "south"):
        (was, before, _), (now, right, ill) = expected(first, site), expected(second, site)
        rights += right.tolist()
        for key, value in now.items():
            close = {"abs": 0.02 if "auroc" in key else 1e-9}  # Probabilities are binned.
            line, test = hospitals["finetune", site], tests[site, key, ""]
            assert float(line[key]) == pytest.approx(value, **close)
            assert float(line[f"{key}_low"]) <= float(line[key]) <= float(line[f"{key}_high"])
            assert float(test["difference"]) == pytest.approx(value - was[key], **close)
            assert (float(test["p"]) < 0.05) == (float(test["low"]) * float(test["high"]) > 0)
            assert test["paired"] == str(int(key == "site_mean_balanced"))
        line, test = classes["finetune", site, "pale"], tests[site, "sensitivity", "pale"]
        assert float(line["specificity"]) == pytest.approx(right[~ill].mean())
        assert float(test["difference"]) == pytest.approx(right[ill].mean() - before[ill].mean())
        assert f"Specificity: {site} " in text
    assert second["scores"]["final_accuracy"]["mean"] == pytest.approx(np.mean(rights))
    assert "Within each site Balanced AUROC Sensitivity Specificity" in text


def test_dice_is_pooled_and_tested_over_patients(compare, tmp_path):
    data = write_masked_federation(tmp_path / "masks")
    comparison, text = compare(data, "--task", "segmentation", "--methods", "routed,finetune")

    def dice(row, sites):
        cases = [c for site in sites for c in cases_of(tmp_path, row["runs"], site, 2) if c["dice"]]
        names = {case["structure"] for case in cases}
        return np.mean(
            [np.mean([float(c["dice"]) for c in cases if c["structure"] == n]) for n in names]
        )

    first, second = comparison["rows"]
    was, now = (dice(row, ["north", "east"]) for row in (first, second))
    assert second["scores"]["final_dice"]["mean"] == pytest.approx(now, abs=1e-5)
    test = second["against_first"]
    assert (test["over"], test["difference"]) == ("patients", pytest.approx(now - was, abs=1e-5))
    change = second["at_sites"]["scores"]["dice"]["sites"]["east"]
    assert change["paired"]
    assert change["difference"] == pytest.approx(
        dice(second, ["east"]) - dice(first, ["east"]), abs=1e-5
    )
    alarms = [c["false_alarm"] for c in cases_of(tmp_path, second["runs"], "north", 2)]
    rate = second["hospitals"]["sites"]["north"]["false_alarm_rate"]
    assert rate == pytest.approx(np.mean([int(each) for each in alarms if each]))
    assert "Within each site Dice Alarms" in text
    assert "The tests are paired over patients, out of fold" in text
