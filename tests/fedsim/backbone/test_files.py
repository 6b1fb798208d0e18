"""Weights in every kind of file, and a hub that will not give them."""

import json
import shutil
from pathlib import Path

import httpx
import huggingface_hub
import pytest
import torch
from huggingface_hub import errors
from safetensors.torch import load_file, save_file

from fedsim.backbone import find_checkpoint
from fedsim.errors import InputError
from tests.fedsim.backbone.families import images, load


@pytest.fixture
def folder(tiny_weights, tmp_path):
    """Without its weights."""
    return shutil.copytree(
        tiny_weights, tmp_path / "weights", ignore=lambda *_: ["model.safetensors"]
    )


@pytest.fixture
def state(tiny_weights):
    return load_file(tiny_weights / "model.safetensors")


def write_shards(folder, state, name, write):
    places = {key: f"{n % 2}-{name}" for n, key in enumerate(state)}
    for file in set(places.values()):
        write({key: state[key] for key in state if places[key] == file}, folder / file)
    (folder / f"{name}.index.json").write_text(json.dumps({"weight_map": places}))


@pytest.mark.parametrize(
    "write",
    [
        lambda f, s: torch.save(s, f / "pytorch_model.bin"),
        lambda f, s: torch.save(
            {"model": {f"module.{k}": s[k] for k in s}, "epoch": 3}, f / "a.pth"
        ),
        lambda f, s: write_shards(f, s, "model.safetensors", save_file),
        lambda f, s: write_shards(f, s, "pytorch_model.bin", torch.save),
    ],
)
def test_the_kind_of_file_changes_no_feature_and_each_file_counts(
    folder, state, tiny_weights, write
):
    write(folder, state)
    ours = load(folder)
    assert torch.equal(ours.encode(images()).final, load(tiny_weights).encode(images()).final)
    seen = {ours.fingerprint}
    for key in list(state)[:2]:
        write(folder, state | {key: state[key] + 1})
        seen.add(find_checkpoint(str(folder)).fingerprint())
    assert len(seen) == 3


def test_a_pickle_runs_no_code(folder, state):
    class Touching:
        def __reduce__(self):
            return Path.touch, (folder / "touched",)

    torch.save(state | {"extra": Touching()}, folder / "pytorch_model.bin")
    with pytest.raises(InputError, match="runs no code"):
        load(folder)
    assert not (folder / "touched").exists()


def test_a_shard_must_be_there_and_beside_its_index(folder, state):
    write_shards(folder, state, "model.safetensors", save_file)
    (folder / "1-model.safetensors").unlink()
    with pytest.raises(InputError, match=r"has no 1-model\.safetensors"):
        load(folder)
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../other"}}')
    with pytest.raises(InputError, match="beside it"):
        load(folder)


def refusal(kind):
    return kind(
        "no", response=httpx.Response(401, request=httpx.Request("GET", "https://a.invalid"))
    )


@pytest.fixture
def hub(monkeypatch):
    """Give it the function that downloads."""
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_: None)
    return lambda download: monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (errors.GatedRepoError, r"gated.*huggingface\.co/some/model.*hf auth login"),
        (errors.RepositoryNotFoundError, "shows no model 'some/model'. Check the name"),
        (errors.RemoteEntryNotFoundError, r"has no config\.json"),
    ],
)
def test_a_model_that_the_hub_withholds_gets_its_fix(hub, kind, message):
    def download(*_):
        raise refusal(kind)

    hub(download)
    with pytest.raises(InputError, match=message):
        load("hf-hub:some/model")


def test_the_hub_is_asked_for_one_kind_of_file_after_another_but_only_once_if_it_is_down(
    hub, folder, state, monkeypatch
):
    def download(_, file):
        if not (folder / file).exists():
            raise refusal(errors.RemoteEntryNotFoundError)
        return folder / file

    def offline(_, file):
        asked.append(file)
        raise ConnectionError

    def cached(_, file):
        return str(folder / file) if (folder / file).exists() else None

    torch.save(state, folder / "pytorch_model.bin")
    hub(download)
    assert find_checkpoint("some/model").weights == [folder / "pytorch_model.bin"]
    asked = []
    hub(offline)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", cached)
    assert find_checkpoint("some/model").weights == [folder / "pytorch_model.bin"]
    assert asked == ["model.safetensors"]
