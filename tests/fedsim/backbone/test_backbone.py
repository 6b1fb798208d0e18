import json
import shutil

import huggingface_hub
import pytest
import timm
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from fedsim.backbone.blocks import BlockDelta
from fedsim.backbone.loading import load_backbone
from fedsim.errors import InputError
from fedsim.settings.sections import BackboneSettings, VolumeSettings
from tests.helpers import SIDE


def load(size, **settings):
    return load_backbone(BackboneSettings(**settings), size, VolumeSettings())


def images(size, n=2):
    return torch.rand(n, 3, size, size, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("name", "size", "options"),
    [
        ("facebook/dinov2-small", 112, {}),
        ("google/vit-base-patch16-224", 224, {}),
        ("google/vit-base-patch16-224", 96, {"interpolate_pos_encoding": True}),
    ],
)
def test_converted_weights_give_the_outputs_of_transformers(name, size, options):
    ours = load(size, name=name)
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    mean, std = (torch.tensor(v).view(3, 1, 1) for v in (processor.image_mean, processor.image_std))
    with torch.no_grad():
        model = transformers.AutoModel.from_pretrained(name)
        theirs = model((images(size) - mean) / std, output_hidden_states=True, **options)
    frozen, last = ours.encode(images(size)), theirs.last_hidden_state
    close = {"atol": 1e-3, "rtol": 1e-3}
    assert_close(frozen.final, torch.cat([last[:, 0], last[:, 1:].mean(1)], 1), **close)
    assert_close(frozen.tokens[:, 0], theirs.hidden_states[8], **close)
    patches = theirs.hidden_states[5][:, 1:]
    style = torch.cat([patches.mean(1), patches.std(1, correction=0)], 1)
    assert_close(frozen.style[:, 4], style, **close)


@pytest.mark.parametrize(
    ("name", "top_blocks"),
    [
        ("vit_small_patch16_224", 1),
        ("vit_small_patch16_224", 2),
        ("vit_small_patch14_reg4_dinov2", 1),
        ("deit3_small_patch16_224", 1),
        ("vit_medium_patch16_gap_240", 1),
        ("vit_base_patch16_clip_224", 1),
    ],
)
def test_a_timm_name_gives_the_outputs_of_timm(name, top_blocks, tmp_path, monkeypatch):
    arguments = {"img_size": SIDE, "patch_size": 4, "embed_dim": 24, "depth": 2, "num_heads": 2}
    vit = timm.create_model(name, num_classes=5, **arguments).eval()
    for parameter in vit.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    save_file(vit.state_dict(), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(
        json.dumps({"architecture": name, "model_args": arguments})
    )
    asked = set()

    def download(repository, file):
        asked.add(repository)
        return tmp_path / file

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    ours = load(SIDE, name=name, top_blocks=top_blocks)

    assert asked == {timm.get_pretrained_cfg(name).hf_hub_id}
    mean, std = (torch.tensor(vit.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    expected = vit.forward_head(vit.forward_features((images(SIDE) - mean) / std), pre_logits=True)
    frozen = ours.encode(images(SIDE))
    nothing = [BlockDelta(lambda _: 0, lambda _: 0)] * top_blocks
    assert_close(frozen.final[:, :24], expected)
    assert_close(ours.top(frozen.tokens, nothing), expected)


def test_weights_that_cannot_be_downloaded_are_an_error(monkeypatch):
    def offline(*_):
        raise ConnectionError

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    with pytest.raises(InputError, match=r"Cannot download.*nobody/nothing.*folder"):
        load(112, name="nobody/nothing")


def drop_one_weight(folder):
    weights = load_file(folder / "model.safetensors")
    del weights["blocks.1.mlp.fc1.weight"]
    save_file({k: v.clone() for k, v in weights.items()}, folder / "other")
    (folder / "other").replace(folder / "model.safetensors")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (drop_one_weight, "do not belong together"),
        (lambda f: (f / "model.safetensors").write_bytes(b"cut short"), "damaged"),
        (lambda f: (f / "model.safetensors").unlink(), "has no model.safetensors"),
        (lambda f: (f / "config.json").write_text("{"), "not a JSON object"),
        (
            lambda f: (f / "config.json").write_text(
                '{"architecture": "swin_tiny_patch4_window7_224"}'
            ),
            "cannot adapt.*timm's swin",
        ),
    ],
)
def test_a_spoilt_weights_folder_never_gives_a_random_backbone(
    tiny_weights, tmp_path, spoil, message
):
    folder = shutil.copytree(tiny_weights, tmp_path / "weights")
    spoil(folder)
    with pytest.raises(InputError, match=message):
        load(SIDE, name=str(folder))


def test_an_image_is_shrunk_to_whole_patches_and_none_of_it_is_cut_off(tiny_weights):
    odd, even = (load(size, name=str(tiny_weights)) for size in (SIDE + 3, SIDE))
    given = images(SIDE + 3)
    shrunk = torch.nn.functional.interpolate(given, SIDE, mode="bicubic", antialias=True)
    assert odd.shape == even.shape
    assert_close(odd.encode(given).final, even.encode(shrunk.clamp(0, 1)).final)
    assert odd.encode(torch.rand(1, 1, 32, 84, 84)).final.isfinite().all()


def test_an_image_smaller_than_a_patch_is_refused():
    with pytest.raises(InputError, match=r"patches of 14 pixels.*image\.size=168"):
        load(8)
