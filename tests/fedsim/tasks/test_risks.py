"""Calibration and net benefit from histograms, against references that see every case."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy.optimize import brentq
from scipy.special import expit, logit
from sklearn.linear_model import LogisticRegression

from fedsim.io import export
from fedsim.metrics.ranking import ranking
from fedsim.tasks.classification.risks import Ranked, benefit_of_rule, risks, shift
from sites.inference.prevalence import Prevalence


def site(rng, n, floor=1, mean=-1.0, spread=1.8, slope=1.0, each=1):
    """Its risks and truths, and what it sends: probabilities that lean by a shift of its own."""
    odds, lean = rng.normal(mean, spread, n), rng.normal()
    truth = rng.random(n) < expit(slope * odds)
    odds, truth, patients = (np.repeat(a, each) for a in (odds, truth, np.arange(n)))
    sent = ranking(expit(odds + lean), truth, patients, floor)
    return expit(odds), truth, Ranked(sent, -lean, floor > 1)


def together(sites, patients=None):
    risk, truth, sent = zip(*sites, strict=True)
    return np.concatenate(risk), np.concatenate(truth), risks(sent, patients, "patients")


def benefit(flagged, truth, threshold):
    alarms = (flagged & ~truth).sum()
    return ((flagged & truth).sum() - alarms * threshold / (1 - threshold)) / len(truth)


@pytest.mark.parametrize("slope", [0.5, 1, 2])
def test_calibration_is_that_of_a_regression_on_every_case(slope):
    rng = np.random.default_rng(0)
    risk, truth, found = together([site(rng, n, slope=slope) for n in (400, 150)])
    fit, odds = found["calibration"], logit(risk)
    reference = LogisticRegression(C=1e9).fit(odds[:, None], truth).coef_[0, 0]
    assert fit["slope"] == pytest.approx(reference, rel=0.01)
    in_the_large = brentq(lambda a: expit(odds + a).sum() - truth.sum(), -5, 5)
    assert fit["intercept"] == pytest.approx(in_the_large, abs=0.01)
    assert (fit["observed"], fit["expected"]) == pytest.approx((truth.mean(), risk.mean()), 0.01)
    ends = np.cumsum([group["n"] for group in fit["groups"]])
    assert ends[-1] == len(truth)
    for group, members in zip(fit["groups"], np.split(risk.argsort(), ends[:-1]), strict=True):
        assert group["n"] >= 10
        assert group["expected"] == pytest.approx(risk[members].mean(), abs=0.01)
        assert group["observed"] == pytest.approx(truth[members].mean(), abs=0.05)


@pytest.mark.parametrize(("floor", "each"), [(1, 1), (3, 1), (3, 4), (10, 1), (100, 1)])
def test_the_true_net_benefit_lies_within_what_the_bins_allow(floor, each):
    for rng in map(np.random.default_rng, range(15)):
        risk, truth, found = together([site(rng, n, floor, each=each) for n in (60, 25, 4)])
        for point in found["net_benefit"]:
            at, (least, most) = point["threshold"], point["between"]
            assert least - 1e-9 <= benefit(risk >= at, truth, at) <= most + 1e-9
            assert least - 1e-9 <= point["model"] <= most + 1e-9
            assert point["treat_all"] == pytest.approx(benefit(risk >= 0, truth, at))
            if point["verdict"] == "better":
                assert benefit(risk >= at, truth, at) > max(point["treat_all"], 0)
            assert floor > 1 or most - least < 0.06


def test_only_a_model_that_knows_something_is_called_better():
    def verdicts(slope):
        *_, found = together([site(np.random.default_rng(1), 600, 3, mean=0, slope=slope)])
        return {point["verdict"] for point in found["net_benefit"]}

    assert verdicts(1) == {"better", "noise"}
    assert verdicts(0) == {"worse", "noise"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sites", "n", "floor", "each", "mean"),
    [
        *((1, 50, 3, 1, -1), (1, 120, 10, 1, -1), (1, 100, 3, 3, -1), (5, 50, 3, 1, -1)),
        *((15, 70, 3, 1, -1), (5, 300, 10, 1, -2.5), (1, 500, 1, 1, -1)),
    ],
)
def test_right_risks_are_seldom_called_wrong(sites, n, floor, each, mean):
    held = []
    for rng in map(np.random.default_rng, range(200)):
        made = [site(rng, n, floor, mean, each=each) for _ in range(sites)]
        ill = sum(truth.sum() for _, truth, _ in made) / each
        fit = together(made, (ill, sites * n - ill))[2]["calibration"]
        if fit and fit["slope"]:
            (low, high), (flat, steep) = fit["intervals"].values()
            held.append([low < 0 < high, flat < 1 < steep])
    assert len(held) > 100
    assert np.mean(held, axis=0).min() > 0.92


def test_coarse_bins_give_no_calibration_and_few_patients_nothing():
    rng = np.random.default_rng(2)
    *_, coarse = together([site(rng, 50, 10) for _ in range(5)])
    assert (coarse["calibration"], bool(coarse["net_benefit"])) == (None, True)
    assert "merged" in coarse["undefined"]["calibration"]
    *_, few = together([site(rng, 8, each=20)], (3, 5))
    assert (few["calibration"], few["net_benefit"]) == (None, None)


def test_a_perfect_model_has_no_slope():
    truth = np.arange(40) < 20
    sent = ranking(np.where(truth, 1.0, 0.0), truth, np.arange(40))
    fit = risks([Ranked(sent, 0.0, False)], None, "patients")["calibration"]
    assert (fit["slope"], list(fit["undefined"])) == (None, ["slope"])
    assert fit["intercept"] == pytest.approx(0, abs=1e-3)


def test_with_two_classes_a_risk_is_what_predict_gives_for_that_site():
    told = SimpleNamespace(train={"a": 70, "b": 9}, validation={"a": 11}, taught=["a", "b"])
    leaning = {"a": 0.65, "b": 0.35}
    prevalence = Prevalence(export.prevalence_at(told, ["a", "b"]), "x", {"x": leaning})
    weighted = prevalence.weigh({"a": 0.3, "b": 0.7}, None)["b"]
    assert expit(logit(0.7) + shift(told, leaning, ["b"])) == pytest.approx(weighted)
    assert [shift(told, leaning, names) for names in (["c"], ["a", "b"])] == [None, None]


def test_a_fixed_rule_flags_the_same_patients_at_every_threshold():
    counts = {"positive": 20, "negative": 80, "missed": 2, "intervals": {}}
    counts |= {"sensitivity": 0.9, "specificity": 0.75}
    counts["intervals"] = {"sensitivity": [0.7, 0.99], "specificity": [0.64, 0.84]}
    curve = {point["threshold"]: point for point in benefit_of_rule(counts)}
    assert [curve[at]["model"] for at in (0.2, 0.5)] == pytest.approx([0.13, -0.02])
    assert [curve[at]["verdict"] for at in (0.02, 0.2, 0.7)] == ["noise", "better", "worse"]
