"""A checkpoint gives the features that its own library gives. All weights here are random."""

import json

import pytest
import timm
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file
from timm.models import save_for_hf
from torch.testing import assert_close

from fedsim.backbone import find_checkpoint
from fedsim.backbone.blocks import BlockDelta
from fedsim.backbone.loading import load_backbone
from fedsim.errors import InputError
from fedsim.settings.sections import BackboneSettings, VolumeSettings
from tests.helpers import SIDE

WIDTH = 24
TINY = {"img_size": SIDE, "patch_size": 4, "embed_dim": WIDTH, "depth": 2, "num_heads": 2}
BYTES = torch.randint(256, (2, 3, SIDE, SIDE), generator=torch.Generator().manual_seed(0)).byte()
IMAGES = BYTES / 255
CLOSE = {"atol": 1e-4, "rtol": 1e-4}
VIT = "vit_tiny_patch16_224"


def load(folder, size=SIDE, version=2):
    volume = VolumeSettings(size=(SIDE, SIDE, 2), patch=(4, 4, 2))
    return load_backbone(BackboneSettings(name=str(folder), version=version), size, volume)


def features(backbone, images=IMAGES):
    """As a site caches them, which must be what the unsteered top gives."""
    frozen = backbone.encode(images)
    assert_close(backbone.top(frozen.tokens, [BlockDelta()]), frozen.final[:, :WIDTH], **CLOSE)
    return frozen.final[:, :WIDTH]


def scrambled(model):
    torch.manual_seed(0)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return model.eval().requires_grad_(False)


def save_timm(folder, name, **arguments):
    vit = scrambled(timm.create_model(name, **TINY | arguments))
    save_for_hf(vit, folder, model_args=TINY | arguments, safe_serialization=True)
    return vit


def normalised(images, config):
    mean, std = (torch.tensor(config[key]).view(-1, 1, 1) for key in ("mean", "std"))
    return (images - mean) / std


@pytest.mark.parametrize(
    ("name", "arguments", "as_before"),
    [
        (VIT, {}, True),
        (VIT, {"global_pool": "avg"}, True),
        (VIT, {"global_pool": "avg", "pool_include_prefix": True}, False),
        (VIT, {"global_pool": "max"}, False),
        (VIT, {"global_pool": "avgmax"}, False),
        (VIT, {"fc_norm": True}, False),
        ("vit_base_patch16_siglip_224", {}, False),
        ("deit_tiny_distilled_patch16_224", {}, False),
        ("flexivit_small", {}, False),
        ("aimv2_large_patch14_224", {}, False),
    ],
)
def test_timms_own_pooling_and_resizing_are_kept(tmp_path, name, arguments, as_before):
    save_timm(tmp_path, name, **arguments)
    theirs = timm.create_model(f"local-dir:{tmp_path}", pretrained=True, img_size=12).eval()
    images, ours = IMAGES[..., :12, :12], load(tmp_path, 12)
    tokens = theirs.forward_features(normalised(images, theirs.pretrained_cfg))
    assert_close(features(ours, images), theirs.forward_head(tokens, pre_logits=True), **CLOSE)
    stored = find_checkpoint(str(tmp_path)).fingerprint()
    assert load(tmp_path, 12, version=1).fingerprint == stored
    assert (ours.fingerprint == stored) == as_before


@pytest.mark.parametrize(
    ("name", "pool"),
    [
        ("vit_base_patch16_siglip_224", lambda tokens: tokens.mean(1)),
        ("deit_tiny_distilled_patch16_224", lambda tokens: tokens[:, 0]),
    ],
)
def test_an_old_model_keeps_the_pooling_that_it_was_taught_on(tmp_path, name, pool):
    vit = save_timm(tmp_path, name)
    expected = pool(vit.forward_features(normalised(IMAGES, vit.pretrained_cfg)))
    assert_close(features(load(tmp_path, version=1)), expected, **CLOSE)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("aimv2_large_patch14_224", {}), (VIT, {"in_chans": 1}), (VIT, {"pos_embed": "none"})],
)
def test_a_volume_of_one_slab_is_embedded_as_its_picture(tmp_path, name, arguments):
    save_timm(tmp_path, name, **arguments)
    backbone, grey = load(tmp_path), IMAGES[:, :1]
    volume = grey[:, :, None].expand(-1, -1, 2, -1, -1)
    assert_close(
        features(backbone, volume), features(backbone, grey.expand(-1, 3, -1, -1)), **CLOSE
    )


def test_an_early_timm_file_gives_its_colours_and_channels_at_the_top_level(tmp_path):
    vit = scrambled(timm.create_model(VIT, in_chans=1, **TINY))
    save_file(vit.state_dict(), tmp_path / "model.safetensors")
    own = {"input_size": [1, SIDE, SIDE], "mean": [0.2], "std": [0.3]}
    config = {"architecture": VIT, "model_args": TINY, **own}
    (tmp_path / "config.json").write_text(json.dumps(config))
    expected = vit.forward_features(normalised(IMAGES[:, :1], own))[:, 0]
    assert_close(features(load(tmp_path), IMAGES[:, [0, 0, 0]]), expected, **CLOSE)


def save_transformers(folder, channels=3, **processing):
    config = transformers.ViTConfig(
        hidden_size=WIDTH,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=32,
        image_size=SIDE,
        patch_size=4,
        num_channels=channels,
    )
    model = scrambled(transformers.ViTModel(config))
    model.save_pretrained(folder)
    processing = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.4]} | processing
    (folder / "preprocessor_config.json").write_text(json.dumps(processing))
    return model, processing


@pytest.mark.parametrize(
    "processing",
    [
        {},
        {"do_normalize": False},
        {"do_normalize": False, "image_mean": None, "image_std": None},
        {"image_mean": 0.4, "image_std": 0.2},
        {"do_rescale": False, "image_mean": 120, "image_std": 60},
        {"rescale_factor": 1 / 127.5},
    ],
)
def test_transformers_own_processing_is_kept(tmp_path, processing):
    model, processing = save_transformers(tmp_path, **processing)
    processor = transformers.ViTImageProcessor(do_resize=False)
    vars(processor).update(processing)
    inputs = processor(list(BYTES), return_tensors="pt")
    assert_close(features(load(tmp_path)), model(**inputs).last_hidden_state[:, 0], **CLOSE)


def test_an_old_model_keeps_the_normalisation_that_it_was_taught_on(tmp_path):
    save_transformers(tmp_path / "on")
    save_transformers(tmp_path / "off", do_normalize=False)
    old, new = (load(tmp_path / "off", version=version) for version in (1, 2))
    assert torch.equal(features(old), features(load(tmp_path / "on")))
    assert old.fingerprint == find_checkpoint(str(tmp_path / "off")).fingerprint()
    assert new.fingerprint != old.fingerprint


def test_a_grey_vit_reads_the_grey_that_pillow_makes(tmp_path):
    model, _ = save_transformers(tmp_path, channels=1, image_mean=[0.4], image_std=[0.5])
    pictures = [Image.fromarray(each.permute(1, 2, 0).numpy()).convert("F") for each in BYTES]
    grey = torch.stack(
        [torch.frombuffer(bytearray(p.tobytes()), dtype=torch.float32) for p in pictures]
    )
    expected = model((grey.view(-1, 1, SIDE, SIDE) / 255 - 0.4) / 0.5).last_hidden_state[:, 0]
    assert_close(features(load(tmp_path)), expected, **CLOSE)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"channels": 4}, "reads 4 channels"),
        ({"image_mean": [0.5, 0.5]}, "one number or 3"),
        ({"image_mean": None}, "preprocessor_config.json"),
        ({"image_mean": "imagenet"}, "one number or 3"),
        ({"image_std": 0}, "above 0"),
    ],
)
def test_an_input_that_cannot_be_made_is_named(tmp_path, options, message):
    save_transformers(tmp_path, **options)
    with pytest.raises(InputError, match=message):
        load(tmp_path)
