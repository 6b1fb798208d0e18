import json
import os
import signal
import sys
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

import fedsim
from fedsim import cli
from fedsim.backbone.loading import load_backbone
from fedsim.settings.sections import BackboneSettings, VolumeSettings
from server.reporting.export import write_export
from server.store.workspace import Workspace
from tests.helpers import (
    SIDE,
    for_method,
    outcome,
    repeat_the_noise,
    write_federation,
    write_masked_federation,
    write_site,
    write_tiny_weights,
)


@pytest.fixture(scope="session")
def export_run(tmp_path_factory, tiny):
    """Run on the federation that `write` makes in a folder, and export the model."""

    def run(write, settings=None, **options):
        folder = tmp_path_factory.mktemp("exported")
        made = SimpleNamespace(
            **{name: folder / name for name in ("data", "workspace", "cache", "model")}
        )
        write(made.data)
        with pytest.MonkeyPatch.context() as patch:
            patch.delenv("FEDSIM_DATABASE_URL", raising=False)
            options |= {"workspace": made.workspace, "cache": made.cache, "device": "cpu"}
            base = for_method(tiny, options.get("method"), options.get("task"))
            made.report = fedsim.simulate(made.data, settings=base | (settings or {}), **options)
            write_export(Workspace(made.workspace), None, made.model)
        return made

    return run


@pytest.fixture(scope="session")
def classifier(export_run, tiny_clip):
    """Nothing tells ash from slate, so its scores depend on every digit of the model.

    No bins are merged, so that its counts can be held against single answers.
    """

    def write(folder):
        write_site(folder / "north", {"red": 20, "ash": 20, "slate": 20}, "2015", border=0)
        write_site(folder / "east", {"blue": 20, "ash": 20, "slate": 20}, "2019", border=128)

    settings = {"zero_shot.model": str(tiny_clip), "zero_shot.ridge": 0.1}
    return export_run(write, settings | {"positive": ["ash", "red"], "min_class_size": 1})


@pytest.fixture(scope="session")
def segmenter(export_run):
    return export_run(
        write_masked_federation,
        {"train.epochs": 6, "train.learning_rate": 0.02, "train.repeats": 1},
        task="segmentation",
    )


# The tiny ViT gains nothing from threads, and child processes must match this one bit for bit.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol():
    """Else each bound on a noisy figure would fail now and then. Shared fixtures get it too."""
    with pytest.MonkeyPatch.context() as patch:
        repeat_the_noise(patch)
        return (yield)


@pytest.fixture(scope="session", autouse=True)
def _own_paths(tmp_path_factory):
    """One for all tests, as they share exports."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEDSIM_PATHS", str(tmp_path_factory.mktemp("paths")))
        yield


@pytest.fixture(autouse=True)
def _own_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FEDSIM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("FEDSIM_WORKSPACE", str(tmp_path / "workspace"))
    monkeypatch.delenv("FEDSIM_DATABASE_URL", raising=False)


@pytest.fixture
def workspace(tmp_path):
    return tmp_path / "workspace"


@pytest.fixture(scope="session")
def tiny_weights(tmp_path_factory):
    return write_tiny_weights(tmp_path_factory.mktemp("tiny-vit"))


@pytest.fixture(scope="session")
def tiny_clip(tmp_path_factory):
    """A CLIP with random weights, as a folder in open_clip's format."""
    import open_clip

    folder = tmp_path_factory.mktemp("tiny-clip")
    model = {
        "embed_dim": 8,
        "vision_cfg": {
            "image_size": SIDE,
            "patch_size": 8,
            "width": 16,
            "head_width": 8,
            "layers": 1,
        },
        "text_cfg": {"context_length": 16, "width": 8, "heads": 2, "layers": 1},
    }
    torch.manual_seed(0)
    save_file(open_clip.CLIP(**model).state_dict(), folder / "open_clip_model.safetensors")
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": model}))
    return folder


@pytest.fixture(scope="session")
def tiny(tiny_weights):
    """Settings for a run of a second or so."""
    return {
        "backbone.name": str(tiny_weights),
        "backbone.top_blocks": 2,
        "image.size": SIDE,
        "train.epochs": 3,
        "train.batch_size": 8,
    }


@pytest.fixture
def backbone(tiny_weights):
    return load_backbone(
        BackboneSettings(name=str(tiny_weights), top_blocks=2), SIDE, VolumeSettings()
    )


@pytest.fixture
def federation(tmp_path):
    return write_federation(tmp_path / "trio")


@pytest.fixture
def simulate(tiny):
    def run(data, settings=None, **options):
        given = (settings or {}) | options
        base = for_method(tiny, given.get("method"), given.get("task"))
        return fedsim.simulate(data, settings=base | (settings or {}), device="cpu", **options)

    return run


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory, tiny):
    """A finished run on `federation`, to be read and compared with."""
    folder = tmp_path_factory.mktemp("unbroken")
    data, workspace = write_federation(folder / "trio"), folder / "workspace"
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("FEDSIM_DATABASE_URL", raising=False)
        report = fedsim.simulate(
            data, settings=tiny, device="cpu", workspace=workspace, cache=folder / "cache"
        )
        return SimpleNamespace(
            report=report, workspace=workspace, outcome=outcome(report, workspace)
        )


@pytest.fixture
def command(capsys, monkeypatch):
    """Run `fedsim ...` in this process."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["fedsim", *map(str, arguments)])
        monkeypatch.setattr(signal, "signal", lambda *_: None)
        with pytest.raises(SystemExit) as stop:
            cli.main()
        out, err = capsys.readouterr()
        return SimpleNamespace(code=stop.value.code, out=out, err=err)

    return run
