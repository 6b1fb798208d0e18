"""Reduced precision, GPUs, and running out of memory."""

import pytest
import torch

import fedsim
from fedsim.backbone.vit import Backbone
from tests.helpers import set_flags, write_masked_federation
from tests.server.runs.test_segmentation import MASKS

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def first_loss(report):
    return report["stages"][0]["rounds"][0]["loss"]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_bfloat16_learns_what_float32_does(tiny, federation, unbroken, device):
    settings = tiny | {"backbone.precision": "bfloat16"}
    report = fedsim.simulate(federation, settings=settings, device=device)
    assert first_loss(report) != first_loss(unbroken.report)
    assert first_loss(report) == pytest.approx(first_loss(unbroken.report), abs=0.05)
    plain = unbroken.report["summary"]["final_accuracy"]
    assert report["summary"]["final_accuracy"] == pytest.approx(plain, abs=0.1)


@needs_cuda
@pytest.mark.parametrize("method", ["routed", "dcrm-vit"])
def test_a_gpu_segments_as_the_cpu_does(tiny, tmp_path, method):
    data = write_masked_federation(tmp_path / "masked")
    settings = tiny | MASKS | {"method": method, "backbone.precision": "float32"}
    cpu, gpu = (fedsim.simulate(data, settings=settings, device=name) for name in ("cpu", "cuda"))
    assert first_loss(gpu) == pytest.approx(first_loss(cpu), abs=0.05)


def test_running_out_of_memory_gets_a_hint(command, tiny, federation, monkeypatch):
    monkeypatch.setattr(Backbone, "top", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    result = command("run", "--data", federation, "--device", "cpu", *set_flags(tiny))
    assert result.code == 1
    assert "ran out of memory" in " ".join(result.err.split())
    assert "train.batch_size" in result.err
    assert "Traceback" not in result.err
