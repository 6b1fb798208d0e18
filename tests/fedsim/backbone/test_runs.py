"""A CNN and a rotary ViT through run, resume, export and predict."""

from pathlib import Path

import pytest
import torch

import fedsim
from fedsim.errors import InputError
from fedsim.methods.resolving import acting
from server.reporting.export import write_export
from server.store.workspace import Workspace
from tests.devices.pretend import pretend
from tests.devices.test_journeys import stop_after_the_first_round
from tests.fedsim.backbone.families import save
from tests.helpers import write_masked_federation, write_site
from tests.server.runs.test_volumes import write_volumes

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    write_site(folder / "north", {"red": 10, "green": 10}, "2015")
    write_site(folder / "east", {"green": 10, "blue": 10}, "2019", border=128)
    return folder


def settings_for(family, **more):
    save(Path("weights"), family)
    given = {"backbone.name": "weights", "image.size": 64, "train.epochs": 2} | more
    used = acting(given)
    return {key: value for key, value in given.items() if key in used}


@pytest.mark.parametrize(
    ("family", "method"),
    [
        *(("resnet", each) for each in ("routed", "local", "pooled", "dk-ddil", "finetune")),
        *(("convnext", each) for each in ("fedavg", "simplecil", "ranpac", "adaptformer")),
        ("dinov3", "routed"),
        ("eva02", "l2p"),
        ("beit", "dualprompt"),
    ],
)
def test_a_run_resumes_and_its_export_predicts_with_a_heat_map(data, workspace, family, method):
    with pytest.MonkeyPatch.context() as patch:
        stop_after_the_first_round(patch)
        with pytest.raises(KeyboardInterrupt):
            fedsim.simulate(data, settings=settings_for(family, method=method), device="cpu")
    report = fedsim.simulate(resume=True, device="cpu")
    if method in ("routed", "local", "pooled", "simplecil", "ranpac"):  # They forget nothing.
        assert report["summary"]["final_accuracy"] > 0.9
    if method == "local":  # It has no one model to export.
        return
    write_export(Workspace(workspace), None, Path("model"))
    files = sorted(data.glob("east/**/*1.png"))
    rows = fedsim.load_model("model", device="cpu").predict(files, attention="maps")
    assert [sum(row["probabilities"].values()) for row in rows] == pytest.approx([1, 1], abs=1e-3)
    assert all(Path(row["attention"]).is_file() for row in rows)


@pytest.mark.parametrize("family", ["convnext", "beit", "dinov3"])
def test_every_tensor_is_on_the_device_in_bfloat16(data, family):
    with pretend("cuda") as gpu:
        report = fedsim.simulate(data, settings=settings_for(family), device="cuda")
        assert gpu.calls
    assert report["summary"]["final_accuracy"] > 0.9


def test_a_cnn_learns_to_segment(tmp_path):
    given = settings_for("resnet", task="segmentation") | {"train.repeats": 1}
    report = fedsim.simulate(write_masked_federation(tmp_path / "masks"), settings=given)
    losses = torch.tensor([[each["loss"] for each in s["rounds"]] for s in report["stages"]])
    assert (losses[:, -1] < losses[:, 0]).all()


@pytest.mark.parametrize(
    ("family", "method", "message"),
    [
        ("resnet", "l2p", "no attention. Choose another method"),
        ("resnet", "dcrm-vit", "attention_bias.enabled=false"),
        ("eva02", "pooled-full", "which this backbone does not have"),
    ],
)
def test_what_cannot_be_done_is_refused_and_leaves_no_run(data, workspace, family, method, message):
    with pytest.raises(InputError, match=message):
        fedsim.simulate(data, settings=settings_for(family, method=method), device="cpu")
    assert not Workspace(workspace).run_ids()


def test_so_are_volumes(tmp_path):
    write_volumes(tmp_path / "scans" / "north", 2015)
    with pytest.raises(InputError, match="reads only 2D images"):
        fedsim.simulate(tmp_path / "scans", settings=settings_for("resnet"), device="cpu")
