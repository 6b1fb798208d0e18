"""What defines each baseline that learns tokens."""

import pytest
import torch
from torch.nn.functional import cosine_similarity
from torch.testing import assert_close

from fedsim.adapters.modulation import ModulatedSettings, new_modulation
from fedsim.methods.registry import build_method
from fedsim.methods.resolving import resolve_settings
from fedsim.protocol import BackboneShape
from tests.fedsim.teaching import everything, make_method, past_of, slopes_at, teach


def test_l2p_trains_only_the_prompts_and_keys_that_an_image_chose(backbone):
    method = make_method(backbone, "l2p", **{"l2p.chosen": 2})
    step = slopes_at(backbone, method, stage=1, cases=[0])
    query = step.frozen.final[:, : backbone.shape.width]
    nearest = cosine_similarity(query, step.own["adapter.keys"]).argsort()[-2:].sort().values
    for name in ("adapter.prompts", "adapter.keys"):
        assert step.slopes[name].flatten(1).any(1).nonzero()[:, 0].tolist() == nearest.tolist()


def test_dualprompt_changes_the_shared_prefix_but_no_earlier_expert(backbone):
    taught = teach(backbone, make_method(backbone, "dualprompt"))
    first, second = map(past_of, taught.parts)
    assert not torch.equal(first.shared["adapter.shared"], second.shared["adapter.shared"])
    assert_close(second.stages[0], first.stages[0], atol=0, rtol=0)
    assert torch.equal(taught.sent[3]["adapter.shared"], first.shared["adapter.shared"])
    assert torch.equal(taught.sent[3]["adapter.expert"], first.stages[0]["adapter.expert"])
    assert not torch.equal(taught.sent[3]["adapter.key"], first.stages[0]["adapter.key"])


def test_dualprompt_answers_under_the_expert_with_the_nearest_key(backbone):
    method = make_method(backbone, "dualprompt")
    taught = teach(backbone, method)
    past, frozen = past_of(taught.parts[1]), everything(taught.data[0]).select([0, 8])
    for stage, query in zip(past.stages, frozen.final.flip(0), strict=True):
        stage["adapter.key"] = query[None, : backbone.shape.width]
    _, deltas = method.scorer(backbone, past)(frozen)
    assert_close(deltas[1].prefix, torch.cat(past.each("adapter.expert")[::-1]))


def test_coda_starts_orthonormal_and_the_task_alone_trains_its_new_keys_and_masks(backbone):
    method = make_method(backbone, "coda-prompt", **{"coda.components": 3})
    step = slopes_at(backbone, method, stage=2)
    for name in ("adapter.prompts", "adapter.keys", "adapter.masks"):
        new, old = step.own[name].detach(), step.past.stages[0][name]
        assert_close(new @ new.mT, torch.eye(3).expand(2, 3, 3), atol=1e-5, rtol=0)
        assert (new @ old.mT).abs().max() < 1e-5
        assert step.slopes[name].flatten(0, 1).any(1).all()
    assert_close(past_of(step.taught.parts[1]).stages[0], step.past.stages[0], atol=0, rtol=0)

    own, query = step.past.stages[0], step.frozen.final[0, : backbone.shape.width]
    weights = cosine_similarity(query * own["adapter.masks"][1], own["adapter.keys"][1])
    prefix = method.steered([own], step.frozen)[1].prefix[0].flatten()
    assert_close(prefix, weights @ own["adapter.prompts"][1])


@pytest.mark.parametrize(("width", "top", "side"), [(384, 4, 12), (768, 12, 14)])
def test_domain_tokens_are_as_many_numbers_as_dcrm_vit(width, top, side):
    shape = BackboneShape(
        width=width, depth=12, top_blocks=top, grid=(side,) * 2, tokens=side**2 + 1
    )
    ours = build_method(resolve_settings({"method": "domain-tokens"}), shape).new_adapter()
    theirs = new_modulation(shape, ModulatedSettings(), 2, torch.Generator())
    counts = [sum(tensor.numel() for tensor in each.values()) for each in (ours, theirs)]
    assert counts[0] == pytest.approx(counts[1], rel=0.02)


def test_a_wider_lora_of_domain_tokens_has_a_smaller_scale(backbone):
    def gain(rank):
        method = make_method(backbone, "domain-tokens", **{"lora.rank": rank})
        ones = {name: torch.ones_like(own) for name, own in method.untrained("ab").items()}
        return float(method.deltas(ones)[0].proj(torch.ones(1, 1, 24)).mean())

    assert gain(64) == pytest.approx(gain(8))


@pytest.mark.parametrize("schedule", ["listed", "joint"])
def test_domain_tokens_are_learnt_and_reach_every_image(backbone, schedule):
    method = make_method(backbone, "domain-tokens", schedule=schedule)
    taught = teach(backbone, method)
    tokens = taught.parts[-1].tensors["adapter.tokens"]
    assert not torch.equal(tokens, taught.sent[0]["adapter.tokens"])
    assert method.deltas(taught.parts[-1].tensors)[0].prompts is tokens
