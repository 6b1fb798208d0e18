"""The contract that every method keeps, and each one's own way of predicting."""

import math
from dataclasses import replace

import pytest
import torch
from torch.nn.functional import cosine_similarity, normalize
from torch.testing import assert_close

from fedsim.adapters.rank_masked import AdapterBank, adapter_deltas
from fedsim.backbone import Frozen
from fedsim.backbone.cases import Cases
from fedsim.errors import InputError
from fedsim.methods.dk_ddil.loss import AdapterLoss
from fedsim.methods.registry import METHODS
from fedsim.statistics.discriminant import discriminant_logits, solve_discriminant
from fedsim.statistics.moments import measure
from fedsim.tensors import section, snapshot, to_bytes
from fedsim.training.optimiser import Batch
from tests.fedsim.teaching import (
    everything,
    first_turn,
    make_cases,
    make_lesson,
    make_method,
    predict,
    teach,
)
from tests.helpers import SIDE

every_method = pytest.mark.parametrize("name", METHODS)
adapted_methods = pytest.mark.parametrize("name", ["routed", "dk-ddil"])


@every_method
def test_training_leaves_the_backbone_bit_identical(backbone, name):
    before, images = snapshot(backbone.state_dict()), torch.rand(2, 3, SIDE, SIDE)
    output = backbone.encode(images).final
    teach(backbone, make_method(backbone, name))
    assert to_bytes(backbone.state_dict()) == to_bytes(before)
    assert torch.equal(backbone.encode(images).final, output)


@every_method
def test_the_chosen_candidate_predicts_as_it_did_in_the_grid(backbone, name):
    method = make_method(backbone, name)
    taught, grid = teach(backbone, method), method.candidates()
    frozen = everything(taught.data[0])
    probabilities, weights, *_ = predict(backbone, method, taught.parts, grid, frozen)
    assert probabilities.shape == (len(grid), 9, 3)
    assert_close(probabilities.sum(-1), torch.ones(len(grid), 9))
    assert weights is None or torch.allclose(weights.sum(-1), torch.ones(9))
    for index in (0, len(grid) // 2, len(grid) - 1):
        alone = predict(backbone, method, taught.parts, [grid[index]], frozen)
        assert_close(alone.probabilities[0], probabilities[index])
    # Nor does one patient's answer depend on the others in the batch.
    single = predict(backbone, method, taught.parts, grid, frozen.select([8])).probabilities
    assert_close(single, probabilities[:, 8:], atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("name", "values"), [*((name, {}) for name in METHODS), ("routed", {"router.kind": "learned"})]
)
def test_condensed_contributions_give_the_same_model(backbone, name, values):
    method = make_method(backbone, name, **values)
    parts, grid = teach(backbone, method).parts, method.candidates()[:1]
    whole = method.assemble(parts, grid)
    condensed = method.condense([*method.condense(parts[:1]), *parts[1:]])
    assert_close(method.assemble(condensed, grid), whole)
    assert_close(method.assemble(parts, grid), whole, atol=0, rtol=0)


def test_routed_holds_the_scatter_matrices_only_once(backbone):
    method = make_method(backbone)
    first, _ = method.condense(teach(backbone, method).parts)
    assert [t.numel() for name, t in first.tensors.items() if "scatter" in name] == [1] * 5


@adapted_methods
def test_a_later_site_leaves_earlier_adapters_and_prototypes_alone(backbone, name):
    method = make_method(backbone, name)
    parts, grid = teach(backbone, method).parts, method.candidates()[:1]
    before, after = (section("site.0", method.assemble(parts[:n], grid)) for n in (1, 2))
    assert to_bytes(before) == to_bytes(after)
    assert method.assemble(parts, grid)["site.1.labels"].tolist() == [1, 2]


def test_the_server_fuses_between_rounds_and_sends_the_memory(backbone):
    taught = teach(backbone, make_method(backbone, "dk-ddil"))
    first = taught.parts[0].tensors
    assert torch.equal(taught.sent[1]["adapter.B"], taught.replies[0]["adapter.B"])
    for sent, own, alpha in [
        (3, taught.sent[0], 0.1),
        (4, taught.replies[3], 0.3),
        (5, taught.replies[4], 0.7),
    ]:
        expected = alpha * own["adapter.B"] + (1 - alpha) * first["adapter.B"]
        assert_close(taught.sent[sent]["adapter.B"], expected)
        assert torch.equal(taught.sent[sent]["adapter.A"], own["adapter.A"])
    assert torch.equal(taught.sent[3]["memory.prototypes"], first["prototypes"])
    assert taught.sent[3]["memory.labels"].tolist() == [-1, 0]


def test_in_routed_a_site_starts_from_the_adapter_of_the_site_before(backbone):
    taught = teach(backbone, make_method(backbone))
    assert_close(*(section("adapter", each) for each in (taught.sent[3], taught.parts[0].tensors)))


def test_a_head_block_beyond_the_backbone_is_refused(backbone):
    with pytest.raises(InputError, match=r"head\.blocks names block 13.*Lower it"):
        make_method(backbone, **{"head.blocks": [1, 13]})


def test_dk_ddil_answers_with_the_nearest_prototype_of_any_site(backbone):
    method = make_method(backbone, "dk-ddil")
    taught = teach(backbone, method)
    frozen = everything(make_cases(backbone, 1, [0, 1, 2, 3]))
    probabilities, weights, *_ = predict(
        backbone, method, taught.parts, [{"temperature": 1.0}], frozen
    )
    for image in range(4):
        found = []
        for site, part in enumerate(taught.parts):
            deltas = adapter_deltas(section("adapter", part.tensors), method.settings.adapter)
            feature = backbone.top(frozen.tokens, deltas)[image]
            for label, prototype in zip(part.classes, part.tensors["prototypes"], strict=True):
                found.append((float(cosine_similarity(feature, prototype, dim=0)), site, label))
        _, site, label = max(found)
        assert (weights[image].argmax(), "abc"[probabilities[0, image].argmax()]) == (site, label)


def test_a_head_of_version_1_is_that_of_the_pooled_cases_blended_with_the_prototypes(backbone):
    values = {"router.block": 2, "router.shrinkage": 0.5, "head.blocks": [1], "head.version": 1}
    method = make_method(backbone, **values)
    taught = teach(backbone, method)
    frozen = everything(make_cases(backbone, 1, [0, 1, 1, 2]))
    row = {"temperature": 2.0, "blend": 0.3, "shrinkage": 0.6, "head_temperature": 50.0}
    probabilities, weights, *_ = predict(backbone, method, taught.parts, [row], frozen)

    pooled = Frozen(*map(torch.cat, zip(*map(everything, taught.data), strict=True)))
    router = solve_discriminant(measure(pooled.style[:, 1], torch.arange(18) // 9, 2), 0.5)
    close = {"atol": 1e-3, "rtol": 0}
    assert_close(weights, discriminant_logits(router, frozen.style[:, 1]).softmax(1), **close)
    labels = torch.cat([taught.data[0].labels, taught.data[1].labels + 1])
    adapters = [section("adapter", part.tensors) for part in taught.parts]
    settings = method.settings.adapter
    features = backbone.top(frozen.tokens, AdapterBank(adapters, settings).mix(weights))
    own = [
        backbone.top(everything(cases).tokens, adapter_deltas(adapter, settings))
        for cases, adapter in zip(taught.data, adapters, strict=True)
    ]
    unadapted = [torch.cat([f.final, f.style[:, 0, :24]], 1) for f in (pooled, frozen)]
    logits = sum(
        discriminant_logits(solve_discriminant(measure(training, labels, 3), 0.6), new)
        for training, new in (unadapted, (normalize(torch.cat(own)), normalize(features)))
    )
    expected = 0.3 * (logits / 2 / 50).softmax(1)
    for site, part in enumerate(taught.parts):
        cosines = cosine_similarity(features[:, None], part.tensors["prototypes"][None], dim=2)
        expected[:, site : site + 2] += 0.7 * weights[:, site, None] * (8 * cosines).softmax(1)
    assert_close(probabilities[0], expected, **close)


@pytest.mark.parametrize(("balance", "weight"), [(True, 2.0), (False, 1.0)])
def test_the_objective_is_the_sum_of_its_terms(backbone, monkeypatch, balance, weight):
    method = make_method(backbone, "dk-ddil", **{"train.balance_classes": balance})
    cases = make_cases(backbone, 0, [0, 0, 0, 1])
    loss = AdapterLoss(method.settings, make_lesson(backbone, method, cases), (1, 2))
    objective, prototypes = loss.objective(), loss.state()["prototypes"]
    monkeypatch.setattr(backbone, "top", lambda *_: prototypes[:1])
    batch = Batch(cases.load([0]), torch.tensor([1]), 0.5)
    terms = {k: v.item() for k, v in objective.losses(objective.parameters, batch).items()}
    between = float(cosine_similarity(*prototypes, dim=0))
    entropy = -math.log(math.exp(16 * between) / (math.exp(16) + math.exp(16 * between)))
    assert terms["cross_entropy"] == pytest.approx(weight * entropy, rel=1e-4)
    contrast = (1 - between) + 0.5 * (math.log(math.e + math.exp(between)) - between)
    assert terms["loss"] == pytest.approx(weight * entropy + terms["sparsity"] + contrast, rel=1e-4)


def test_rounds_lose_nothing_of_the_optimisers_state(backbone):
    """Three rounds through the disk equal one round of three epochs, but for the shuffling."""
    whole = {"train.batch_size": 9, "fusion.enabled": False, "train.learning_rate": 0.002}
    whole["train.patch_share"] = 1.0
    apart = teach(backbone, make_method(backbone, **whole))
    together = teach(backbone, make_method(backbone, **whole, **{"train.epochs_per_round": 3}))
    for name in ("adapter.B", "adapter.scores", "prototypes"):
        assert_close(
            apart.parts[0].tensors[name], together.parts[0].tensors[name], atol=2e-4, rtol=0
        )


def test_under_dcl_features_that_draw_together_do_not_raise_the_validation_loss(
    backbone, monkeypatch
):
    method, cases = make_method(backbone, "dk-ddil"), make_cases(backbone, 0, [0, 1] * 3)
    lesson = make_lesson(backbone, method, cases)

    def loss_at(gap):
        features = torch.eye(24)[0] + gap * torch.eye(24)[1 + cases.labels]
        state = {"prototypes": normalize(features[:2]), "classifier": features[:2]}
        monkeypatch.setattr(backbone, "top", lambda *_: features)
        loss = AdapterLoss(method.settings, replace(lesson, state=state), (1, 2))
        return loss.objective().validation_loss(cases)

    assert max(loss_at(0.5), loss_at(0.05)) < 0.01


def test_the_best_checkpoint_on_validation_cases_is_sent_with_its_prototypes(backbone):
    method, cases = make_method(backbone), make_cases(backbone, 0, [0, 1] * 6)
    # Training learns the opposite of these labels, so that validation gets worse as it goes.
    validation = Cases(1 - cases.labels, cases.load)
    reply, state, history = {}, {}, []
    for number in (1, 2, 3):
        turn = first_turn(number)
        sent = method.send(turn, [], reply)
        reply, figures, state = method.train(turn, backbone, cases, validation, sent, state)
        history.append((figures["validation_loss"], section("adapter", reply)))
    best = min(history, key=lambda entry: entry[0])
    assert best is not history[-1]
    assert to_bytes(section("adapter", reply)) == to_bytes(best[1])
    features = backbone.top(
        everything(cases).tokens, adapter_deltas(best[1], method.settings.adapter)
    )
    unit = features / features.norm(dim=1, keepdim=True)
    assert_close(reply["prototypes"], torch.stack([unit[0::2].mean(0), unit[1::2].mean(0)]))
