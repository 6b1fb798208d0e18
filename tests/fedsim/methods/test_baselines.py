"""What sets each baseline apart. test_methods.py has the contract that all of them keep."""

import pytest
import torch
from sklearn.linear_model import Ridge
from torch.testing import assert_close

from fedsim.methods.base import Model
from fedsim.tensors import section, to_bytes
from tests.fedsim.teaching import everything, make_method, predict, scope_of, teach


def test_finetune_carries_one_model_on_and_leaves_absent_classes_alone(backbone):
    taught = teach(backbone, make_method(backbone, "finetune"))
    first, second = (part.tensors for part in taught.parts)
    assert torch.equal(taught.sent[3]["adapter.A"], first["adapter.A"])
    assert not torch.equal(second["adapter.A"], first["adapter.A"])
    changed = (second["readout.rows"][:2] != first["readout.rows"]).any(1)
    assert changed.tolist() == [False, True]


def test_fedavg_sends_the_mean_and_fedprox_stays_nearer_to_it(backbone):
    average = teach(backbone, make_method(backbone, "fedavg"))
    for name, tensor in average.sent[1].items():
        assert_close(tensor, (average.replies[0][name] + average.replies[1][name]) / 2)
    free, held = (
        teach(backbone, make_method(backbone, "fedprox", **{"proximal.mu": mu})) for mu in (0, 100)
    )
    assert_close(free.parts[0].tensors, average.parts[0].tensors)
    assert held.replies[0]["adapter.A"].norm() < 0.8 * free.replies[0]["adapter.A"].norm()


def test_ranpac_is_ridge_regression_on_the_joined_cases_under_the_first_sites_adapter(backbone):
    method = make_method(backbone, "ranpac", **{"train.balance_classes": False})
    taught, row = teach(backbone, method), {"ridge": 0.1, "temperature": 1.0}
    assert taught.parts[0].tensors["adapter.A"].any()
    assert not section("adapter", taught.parts[1].tensors)
    deltas, projection = method.deltas(taught.parts[0].tensors), taught.sent[0]["projection"]
    tokens = torch.cat([everything(cases).tokens for cases in taught.data])
    hidden = (backbone.top(tokens, deltas) @ projection).relu().double()
    targets = torch.eye(3)[torch.cat([taught.data[0].labels, taught.data[1].labels + 1])]
    ridge = Ridge(alpha=0.1 * float(hidden.square().sum(0).mean()), fit_intercept=False)
    expected = torch.tensor(ridge.fit(hidden, targets).predict(hidden[:9])).softmax(1).float()
    found = predict(backbone, method, taught.parts, [row], everything(taught.data[0]))
    assert_close(found.probabilities[0], expected, atol=1e-3, rtol=0)


def test_a_local_model_owes_nothing_to_another_site(backbone):
    method = make_method(backbone, "local")
    taught, grid = teach(backbone, method), method.candidates()[:1]
    assert to_bytes(taught.sent[3]) == to_bytes(taught.sent[0])
    tensors, frozen = method.assemble(taught.parts, grid), everything(taught.data[0])
    first, second, elsewhere = (
        method.predictor(backbone, Model(scope_of(2), tensors, site))(frozen).probabilities[0]
        for site in ("first", "second", "third")
    )
    alone = predict(backbone, make_method(backbone), taught.parts[:1], grid, frozen)
    assert_close(first[:, :2], alone.probabilities[0])
    assert float(first[:, 2].sum() + second[:, 0].sum()) == pytest.approx(0)
    assert_close(elsewhere, (first + second) / 2)
