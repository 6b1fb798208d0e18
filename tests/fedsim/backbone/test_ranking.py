"""`fedsim backbones`."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from sklearn.metrics import balanced_accuracy_score

import fedsim
from fedsim.backbone.cnn import CnnBackbone
from sites.catalogue.case import Case
from sites.check.backbones import print_ranking, ranking
from sites.features.dataset import Dataset
from tests.fedsim.backbone.families import save
from tests.findings import write_finding_federation
from tests.helpers import write_site

SETTINGS = {"image.size": 32, "split.validation": 0.4}


@pytest.fixture
def rank(command):
    write_site(Path("data/north"), {"red": 15, "green": 15}, "2015")
    write_site(Path("data/east"), {"green": 15, "blue": 15}, "2019", border=128)
    for name in ("seeing", "blind"):
        save(Path(name), "resnet")
    weights = {k: v.clone() for k, v in load_file("blind/model.safetensors").items()}
    weights["conv1.weight"].zero_()
    save_file(weights, "blind/model.safetensors")
    flags = [f"--set={key}={value}" for key, value in SETTINGS.items()]
    return lambda *more: command("backbones", "--data", "data", "--device", "cpu", *flags, *more)


def test_it_ranks_on_validation_cases_and_a_run_finds_the_features(rank, monkeypatch):
    asked, cases = set(), Dataset.cases

    def watched(self, chosen, classes):
        asked.update(case.split for case in chosen)
        return cases(self, chosen, classes)

    monkeypatch.setattr(Dataset, "cases", watched)
    result = rank("blind", "no_such_model", "seeing", "--json")
    found = json.loads(result.out)
    best, worst = found["ranking"]
    assert (result.code, asked) == (1, {"train", "validation"})
    assert (best["name"], best["site_mean_balanced"]) == ("seeing", pytest.approx(1))
    assert worst["site_mean_balanced"] == pytest.approx(0.5) == found["chance"]
    assert worst["within_noise"] is False
    assert "neither a folder nor a timm model" in found["failed"][0]["error"]

    monkeypatch.setattr(CnnBackbone, "encode", None)
    given = SETTINGS | {"backbone.name": "seeing", "method": "simplecil"}
    assert fedsim.simulate("data", settings=given, device="cpu")["status"] == "finished"


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["seeing", "--set", "train.epochs=2"], "train.epochs would do nothing here"),
        (["seeing", "--set", "split.validation=0.0"], "Raise split.validation"),
        (["seeing", "--set", "backbone.top_blocks=9"], "seeing was not scored. backbone.top_bl"),
    ],
)
def test_bad_input_gets_its_fix(rank, more, message):
    result = rank(*more)
    assert result.code == 2
    assert message in result.out + result.err


def test_the_score_is_the_mean_of_the_sites_balanced_accuracies():
    labels, sites = torch.tensor([0, 0, 0, 1, 0, 1, 2, 2, 2]), "aaaabbbbb"
    answers = torch.tensor([0, 1, 0, 1, 1, 1, 2, 0, 0])
    cases = [(sites[n], Case(str(n), str(label))) for n, label in enumerate(labels.tolist())]
    expected = [balanced_accuracy_score(labels[s], answers[s]) for s in (slice(4), slice(4, 9))]
    (row,) = ranking({"one": answers == labels}, cases)
    assert row["site_mean_balanced"] == pytest.approx(sum(expected) / 2)


@pytest.mark.parametrize(
    ("patients", "sentence"),
    [(20, "good leads by more than noise."), (2, "Within noise of good: bad.")],
)
def test_a_gap_counts_by_its_patients_and_not_by_their_images(capsys, patients, sentence):
    cases = [("a", Case(str(n), "x", patient_id=str(n % patients))) for n in range(20)]
    rows = ranking({"bad": torch.arange(20) < 10, "good": torch.ones(20)}, cases)
    assert rows[1]["behind"] == pytest.approx(0.5)
    assert rows[1]["margin"] == pytest.approx(1.96 * 0.5 / min(patients, 10) ** 0.5, rel=1e-3)
    rows = [row | {"width": 1, "seconds": 1} for row in rows]
    print_ranking({"ranking": rows, "failed": [], "validation_cases": 20, "chance": 1.0})
    assert sentence in capsys.readouterr().out


def test_with_several_findings_each_side_of_each_counts_alike(rank):
    data = write_finding_federation(Path("findings"), cases=120)
    found = json.loads(rank("blind", "seeing", "--data", data, "--json").out)
    best, worst = found["ranking"]
    assert (best["name"], worst["within_noise"]) == ("seeing", False)
    assert best["site_mean_balanced"] > 0.9
    assert worst["site_mean_balanced"] == pytest.approx(0.5) == found["chance"]
