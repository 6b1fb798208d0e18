"""Probabilities for a hospital's own mix of classes."""

import json
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.special import softmax
from sklearn.metrics import log_loss

import fedsim
from fedsim.errors import InputError
from fedsim.io.export import Export
from fedsim.tasks.classification.leaning import LeaningMeter
from sites.inference.evaluate.calibration import calibration
from sites.inference.prevalence import Prevalence, choose_prevalence, parse_prevalence
from tests.helpers import ROOT, write_site
from tests.server.reporting.test_export import held_out

MOSTLY_SLATE = {"ash": 1, "blue": 1, "red": 1, "slate": 97}


@pytest.mark.parametrize("leaning", [[1 / 3] * 3, [0.7, 0.2, 0.1], [0.2, 0.2, 0.6]])
def test_weighting_calibrates_a_model_whatever_it_leans_to(leaning):
    """The model is Bayes' own for another mix than the site has."""
    rng, shares = np.random.default_rng(0), {"a": 0.85, "b": 0.1, "c": 0.05}
    truth = rng.choice(3, 8000, p=[*shares.values()])
    own = softmax(np.eye(3)[truth] + rng.normal(size=(len(truth), 3)) + np.log(leaning), axis=1)
    meter = LeaningMeter(1, 3)
    assert list(meter.watch([(torch.tensor(own[None, 4000:]), torch.tensor(truth[4000:]))]))
    (found,) = meter.leanings()
    assert found == pytest.approx(leaning, abs=0.02)
    prevalence = Prevalence(shares, "here", {"here": dict(zip(shares, found, strict=True))})
    truth, own = truth[:4000], own[:4001]
    weighted = [[*prevalence.weigh(dict(zip(shares, p, strict=True)), None).values()] for p in own]
    labels = [*np.array([*shares])[truth], "unknown"]
    scores = calibration(labels, np.array([own, weighted]), prevalence)
    assert scores["unweighted"]["log_loss"] == pytest.approx(log_loss(truth, own[:-1]))
    assert scores["weighted"]["log_loss"] < scores["unweighted"]["log_loss"]
    errors = [scores[way]["calibration_error"] for way in ("weighted", "unweighted")]
    assert errors[0] < 0.02 < errors[1]


@pytest.mark.parametrize("site", [None, "east"])
def test_a_prevalence_moves_the_probabilities_and_nothing_else(classifier, command, site):
    """The leaning is that of the named site, or else of those that the image looks like."""
    files = [classifier.data / f"north/images/{number:03}.png" for number in range(20, 30)]
    plain = fedsim.load_model(classifier.model).predict(files)
    model = fedsim.load_model(classifier.model, site=site, prevalence=MOSTLY_SLATE)
    weighted, leanings = model.predict(files), classifier.report["stages"][-1]["leanings"]
    for before, after in zip(plain, weighted, strict=True):
        likeness = {site: 1} if site else before["site_weights"]
        product = {
            name: p * MOSTLY_SLATE[name] / sum(w * leanings[s][name] for s, w in likeness.items())
            for name, p in before["probabilities"].items()
        }
        expected = {name: each / sum(product.values()) for name, each in product.items()}
        assert after["probabilities"] == pytest.approx(expected)
        assert after | {key: before[key] for key in ("probabilities", "notes")} == before
        assert "the given prevalence (" in after["notes"][-1]
    assert any(r["label"] == "ash" and r["probabilities"]["slate"] > 0.5 for r in weighted)
    flags = [f"--prevalence={text}" for text in ("ash=0.01", "blue = 1%", "red=1e-2")]
    flags += ["--site", site] if site else []
    (row,) = json.loads(command("predict", classifier.model, files[0], *flags, "--json").out)
    assert row["probabilities"] == pytest.approx(weighted[0]["probabilities"], abs=1e-4)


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
    assert choose_prevalence(leaning, "north", MOSTLY_SLATE).shares["slate"] == 0.97
    for model, site, reason in (
        (old, "north", "did not record the prevalence"),
        (Export.read(release / "masks"), None, "draws masks"),
        (leaning, None, "train.balance_classes"),
    ):
        with pytest.raises(InputError, match=reason):
            choose_prevalence(model, site, MOSTLY_SLATE)
