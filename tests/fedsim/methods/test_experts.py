"""What defines each baseline that trains small adapters."""

from dataclasses import replace

import pytest
import torch
from torch.nn.functional import cosine_similarity, linear
from torch.testing import assert_close

from fedsim.methods.baselines.experts.ease import completed
from fedsim.methods.baselines.staged import MEANS, Past
from fedsim.statistics.prototypes import cosine
from tests.fedsim.teaching import (
    everything,
    first_turn,
    make_cases,
    make_method,
    past_of,
    predict,
    slopes_at,
    teach,
)

PLAIN = [{"temperature": 1.0}]


def test_untrained_adaptformer_is_the_frozen_backbone(backbone):
    method, frozen = (
        make_method(backbone, "adaptformer"),
        everything(make_cases(backbone, 0, [0, 1])),
    )
    own = method.begin(first_turn(1), Past({}, []))
    assert_close(method.adapted(backbone, own, frozen), frozen.final[:, :24], atol=1e-5, rtol=0)


def test_adaptformers_branch_stands_beside_the_mlp(backbone):
    method = make_method(backbone, "adaptformer", **{"train.learning_rate": 1.0})
    taught = teach(backbone, method)
    own, frozen = past_of(taught.parts[1]).shared, everything(taught.data[0])
    x = frozen.tokens[:, 0]
    for n, block in enumerate(backbone.vit.blocks[-2:]):
        x = x + block.attn(block.norm1(x))
        hidden = linear(x, own["adapter.down"][n], own["adapter.down_bias"][n]).relu()
        branch = linear(hidden, own["adapter.up"][n], own["adapter.up_bias"][n])
        assert branch.abs().max() > 1e-4
        x = x + block.mlp(block.norm2(x)) + 0.1 * branch
    assert_close(
        method.adapted(backbone, own, frozen), backbone.vit.norm(x)[:, 0], atol=2e-6, rtol=1e-5
    )


def test_adaptformer_carries_one_row_for_each_class(backbone):
    taught = teach(backbone, make_method(backbone, "adaptformer"))
    (first,), (second,) = (past_of(part).each("readout.head") for part in taught.parts)
    assert torch.equal(taught.sent[3]["readout.head"][0], first[1])
    assert (len(second), torch.equal(second[0], first[0])) == (3, True)


def test_aper_that_has_learnt_nothing_answers_by_the_nearest_frozen_prototype(backbone):
    method = make_method(backbone, "aper", **{"train.learning_rate": 1e-12})
    taught, new = teach(backbone, method), everything(make_cases(backbone, 1, [0, 1, 2, 3]))
    features = [everything(cases).final[:, :24] for cases in taught.data]
    means = torch.stack([part.mean(0) for each in features for part in each.split([6, 3])])
    a, first_b, second_b, c = cosine(new.final[:, :24], means).T
    expected = (16 * torch.stack([a, first_b.maximum(second_b), c], dim=1)).softmax(1)
    found = predict(backbone, method, taught.parts, PLAIN, new).probabilities[0]
    assert_close(found, expected, atol=1e-4, rtol=0)


def test_in_aper_only_the_first_site_trains(backbone):
    taught = teach(backbone, make_method(backbone, "aper"))
    first, second = (past_of(part).shared for part in taught.parts)
    assert first["adapter.up"].any()
    assert_close(second, first, atol=0, rtol=0)
    assert taught.replies[1].keys() == {MEANS}


def test_each_of_eases_estimates_is_a_convex_mix_of_measured_prototypes():
    draws = torch.Generator().manual_seed(0)
    measured = [torch.randn(2, stage, 9, generator=draws) for stage in (1, 2, 3)]
    whole = completed(measured)
    for i, j in [(0, 1), (0, 2), (1, 2)]:
        later = torch.cat([each[:, j] for each in measured[j:]])
        mix = torch.linalg.lstsq(later.T, whole[i][:, j].T).solution.T
        assert_close(mix @ later, whole[i][:, j])
        assert_close(mix.sum(1), torch.ones(2))
        alike = cosine(measured[i][:, i], torch.cat([each[:, i] for each in measured[j:]]))
        assert_close(mix.log() - mix.log()[:, :1], alike - alike[:, :1], atol=1e-4, rtol=0)
    assert all(torch.equal(whole[i][:, : i + 1], own) for i, own in enumerate(measured))


def test_ease_scores_an_output_under_its_own_adapter_and_a_little_under_the_others(backbone):
    method = make_method(backbone, "ease", **{"train.learning_rate": 2.0})
    taught = teach(backbone, method)
    past, frozen = past_of(taught.parts[1]), everything(taught.data[1])
    old, own = (method.adapted(backbone, stage, frozen) for stage in past.stages)
    expected = sum(
        weight * cosine_similarity(f, f[6:].mean(0)) for weight, f in ((0.1, old), (1, own))
    )
    assert_close(method.scorer(backbone, past)(frozen)[0][:, 3], 16 * expected)
    assert not taught.sent[3]["adapter.up"].any()


def test_at_rate_0_each_step_of_mos_takes_a_tenth_off_the_distance_to_the_earlier_mean(backbone):
    method = make_method(backbone, "mos", **{"train.learning_rate": 1e-12, "mos.refit_epochs": 1})
    taught = teach(backbone, method)
    sent, turn = taught.sent[3], replace(first_turn(1), stage=2)
    away = sent | {"adapter.up": sent["adapter.up"] + 1}
    reply = method.train(turn, backbone, taught.data[1], taught.data[1], away, {}).reply
    assert_close(reply["adapter.up"], sent["adapter.up"] + 0.9**3)


@pytest.mark.parametrize("diagonal", [False, True])
def test_mos_refits_all_outputs_from_spreads_that_only_the_server_has(backbone, diagonal):
    method = make_method(backbone, "mos", **{"mos.diagonal": diagonal})
    taught = teach(backbone, method)
    past = past_of(taught.parts[1])
    features = method.adapted(backbone, past.stages[0], everything(taught.data[0]))[:6]
    root, covariance = method._root(past.stages[0]["head.covariances"][0]), features.T.cov()
    covariance = covariance.diag().diag() if diagonal else covariance
    assert_close(root.T @ root, covariance + 1e-4 * torch.eye(24))
    head, means = torch.cat(past.each("readout.head")), torch.cat(past.each(MEANS))[:, 24:]
    before = torch.cat([part.tensors["readout.head"] for part in taught.parts])
    right = [linear(means, h[:, :-1], h[:, -1]).softmax(1).diag().mean() for h in (before, head)]
    assert right[1] > right[0] + 0.1
    given = [*taught.sent, method.assemble(taught.parts, PLAIN)]
    assert [name for tensors in given for name in tensors if "covariances" in name] == []


def test_cl_lora_goes_on_with_the_shared_up_alone(backbone):
    taught = teach(backbone, make_method(backbone, "cl-lora"))
    first, second = map(past_of, taught.parts)
    same = {name: torch.equal(own, second.shared[name]) for name, own in first.shared.items()}
    assert same == {"adapter.shared.down": True, "adapter.shared.up": False}
    assert_close(second.stages[0], first.stages[0], atol=0, rtol=0)
    down = taught.sent[3]["adapter.down"]
    assert_close(down @ down.mT, torch.eye(8).expand(1, 2, 8, 8), atol=1e-5, rtol=0)


def test_cl_lora_distils_into_each_row_of_the_shared_up_by_its_earlier_norm(backbone):
    def away(sent):
        sent["past.shared.adapter.shared.up"][:, :, 0] = 0
        sent["adapter.shared.up"] += 0.3

    free, held = (
        slopes_at(
            backbone, make_method(backbone, "cl-lora", **{"cl_lora.distillation": w}), 2, edit=away
        )
        for w in (0.0, 500.0)
    )
    added = (held.slopes["adapter.shared.up"] - free.slopes["adapter.shared.up"])[0, 1].abs().sum(1)
    assert added[0] < 1e-6 < added[1:].min()
