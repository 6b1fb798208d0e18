"""Reduced precision, and running out of memory."""

import pytest
import torch

import fedsim
from fedsim.backbone.vit import VitBackbone
from tests.helpers import set_flags


def first_loss(report):
    return report["stages"][0]["rounds"][0]["loss"]


def test_bfloat16_learns_what_float32_does(tiny, federation, unbroken):
    settings = tiny | {"backbone.precision": "bfloat16"}
    report = fedsim.simulate(federation, settings=settings, device="cpu")
    assert first_loss(report) != first_loss(unbroken.report)
    assert first_loss(report) == pytest.approx(first_loss(unbroken.report), abs=0.05)
    plain = unbroken.report["summary"]["final_accuracy"]
    assert report["summary"]["final_accuracy"] == pytest.approx(plain, abs=0.1)


def test_running_out_of_memory_gets_a_hint(command, tiny, federation, monkeypatch):
    monkeypatch.setattr(VitBackbone, "top", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    result = command("run", "--data", federation, "--device", "cpu", *set_flags(tiny))
    assert result.code == 1
    assert "ran out of memory" in " ".join(result.err.split())
    assert "train.batch_size" in result.err
    assert "Traceback" not in result.err
