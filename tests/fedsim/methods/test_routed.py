"""The answers of `routed` with its default head, and of the ceilings beside it."""

from dataclasses import replace

import pytest
import torch
from torch.nn.functional import normalize
from torch.testing import assert_close

from fedsim.adapters.rank_masked import AdapterBank, adapter_deltas
from fedsim.backbone import BlockDelta, joined
from fedsim.errors import InputError
from fedsim.statistics.effects import effect_logits, log_priors, solve_effects
from fedsim.statistics.moments import measure
from fedsim.tensors import section
from tests.fedsim.teaching import everything, make_cases, make_method, predict, teach

ROW = {"trust": 20.0, "frozen_weight": 0.1, "adapted_weight": 0.04, "lean": 0.0}
CELLS = torch.tensor([0] * 6 + [1] * 3 + [4] * 6 + [5] * 3)
"""Of the cases that `teach` makes: site * 3 + class."""


def expected_answer(backbone, method, taught, frozen, sites, mix, adapters):
    def head(training, new, weights):
        (solution,) = solve_effects(measure(training, CELLS, 6), 2, [ROW["trust"]])
        return effect_logits(solution, new, weights)

    def block_one(each):
        return torch.cat([each.summaries[:, 0], each.style[:, 0, :24]], 1)

    settings, old = method.settings.adapter, everything(joined(taught.data))
    own = [
        backbone.top(everything(cases).tokens, adapter_deltas(adapter, settings))
        for cases, adapter in zip(taught.data, adapters, strict=True)
    ]
    features = backbone.top(frozen.tokens, AdapterBank(adapters, settings).mix(mix))
    shared = head(block_one(old), block_one(frozen), sites) + head(old.final, frozen.final, sites)
    adapted = head(normalize(torch.cat(own)), normalize(features), mix)
    priors = sites @ log_priors(CELLS.bincount().view(2, 3))
    return (ROW["frozen_weight"] * shared / 2 + ROW["adapted_weight"] * adapted + priors).softmax(1)


@pytest.mark.parametrize("lean", [0.0, 8.0])
def test_routed_answers_as_if_it_had_every_sites_features(backbone, lean):
    method = make_method(backbone, **{"head.blocks": [1], "router.kind": "uniform"})
    taught, frozen = teach(backbone, method), everything(make_cases(backbone, 1, [0, 1, 1, 2]))
    grid = [ROW | {"lean": lean}, ROW | {"trust": 200.0, "lean": 8.0 - lean}]
    probabilities, sites, *_ = predict(backbone, method, taught.parts, grid, frozen)
    mix = torch.tensor([[0.0, lean]]).softmax(1).expand(4, -1)
    adapters = [section("adapter", part.tensors) for part in taught.parts]
    expected = expected_answer(backbone, method, taught, frozen, sites, mix, adapters)
    assert_close(probabilities[0].log(), expected.log(), atol=5e-3, rtol=0)
    assert (probabilities[1].log() - expected.log()).abs().max() > 0.05


def test_no_lean_hands_an_image_to_a_site_that_the_router_rules_out(backbone):
    method = make_method(backbone)
    taught = teach(backbone, method)
    grid = [ROW, ROW | {"lean": 8.0}]
    (own, leant), sites, *_ = predict(
        backbone, method, taught.parts, grid, taught.data[0].load([0])
    )
    assert sites[0, 1] < 1e-8
    assert_close(own, leant, atol=1e-4, rtol=0)


def test_the_lean_is_towards_the_site_that_joined_last_and_needs_a_warm_start(backbone):
    method = make_method(backbone)
    first, second = teach(backbone, method).parts
    # The first site's return continues its own adapter, which has not learnt from the second's.
    returned = [replace(first, stage=3), replace(second, stage=2)]
    assert method.assemble(returned, [ROW])["lateness"].tolist() == [0, 1]
    cold = make_method(backbone, **{"fusion.warm_start": False})
    assert [{row["lean"] for row in m.candidates()} for m in (method, cold)] == [{0, 8}, {0}]


def test_pooled_has_one_adapter_under_a_head_that_knows_the_sites(backbone):
    method = make_method(backbone, "pooled", **{"head.blocks": [1], "router.kind": "uniform"})
    taught, frozen = teach(backbone, method), everything(make_cases(backbone, 1, [0, 1, 1, 2]))
    adapters, even = [section("adapter", taught.parts[0].tensors)] * 2, torch.full((4, 2), 0.5)
    expected = expected_answer(backbone, method, taught, frozen, even, even, adapters)
    probabilities = predict(backbone, method, taught.parts, [ROW], frozen).probabilities
    assert_close(probabilities[0], expected, atol=1e-3, rtol=0)


def test_pooled_full_trains_every_weight_of_its_blocks_and_leaves_the_backbone_alone(backbone):
    before = {name: tensor.clone() for name, tensor in backbone.state_dict().items()}
    method = make_method(backbone, "pooled-full")
    tensors = teach(backbone, method).parts[0].tensors
    assert_close(backbone.state_dict(), before, atol=0, rtol=0)
    assert section("adapter.1", tensors).keys() == backbone.vit.blocks[-1].state_dict().keys()
    assert all(change.any() for change in section("adapter", tensors).values())

    tokens, deltas = everything(make_cases(backbone, 1, [0, 1])).tokens, method.deltas(tensors)
    steered, plain = backbone.top(tokens, deltas), backbone.top(tokens, [BlockDelta()] * 2)
    for block, delta in zip(backbone.vit.blocks[-2:], deltas, strict=True):
        block.load_state_dict({k: v + delta.weights[k] for k, v in block.state_dict().items()})
    assert_close(steered, backbone.top(tokens, [BlockDelta()] * 2))
    assert not torch.allclose(steered, plain, atol=1e-4)


def test_a_change_that_does_not_fit_the_backbone_is_refused(backbone):
    delta = BlockDelta(weights={"mlp.fc1.weight": torch.zeros(48, 24)})
    with pytest.raises(InputError, match=r"mlp\.fc1\.weight has the shape \[96, 24\].*another"):
        backbone.top(everything(make_cases(backbone, 1, [0])).tokens, [delta] * 2)
