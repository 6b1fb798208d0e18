"""What defines each baseline that retrains one model, or keeps cases."""

from itertools import permutations

import pytest
import torch
from scipy.optimize import linear_sum_assignment
from torch.nn.functional import cosine_similarity, normalize
from torch.testing import assert_close

from fedsim.backbone import Clip
from fedsim.methods.base import Model
from fedsim.methods.baselines.retraining.dgr import herded, row_weights
from fedsim.methods.baselines.retraining.duct import sinkhorn
from fedsim.methods.baselines.single import model_in
from fedsim.methods.baselines.staged import MEANS, Past
from fedsim.tensors import section
from tests.fedsim.teaching import (
    everything,
    first_turn,
    make_cases,
    make_lesson,
    make_method,
    past_of,
    predict,
    scope_of,
    slopes_at,
    teach,
)

UNSURE = {"train.logit_scale": 2.0, "train.patch_share": 1.0, "train.epochs": 8}
"""So that the second site has something left to learn."""


def last_models(backbone, name, weight):
    method = make_method(backbone, name, **UNSURE, **{f"{name}.weight": weight})
    taught = teach(backbone, method, held_out=())
    return method, taught, [model_in(part.tensors) for part in taught.parts]


@pytest.mark.parametrize("name", ["lwf", "ewc"])
def test_without_its_penalty_it_is_finetune(backbone, name):
    plain = (
        teach(backbone, make_method(backbone, "finetune", **UNSURE), held_out=()).parts[1].tensors
    )
    assert_close(last_models(backbone, name, 0.0)[2][1], plain, atol=1e-4, rtol=0)


def test_lwf_keeps_the_earlier_classes_answers_on_the_new_sites_images(backbone):
    def drift(weight):
        method, taught, models = last_models(backbone, "lwf", weight)
        frozen, old = everything(taught.data[1]), torch.tensor([0, 1])
        before, after = (method._logits(backbone, m, frozen, old).softmax(1) for m in models)
        return (after - before).abs().mean()

    assert drift(100.0) < drift(0.0) / 2


def test_ewc_holds_the_weights_that_mattered(backbone):
    def moved(weight):
        _, taught, (before, after) = last_models(backbone, "ewc", weight)
        fisher = section("gradient", taught.parts[0].tensors)
        return sum(
            (own * (after[k][: len(own)] - before[k]).square()).sum() for k, own in fisher.items()
        )

    assert moved(1e8) < moved(0.0) / 5


def test_ewcs_fisher_information_is_the_expected_squared_gradient_and_adds_up(backbone):
    method, taught, (model, _) = last_models(backbone, "ewc", 1.0)
    model["readout.rows"] = model["readout.rows"].mean(0) + 0.02 * model["readout.rows"]  # A toss.
    one = taught.data[0].subset(torch.zeros(100, dtype=torch.long))
    found = method.fisher(first_turn(1), make_lesson(backbone, method, one), model)["readout.rows"]
    rows = model["readout.rows"].requires_grad_()
    logs = method._logits(backbone, model, one.load([0]), None).log_softmax(1)[0]
    each = (log.exp() * torch.autograd.grad(log, rows, retain_graph=True)[0] ** 2 for log in logs)
    assert_close(found, sum(each).detach(), rtol=0.1, atol=0)
    sent = [reply["gradient.adapter.A"] for reply in taught.replies[7::8]]
    assert_close(taught.parts[1].tensors["gradient.adapter.A"], sum(sent))
    assert not section("gradient", method.assemble(taught.parts, method.candidates()))


def test_ducts_merged_weights_do_not_depend_on_the_order(backbone):
    method = make_method(backbone, "duct", **{"train.learning_rate": 1.0})
    taught = teach(backbone, method)
    replies = [reply | {"classes": torch.arange(2)} for reply in taught.replies[2::3]]
    name = "adapter.0.mlp.fc1.weight"
    assert not taught.sent[3][name].any()
    expected = 0.25 * sum(reply["prototypes.similarity"] * reply[name] for reply in replies)
    assert expected.abs().max() > 1e-4
    for first, second in permutations(replies):
        past = method.extended(method.extended(Past({}, []), first), second)
        assert_close(past.shared[f"merged.{name}"], expected, atol=1e-8, rtol=1e-5)
    plan = sinkhorn(torch.cdist(first[MEANS], second[MEANS])).T
    rows = 0.75 * first["readout.weight"] + 0.25 * plan.T @ second["readout.weight"]
    assert_close(past.stages[0]["readout.weight"], rows, atol=1e-3, rtol=0)


def test_sinkhorns_plan_has_uniform_marginals_and_follows_the_cheapest_matching():
    costs = 30 * torch.rand(4, 4, generator=torch.Generator().manual_seed(0))
    assert sinkhorn(costs).argmax(1).tolist() == linear_sum_assignment(costs)[1].tolist()
    plan = sinkhorn(costs[:3])
    assert_close(plan.sum(0), torch.full([4], 1 / 4))
    assert_close(plan.sum(1), torch.full([3], 1 / 3), atol=1e-3, rtol=0)


def test_dgr_weighs_each_row_at_most_1_and_the_least_trained_most():
    sums = torch.tensor([4.0, 2.0, 1.0, 8.0])
    assert row_weights(sums, 0).tolist() == [0.25, 0.5, 1, 0.125]
    damped = 1.5 * torch.e**-0.5
    assert_close(row_weights(sums, 2), torch.tensor([0.5, 1, damped, damped / 8]))


def test_dgrs_head_takes_the_reweighted_gradient(backbone):
    method = make_method(backbone, "dgr")
    step = slopes_at(backbone, method, stage=1)
    head = step.own["readout.head"].detach().requires_grad_()
    logits = step.frozen.final[:, :24] @ head[:, :-1].T + head[:, -1] + torch.tensor([6, 3]).log()
    (plain,) = torch.autograd.grad(torch.nn.functional.cross_entropy(logits, step.labels), head)
    norms = plain.norm(dim=1, keepdim=True)
    assert_close(step.slopes["readout.head"], plain * norms.min() / norms, atol=1e-5, rtol=1e-4)


def test_dgr_passes_images_on_within_its_store_and_its_model_has_none(backbone):
    method = make_method(backbone, "dgr", **{"dgr.stored": 4})
    taught = teach(backbone, method)
    passed, own = taught.sent[1]["past.stage.0.cases.tokens"], everything(taught.data[0]).tokens
    sources = (passed[:, None] == own).flatten(2).all(2).nonzero()[:, 1]
    assert taught.data[0].labels[sources].tolist() == [0, 1, 0, 1]
    first, second = map(past_of, taught.parts)
    assert [len(each) for each in second.each("cases.tokens")] == [2, 2]
    assert not torch.equal(first.stages[0]["readout.head"], second.stages[0]["readout.head"])
    assert not any("cases" in name for name in method.assemble(taught.parts, method.candidates()))


def test_herding_keeps_the_mean():
    assert herded(torch.tensor([[-9.0], [1], [10], [-2]]), 3).tolist() == [1, 3, 2]


def test_tip_adapter_votes_with_the_cases_that_it_keeps(backbone):
    method = make_method(backbone, "tip-adapter", **{"tip.shots": 4})
    taught, frozen = teach(backbone, method), everything(make_cases(backbone, 1, [1]))
    keys = torch.cat([part.tensors["cases.keys"] for part in taught.parts])
    assert (
        torch.cdist(keys[:4], normalize(everything(taught.data[0]).final[:6, :24])).amin(1).max()
        < 1e-3
    )
    votes = (-3 * (1 - cosine_similarity(frozen.final[:, :24], keys))).exp().split([4, 7, 3])
    expected = torch.stack([2 * 4 * each.mean() for each in votes]).softmax(0)
    grid = [{"alpha": 2.0, "beta": 3.0, "temperature": 1.0}]
    assert_close(
        predict(backbone, method, taught.parts, grid, frozen).probabilities[0, 0], expected
    )


def test_tip_adapter_with_alpha_0_is_zero_shot_clip(backbone, tiny_clip):
    method = make_method(backbone, "tip-adapter", **{"zero_shot.model": str(tiny_clip)})
    taught, frozen = teach(backbone, method), everything(make_cases(backbone, 1, [1]))
    clip = Clip(method.settings.zero_shot, torch.device("cpu"))
    embedding = clip.embed_images(frozen.pixels)
    tensors = method.assemble(taught.parts, [{"alpha": 0.0, "beta": 1.0, "temperature": 1.0}])
    tensors |= {"zero_shot.weight": torch.zeros(8, 48), "zero_shot.bias": embedding[0]}
    found = method.predictor(backbone, Model(scope_of(2), tensors))(frozen).probabilities[0]
    texts = clip.embed_texts([f"a photo of {name}" for name in "abc"])
    assert_close(found, (100 * embedding @ texts.T).softmax(1), atol=1e-4, rtol=0)
