"""Probabilities for a hospital's own mix of classes."""

import json
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.metrics import log_loss

import fedsim
from fedsim.errors import InputError
from fedsim.io.export import Export
from sites.inference.evaluate.calibration import calibration
from sites.inference.prevalence import Prevalence, choose_prevalence, parse_prevalence
from tests.helpers import ROOT, write_site
from tests.server.reporting.test_export import held_out

MOSTLY_SLATE = {"ash": 1, "blue": 1, "red": 1, "slate": 97}


def test_weighting_calibrates_a_model_that_is_right_about_equal_classes():
    rng, shares = np.random.default_rng(0), {"a": 0.85, "b": 0.1, "c": 0.05}
    truth = rng.choice(3, 5000, p=[*shares.values()])
    evidence = softmax(np.eye(3)[truth] + rng.normal(size=(len(truth), 3)), axis=1)
    labels = [*np.array([*shares])[truth], "unknown"]
    found = calibration(labels, np.vstack([evidence, [1, 0, 0]]), Prevalence(shares, None))
    assert found["n"] == 5000
    assert found["equal"]["log_loss"] == pytest.approx(log_loss(truth, evidence))
    assert found["weighted"]["log_loss"] < 0.6 * found["equal"]["log_loss"]
    assert found["weighted"]["calibration_error"] < 0.015 < found["equal"]["calibration_error"]


def test_a_prevalence_moves_the_probabilities_and_nothing_else(classifier, command):
    files = [classifier.data / f"north/images/{number:03}.png" for number in range(20, 30)]
    plain = fedsim.load_model(classifier.model).predict(files)
    weighted = fedsim.load_model(classifier.model, prevalence=MOSTLY_SLATE).predict(files)
    for before, after in zip(plain, weighted, strict=True):
        product = {name: p * MOSTLY_SLATE[name] for name, p in before["probabilities"].items()}
        expected = {name: each / sum(product.values()) for name, each in product.items()}
        assert after["probabilities"] == pytest.approx(expected)
        assert after | {key: before[key] for key in ("probabilities", "notes")} == before
        assert "the given prevalence (" in after["notes"][-1]
    assert any(r["label"] == "ash" and r["probabilities"]["slate"] > 0.5 for r in weighted)
    flags = [f"--prevalence={text}" for text in ("ash=0.01", "blue = 1%", "red=1e-2")]
    (row,) = json.loads(command("predict", classifier.model, files[0], *flags, "--json").out)
    assert row["probabilities"] == pytest.approx(weighted[0]["probabilities"])


def test_a_sites_prevalence_is_that_of_its_cases_outside_the_test(classifier):
    tested = Counter(case.label for case in held_out(classifier, "north"))
    counts = {"blue": 1} | {name: 21 - tested[name] for name in ("red", "ash", "slate")}
    expected = {name: n / sum(counts.values()) for name, n in counts.items()}
    found = choose_prevalence(Export.read(classifier.model), "north", None)
    assert found.shares == pytest.approx(expected, rel=0.05)  # It is stored to two digits.


def test_evaluate_weights_by_what_is_known_and_never_by_its_own_cases(
    classifier, command, tmp_path
):
    rows = write_site(tmp_path / "west", {"ash": 2, "slate": 12}, border=60)

    def evaluate(folder, *flags):
        return json.loads(command("evaluate", classifier.model, folder, *flags, "--json").out)

    plain, like_east = evaluate("west"), evaluate("west", "--site", "east")
    assert (plain["calibration"], plain["pooled"]) == ({}, like_east["pooled"])
    model = fedsim.load_model(classifier.model, site="east")
    answers = model.predict(tmp_path / "west" / row["file"] for row in rows)
    truths = [a["probabilities"][row["label"]] for a, row in zip(answers, rows, strict=True)]
    found = like_east["calibration"]["west"]["weighted"]["log_loss"]
    assert found == pytest.approx(-np.log(np.clip(truths, 1e-4, 1)).mean())
    page = (tmp_path / "evaluation.html").read_text(encoding="utf-8")
    assert f"{found:.3f}" in page
    assert "At west, probabilities are weighted by the prevalence at east" in page
    assert "Too few patients to judge, under 5: ash at west (2)" in page
    assert evaluate(classifier.data / "north")["calibration"]["north"]["site"] == "north"


@pytest.mark.parametrize(
    ("site", "texts", "message"),
    [
        ("nort", None, "Did you mean 'north'"),
        ("north", ["ash=0.5"], "not both"),
        (None, ["ash=0.5"], "lacks red, slate, blue"),
        (None, ["ash=5", "red=5", "blue=5"], "lacks slate"),
        (None, ["asch=0.5"], "Did you mean 'ash'"),
        (None, ["ash=0.5", "ash=0.2"], "twice"),
        *((None, [f"ash={bad}"], "above 0") for bad in ("0", "-1", "nan", "inf")),
        *((None, [bad], "needs CLASS=SHARE") for bad in ("ash", "0.5", "ash=half", "=1")),
    ],
)
def test_a_bad_prevalence_is_refused(classifier, site, texts, message):
    with pytest.raises(InputError, match=message):
        choose_prevalence(Export.read(classifier.model), site, texts and parse_prevalence(texts))


def test_a_model_that_cannot_be_weighted_says_why(classifier):
    release, export = ROOT / "tests" / "releases" / "0.2.0", Export.read(classifier.model)
    old = Export.read(release / "model")
    assert choose_prevalence(old, None, {"red": 0.25, "ash": 0.25}).shares["slate"] == 0.5
    settings = export.manifest.settings
    settings = settings | {"train": settings["train"] | {"balance_classes": False}}
    leaning = replace(export, manifest=export.manifest.model_copy(update={"settings": settings}))
    for model, reason in (
        (old, "Export its run again"),
        (Export.read(release / "masks"), "draws masks"),
        (leaning, "train.balance_classes"),
    ):
        with pytest.raises(InputError, match=reason):
            choose_prevalence(model, "north", None)
