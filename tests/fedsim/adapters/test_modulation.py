"""DCRM-ViT's modulation, attention bias and attention maps, against the formulas written out."""

import pytest
import torch
from torch.nn.functional import layer_norm
from torch.testing import assert_close

from fedsim.adapters.expert import expert_deltas, mixer, new_expert
from fedsim.adapters.modulation import drop_paths, modulate, new_modulation
from fedsim.backbone.blocks import BlockDelta
from tests.fedsim.teaching import everything, make_cases, make_method

WEIGHTS = torch.tensor([[1.0, 0.0], [0.3, 0.7], [0.0, 1.0]])
UNSTEERED = [BlockDelta()] * 2


@pytest.fixture
def frozen(backbone):
    return everything(make_cases(backbone, 1, [0, 1, 2]))


def fresh(backbone, **values):
    settings = make_method(backbone, "dcrm-vit", **values).settings
    return new_modulation(backbone.shape, settings, 2, torch.Generator().manual_seed(0))


def shaken(tensors, seed=1):
    generator = torch.Generator().manual_seed(seed)
    return {k: v + 0.1 * torch.randn(v.shape, generator=generator) for k, v in tensors.items()}


def by_hand(backbone, parameters, tokens, embedding, p):
    """One image through the top: its feature, and the last block's attention."""

    def offset(name):
        return p[0] * parameters[f"domain.{name}"][0] + p[1] * parameters[f"domain.{name}"][1]

    hidden = parameters["synthesiser.down"] @ layer_norm(embedding, embedding.shape)
    hidden = (
        hidden + parameters["synthesiser.shift"] + p @ parameters["synthesiser.domains"]
    ).relu()
    core = parameters["synthesiser.up"] @ hidden / len(hidden) ** 0.5
    encoder, decoder, rescale = (
        parameters[f"base.{name}"] + offset(name) for name in ("encoder", "decoder", "rescale")
    )
    for b, block in enumerate(backbone.vit.blocks[-2:]):
        x = block.norm1(tokens)
        q, k, v = block.attn.qkv(x).chunk(3, dim=1)
        dq, dv = (
            2
            * (x @ rescale[b, side, :-1] + rescale[b, side, -1]).sigmoid()
            * ((x @ encoder[b, side]).relu() @ (torch.eye(16) + core[b, side]) @ decoder[b, side])
            for side in (0, 1)
        )
        q, k, v = (each.view(-1, 2, 12).transpose(0, 1) for each in (q + dq, k, v + dv))
        attention = (q @ k.mT / 12**0.5 + offset("bias")[b]).softmax(-1)
        tokens = tokens + block.attn.proj((attention @ v).transpose(0, 1).flatten(1))
        tokens = tokens + block.mlp(block.norm2(tokens))
    return backbone.vit.norm(tokens)[0], attention


def test_at_initialisation_the_modulated_model_equals_the_frozen_one(backbone, frozen):
    deltas, distance = modulate(fresh(backbone), frozen, WEIGHTS, 2)
    assert_close(backbone.top(frozen.tokens, deltas), frozen.final[:, :24])
    assert distance == 0


def test_a_batch_equals_a_loop_over_its_images(backbone, frozen):
    parameters = shaken(fresh(backbone))
    deltas = modulate(parameters, frozen, WEIGHTS, 2).deltas
    features, looks = backbone.top(frozen.tokens, deltas), backbone.attention(frozen.tokens, deltas)
    assert not torch.allclose(features, frozen.final[:, :24], atol=0.05)
    for i in range(3):
        feature, attention = by_hand(
            backbone, parameters, frozen.tokens[i, 0], frozen.final[i], WEIGHTS[i]
        )
        assert_close(features[i], feature)
        from_class_token = attention.mean(0)[0, 1:]
        assert_close(looks[i], from_class_token / from_class_token.sum())


def test_the_pull_is_the_squared_distance_from_the_base(backbone, frozen):
    parameters = fresh(backbone)
    parameters["base.decoder"] += 9
    parameters["domain.decoder"][1, 0, 0, 0, 0] = 2
    parameters["domain.bias"][0, 1, 2, 3] = 3
    expected = (0 + (0.7 * 2) ** 2 + 2**2 + 9 + 0.3 * 9 + 0) / 3
    assert float(modulate(parameters, frozen, WEIGHTS, 2).distance) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("switch", "gone"),
    [
        ("modulation.enabled", ("encoder", "decoder", "rescale", "synthesiser")),
        ("modulation.rescale", ("rescale",)),
        ("synthesiser.enabled", ("synthesiser",)),
        ("attention_bias.enabled", ("bias",)),
    ],
)
def test_a_part_that_is_off_is_as_if_it_were_zero(backbone, frozen, switch, gone):
    whole = shaken(fresh(backbone))
    without = {name: whole[name] for name in fresh(backbone, **{switch: False})}
    assert without.keys() == {name for name in whole if not set(name.split(".")) & set(gone)}
    zeroed = {name: tensor * (name in without) for name, tensor in whole.items()}
    ours, expected = (modulate(each, frozen, WEIGHTS, 2).deltas for each in (without, zeroed))
    assert_close(backbone.top(frozen.tokens, ours), backbone.top(frozen.tokens, expected))


def test_drop_path_skips_whole_blocks_and_scales_the_rest(backbone, frozen):
    many = frozen.select([0] * 2000)
    deltas = drop_paths(UNSTEERED, many, 0.2, torch.Generator().manual_seed(0))
    keep = torch.stack([delta.keep for delta in deltas])
    assert keep.unique().tolist() == [0, 1.25]
    assert float(keep.mean()) == pytest.approx(1, abs=0.03)
    last_skipped = [BlockDelta(), BlockDelta(keep=torch.zeros(3))]
    expected = backbone.vit.norm(backbone.vit.blocks[-2](frozen.tokens[:, 0]))[:, 0]
    assert_close(backbone.top(frozen.tokens, last_skipped), expected)


def test_in_routed_the_synthesiser_and_the_bias_belong_to_one_site(backbone, frozen):
    on = {"synthesiser.enabled": True, "attention_bias.enabled": True}
    settings = make_method(backbone, **on).settings
    start = new_expert(backbone.shape, settings, torch.Generator().manual_seed(0))

    def alone(expert):
        return backbone.top(frozen.tokens, expert_deltas(expert, settings.adapter, frozen))

    assert_close(alone(start), frozen.final[:, :24])
    experts = [shaken(start, seed) for seed in (1, 2)]
    mixed = backbone.top(frozen.tokens, mixer(experts, settings.adapter)(frozen, WEIGHTS))
    assert_close(mixed[0], alone(experts[0])[0])
    assert_close(mixed[2], alone(experts[1])[2])
    for part in ("bias", "synthesiser.up"):
        assert not torch.allclose(alone(experts[0] | {part: start[part]}), alone(experts[0]))
