"""Loading a CLIP model. The hub here is a cache folder that the test fills."""

import json
import shutil

import open_clip
import pytest
import torch
from huggingface_hub import constants, file_download
from torch.testing import assert_close

from fedsim.backbone.clip import Clip, exact_name
from fedsim.errors import InputError
from fedsim.settings.sections import ZeroShotSettings
from tests.helpers import SIDE

CPU = torch.device("cpu")


@pytest.fixture
def connections(tmp_path, monkeypatch, tiny_clip):
    """`ViT-B-32` is tiny, and cached under the tag `openai`. Gives what is asked of the hub."""
    repository = open_clip.get_pretrained_cfg("ViT-B-32", "openai")["hf_hub"].strip("/")
    for name in (repository, "some/clip"):
        folder = tmp_path / "hub" / f"models--{name.replace('/', '--')}"
        shutil.copytree(tiny_clip, folder / "snapshots" / ("0" * 40))
        (folder / "refs").mkdir()
        (folder / "refs" / "main").write_text("0" * 40)
    config = json.loads((tiny_clip / "open_clip_config.json").read_text())["model_cfg"]
    monkeypatch.setitem(open_clip.factory._MODEL_CONFIGS, "ViT-B-32", config)
    quick = config | {"quick_gelu": True}
    monkeypatch.setitem(open_clip.factory._MODEL_CONFIGS, "ViT-B-32-quickgelu", quick)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    asked = []

    def ask(url, **_):
        if not constants.HF_HUB_OFFLINE:
            asked.append(url)
        raise file_download.OfflineModeIsEnabled

    monkeypatch.setattr(file_download, "get_hf_file_metadata", ask)
    return asked


def clip(model, weights=None, version=2, checkpoint=None):
    return Clip(ZeroShotSettings(model=model, weights=weights, version=version), CPU, checkpoint)


def test_the_hub_is_asked_only_for_what_is_not_cached(connections):
    for cached in (clip("ViT-B-32", "openai"), clip("hf-hub:some/clip")):
        assert cached.embed_texts(["red", "blue"]).shape == (2, 8)
    assert connections == []
    with pytest.raises(InputError, match="cannot be loaded"):
        clip("hf-hub:some/other")
    assert "some/other" in connections[0]


@pytest.mark.filterwarnings("ignore:QuickGELU mismatch")
def test_a_tag_brings_its_activation_and_the_fingerprint_tells(connections, tiny_clip):
    file = tiny_clip / "open_clip_model.safetensors"
    images = torch.rand(2, 3, SIDE, SIDE, generator=torch.Generator().manual_seed(0))
    quick, plain = clip("ViT-B-32-quickgelu", str(file)), clip("ViT-B-32", str(file))
    assert quick.shape != plain.shape
    assert not torch.equal(quick.embed_images(images), plain.embed_images(images))
    for tagged in (clip("ViT-B-32", "openai"), clip("ViT-B-32", "openai", checkpoint=file)):
        assert tagged.shape == quick.shape
        assert_close(tagged.embed_images(images), quick.embed_images(images), atol=0, rtol=0)
    old = clip("ViT-B-32", "openai", version=1)
    assert_close(old.embed_images(images), plain.embed_images(images), atol=0, rtol=0)
    names = [exact_name(ZeroShotSettings(model="ViT-B-32", weights=w)) for w in ("openai", "a.pt")]
    assert names == ["ViT-B-32-quickgelu", "ViT-B-32"]
