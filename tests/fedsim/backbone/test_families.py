"""Each family gives the features of its own library. All weights here are random."""

import json

import open_clip
import pytest
import timm
import torch
import transformers
from safetensors.torch import save_file
from timm.layers import SwiGLUPacked
from torch.testing import assert_close

from fedsim.backbone import BlockDelta
from fedsim.backbone.loading.files import Checkpoint
from fedsim.backbone.loading.from_timm import from_timm
from fedsim.errors import InputError
from tests.fedsim.backbone.families import (
    CLOSE,
    CNNS,
    SIZE,
    VITS,
    WIDTH,
    images,
    load,
    normalised,
    save,
    scrambled,
)

COLOURS = {"mean": [0.4, 0.5, 0.6], "std": [0.2, 0.3, 0.4]}
SWIGLU = {"mlp_layer": SwiGLUPacked, "act_layer": torch.nn.SiLU}


def features(folder, size=SIZE):
    """As a site caches them, which must be what the unsteered top gives."""
    backbone = load(folder, size)
    frozen, shape = backbone.encode(images(size)), backbone.shape
    assert frozen.tokens.shape == (2, 1, shape.tokens, shape.width)
    assert frozen.style.shape == (2, shape.depth, 2 * shape.width)
    pooled = backbone.top(frozen.tokens, [BlockDelta()] * shape.top_blocks)
    assert_close(pooled, frozen.final[:, : shape.width], **CLOSE)
    assert not torch.allclose(*pooled, atol=1e-3)
    return pooled


@pytest.mark.parametrize("family", [*VITS, *CNNS])
def test_timm_at_another_size_than_it_was_saved_for(tmp_path, family):
    save(tmp_path, family)
    size = {"img_size": 48} if family in VITS else {}
    theirs = timm.create_model(f"local-dir:{tmp_path}", pretrained=True, **size).eval()
    tokens = theirs.forward_features(normalised(images(48), **theirs.pretrained_cfg))
    assert_close(features(tmp_path, 48), theirs.forward_head(tokens, pre_logits=True), **CLOSE)


@pytest.mark.parametrize("name", ["vgg11", "vgg11_bn"])
def test_a_vgg_gives_the_mean_of_timms_last_feature_map(tmp_path, monkeypatch, name):
    narrow = [4, "M", 8, "M", 8, 8, "M", 16, WIDTH, "M", WIDTH, WIDTH, "M"]
    monkeypatch.setitem(timm.models.vgg.cfgs, "vgg11", narrow)
    monkeypatch.setattr(timm.models.vgg, "ConvMlp", lambda *_, **__: torch.nn.Conv2d(WIDTH, 2, 1))
    theirs = scrambled(timm.create_model(name, num_classes=2))
    timm.models.save_for_hf(theirs, tmp_path, safe_serialization=True)
    expected = theirs.forward_features(normalised(images(64), **theirs.pretrained_cfg))
    assert_close(features(tmp_path, 64), expected.mean((2, 3)), **CLOSE)
    assert load(tmp_path, 64).shape.top_blocks == 2


@pytest.mark.parametrize(
    ("told", "untold"),
    [
        ({"mlp_ratio": 5.3375, "global_pool": "", "init_values": 1e-5, "reg_tokens": 4}, SWIGLU),
        ({}, SWIGLU | {"mlp_ratio": 5.34, "init_values": 1, "reg_tokens": 8, "no_embed_class": 1}),
        ({}, {"init_values": 1e-5}),
    ],
    ids=["as Virchow2", "as UNI2-h", "as UNI"],
)
def test_arguments_that_only_the_models_page_names_are_read_from_the_weights(
    tmp_path, told, untold
):
    name, tiny = VITS["plain"]
    theirs = scrambled(timm.create_model(name, num_classes=0, **tiny | told | untold))
    torch.save(theirs.state_dict(), tmp_path / "pytorch_model.bin")
    config = {"architecture": name, "model_args": tiny | told, "pretrained_cfg": COLOURS}
    (tmp_path / "config.json").write_text(json.dumps(config))
    tokens = theirs.forward_features(normalised(images(), **COLOURS))
    assert_close(features(tmp_path), tokens[:, 0], **CLOSE)


def test_uni2_is_built_as_its_page_says(monkeypatch):
    page = {"depth": 24, "num_heads": 24, "embed_dim": 1536, "mlp_ratio": 2.66667 * 2}
    page |= {"init_values": 1e-5, "no_embed_class": True, "reg_tokens": 8, "num_classes": 0}
    with torch.device("meta"):
        theirs = timm.create_model("vit_giant_patch14_224", **page | SWIGLU)
    monkeypatch.setattr(Checkpoint, "read", lambda _: theirs.state_dict())
    checkpoint = Checkpoint("UNI2-h", "timm", {"architecture": "vit_giant_patch14_224"}, {}, [])
    ours = from_timm(checkpoint, 224, 2).network
    assert str(ours) == str(theirs)
    assert (ours.blocks[0].attn.num_heads, ours.no_embed_class) == (24, True)


HF = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 2}
HF |= {"image_size": SIZE, "patch_size": 8}
MLP, TEXT = (
    {"intermediate_size": 40},
    {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1},
)
DECODER = {
    "decoder_hidden_size": 16,
    "decoder_num_hidden_layers": 1,
    "decoder_intermediate_size": 8,
}
RESIZING = {"interpolate_pos_encoding": True}


@pytest.mark.parametrize(
    ("kind", "config", "tower", "options"),
    [
        ("ViTForImageClassification", HF | MLP | {"hidden_act": "gelu_new"}, "vit", RESIZING),
        ("Dinov2Model", HF, "", {}),
        ("Dinov2Model", HF | {"use_swiglu_ffn": True}, "", {}),
        ("Dinov2WithRegistersModel", HF, "", {}),
        ("Dinov2WithRegistersModel", HF | {"use_swiglu_ffn": True}, "", {}),
        ("DINOv3ViTModel", HF | MLP | {"num_register_tokens": 4}, "", {}),
        ("DINOv3ViTModel", HF | MLP | {"use_gated_mlp": True, "hidden_act": "silu"}, "", {}),
        ("ViTMAEForPreTraining", HF | MLP | DECODER | {"mask_ratio": 0.0}, "vit", RESIZING),
        ("CLIPVisionModelWithProjection", HF | MLP, "vision_model", RESIZING),
        ("CLIPModel", {"vision_config": HF | MLP, "text_config": TEXT}, "vision_model", RESIZING),
    ],
)
def test_transformers(tmp_path, kind, config, tower, options):
    model = getattr(transformers, kind)
    model = scrambled(model(model.config_class(**config)))
    model.save_pretrained(tmp_path)
    processor = {f"image_{key}": value for key, value in COLOURS.items()}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(processor))
    for size in (SIZE, 24):
        theirs = model.get_submodule(tower)(normalised(images(size), **COLOURS), **options)
        expected = theirs.pooler_output if "CLIP" in kind else theirs.last_hidden_state[:, 0]
        assert_close(features(tmp_path, size), expected, **CLOSE)


NATIVE = {"patch_size": 8, "width": WIDTH, "head_width": 16, "layers": 2}


def of_timm(family, **tower):
    name, arguments = (VITS | CNNS)[family]
    return {"timm_model_name": name, "timm_model_kwargs": arguments} | tower


def save_clip(folder, tower, **more):
    text = {"context_length": 4, "vocab_size": 8, "width": 8, "heads": 2, "layers": 1}
    config = {"embed_dim": 8, "vision_cfg": tower | {"image_size": SIZE}, "text_cfg": text} | more
    model = scrambled(open_clip.CLIP(**config))
    save_file(model.state_dict(), folder / "open_clip_model.safetensors")
    whole = {"model_cfg": config, "preprocess_cfg": COLOURS}
    (folder / "open_clip_config.json").write_text(json.dumps(whole))
    return model.visual


@pytest.mark.parametrize(
    ("tower", "more"),
    [
        (NATIVE, {}),
        (NATIVE | {"ls_init_value": 0.1, "norm_kwargs": {"eps": 0.1}}, {"quick_gelu": True}),
        (NATIVE | {"pool_type": "avg"}, {}),
        (NATIVE | {"pool_type": "avg", "no_ln_pre": True, "final_ln_after_pool": True}, {}),
        (of_timm("plain", timm_pool=""), {}),  # As BiomedCLIP.
        (of_timm("plain"), {}),
        (of_timm("eva02", timm_pool="token", timm_proj=None), {}),
        (of_timm("convnext", timm_pool=""), {}),
    ],
)
def test_open_clips_projection_of_our_features_is_its_embedding(tmp_path, tower, more):
    visual, ours = save_clip(tmp_path, tower, **more), features(tmp_path)
    if "timm_model_name" not in tower:
        projected = ours @ visual.proj
    else:
        projected = visual.head(visual.trunk.get_classifier()(ours))
    assert_close(projected, visual(normalised(images(), **COLOURS)), **CLOSE)


def test_clips_resnet_gives_the_mean_of_what_its_attention_pools(tmp_path):
    visual = save_clip(tmp_path, {"layers": [1, 1, 1, 2], "width": 4})
    visual.attnpool = torch.nn.Identity()
    expected = visual(normalised(images(64), **COLOURS)).mean((2, 3))
    assert_close(features(tmp_path, 64), expected, **CLOSE)


def test_a_tower_that_pools_by_attention_is_refused(tmp_path):
    save_clip(tmp_path, NATIVE | {"attentional_pool": True, "attn_pooler_queries": 2})
    with pytest.raises(InputError, match=r"has attentional_pool.*Set backbone\.name"):
        load(tmp_path)


@pytest.mark.parametrize("family", ["dinov3", "beit", "hybrid", "resnet"])
def test_volumes_are_refused_where_patches_cannot_be_made_of_them(tmp_path, family):
    save(tmp_path, family)
    with pytest.raises(InputError, match=r"volumes.*facebook/dinov2-small"):
        load(tmp_path).shape_for(is_volume=True)
