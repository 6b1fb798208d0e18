"""Bi-level training: the inner loop at the sites, and the outer step at the server."""

import pytest
import torch
from torch.testing import assert_close

from fedsim.methods.dcrm_vit.meta import LOG_RATE, MetaSettings, outer_gradients, outer_step
from fedsim.tensors import section
from tests.fedsim.teaching import make_method, teach


def toy_loss(phi, omega, target):
    return ((phi * omega).sin() - target).square().sum()


def test_three_outer_updates_match_autograd_through_the_inner_step():
    settings = MetaSettings(outer_rate=0.05, log_rate_step=0.2)
    ours = {
        "phi": torch.tensor([0.5, -1.0]),
        "omega": torch.tensor([2.0, 0.3]),
        LOG_RATE: torch.tensor([-2.0]),
    }
    theirs = {name: tensor.clone().requires_grad_() for name, tensor in ours.items()}
    phi, omega, log_rate = theirs.values()
    adam = torch.optim.Adam([{"params": [phi, omega]}, {"params": [log_rate], "lr": 0.2}], lr=0.05)
    moments = {}
    for _ in range(3):
        [step] = torch.autograd.grad(toy_loss(phi, omega, 0.2), phi)
        adapted = phi - log_rate.exp() * step
        adam.zero_grad()
        (toy_loss(adapted, omega, 0.7) + toy_loss(adapted, omega, -0.1)).backward()
        adam.step()

        inner = (ours["phi"] - ours[LOG_RATE].exp() * step).requires_grad_()
        outer = ours["omega"].clone().requires_grad_()
        losses = (toy_loss(inner, outer, target) for target in (0.7, -0.1))
        gradients = outer_gradients(losses, ours, {"phi": inner}, {"omega": outer})
        assert_close(gradients, {name: tensor.grad for name, tensor in theirs.items()})
        ours, moments = outer_step(ours, gradients, moments, settings, decay=1.0)
        assert_close(ours, {name: tensor.detach() for name, tensor in theirs.items()})


def dcrm(backbone, **values):
    values = {"schedule": "joint", "meta.rounds_per_epoch": 1} | values
    return teach(backbone, make_method(backbone, "dcrm-vit", **values))


def test_the_server_steps_from_the_sites_mean_along_their_mean_gradient(backbone):
    taught = dcrm(backbone)
    first, second = taught.replies[:2]
    mean = {name: (first[name] + second[name]) / 2 for name in first}
    gradient = mean["gradient.base.decoder"]
    adams_first_step = 1e-3 * gradient / (gradient.abs() + 1e-8)
    assert_close(taught.sent[1]["base.decoder"], mean["adapted.base.decoder"] - adams_first_step)
    assert float(taught.sent[1][LOG_RATE].abs()) == pytest.approx(0.03, rel=1e-3)


@pytest.mark.parametrize("meta", [True, False])
def test_with_meta_learning_only_the_server_changes_the_synthesiser(backbone, meta):
    taught = dcrm(backbone, **{"meta.enabled": meta})
    model, reply = section("model", taught.parts[-1].tensors), taught.replies[-1]
    assert model["synthesiser.up"].any()
    assert ("gradient.synthesiser.up" in reply) == meta
    assert ("adapted.synthesiser.up" in reply) != meta
    assert bool(model[LOG_RATE]) == meta


@pytest.mark.parametrize(("schedule", "trained"), [("joint", True), ("listed", False)])
def test_the_gate_channel_trains_only_where_all_sites_give_gradients(backbone, schedule, trained):
    model = section("model", dcrm(backbone, schedule=schedule).parts[-1].tensors)
    assert bool(model["router.network.classifier"][:, -16:].any()) == trained
