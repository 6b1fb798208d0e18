"""The one training loop, on objectives small enough to follow by hand."""

import math
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from fedsim.methods.dk_ddil.loss import AdapterLoss
from fedsim.settings.sections import TrainSettings
from fedsim.training.loop import Lesson, Objective, fit
from fedsim.training.optimiser import Batch, Optimiser
from tests.fedsim.teaching import first_turn, make_cases, make_method, through_bytes

SETTINGS = TrainSettings(batch_size=4, learning_rate=0.1, weight_decay=0.5, clip_norm=0.7)
THIRDS = [(0, 1 / 3), (1 / 3, 2 / 3), (2 / 3, 1)]


def start():
    return {"weight": torch.tensor([1.0, -2.0]), "rows": torch.tensor([3.0])}


def squares(parameters, _batch=None):
    return {"loss": (parameters["weight"] * parameters["rows"] - 1).square().sum()}


@pytest.fixture
def run(backbone):
    """Each pass is one batch."""
    cases = make_cases(backbone, 0, [0, 1, 0, 1])

    def run(objective, passes, state=None, held_out=4):
        validation, state = cases.subset(torch.arange(held_out)), through_bytes(state or {})
        last = passes[-1] == THIRDS[-1]
        lesson = Lesson(
            backbone, cases, validation, {}, state, SETTINGS, passes, last, torch.Generator()
        )
        return fit(objective, lesson)

    return run


def test_a_best_checkpoint_from_a_stored_state_is_dropped_where_nothing_validates(run):
    parameters = start()
    state = run(Objective(parameters, squares, lambda _: 0.0), THIRDS[:1]).state
    reply = run(Objective(parameters, squares), THIRDS[1:], state).reply
    assert_close(reply, parameters)
    assert not torch.equal(reply["weight"], state["best.weight"])


def test_rounds_through_the_disk_are_torchs_own_adamw_under_a_cosine(run):
    theirs = {name: tensor.requires_grad_() for name, tensor in start().items()}
    groups = [{"params": [theirs["weight"]]}, {"params": [theirs["rows"]], "weight_decay": 0}]
    adam = torch.optim.AdamW(groups, lr=2 * 0.1, weight_decay=0.5)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(adam, 3)
    ours, state = start(), {}
    for span in THIRDS:
        adam.zero_grad()
        (loss := squares(theirs)["loss"]).backward()
        torch.nn.utils.clip_grad_norm_(theirs.values(), 0.7)
        adam.step()
        schedule.step()
        ours, figures, state = run(Objective(ours, squares, rate_factor=2), [span], state)
        assert_close(ours, theirs)
        assert figures == pytest.approx({"loss": loss.item()})


@pytest.mark.parametrize(
    ("losses", "held_out", "kept"), [([2, 1, 3], 4, 1), ([1, 2, 1], 4, 2), ([1, 2, 3], 0, 2)]
)
def test_the_best_checkpoint_outlasts_its_round(run, losses, held_out, kept):
    parameters, state, history = start(), {}, []
    for span, loss in zip(THIRDS, losses, strict=True):
        objective = Objective(parameters, squares, lambda _, loss=loss: loss, unsent=("rows",))
        reply, figures, state = run(objective, [span], state, held_out)
        history.append({"weight": parameters["weight"].detach().clone()})
        assert_close(reply, history[kept if span == THIRDS[-1] else -1])
        assert figures.get("validation_loss") == (loss if held_out else None)
    moments = [f"optimiser.{n}.{m}" for n in parameters for m in ("step", "exp_avg", "exp_avg_sq")]
    assert state.keys() == {"best.weight", "best_loss", *moments}  # As unfinished runs hold them.


@pytest.mark.parametrize(
    "spoilt",
    [
        {"losses": lambda parameters, _: {"loss": math.inf * parameters["rows"].sum()}},
        {"validation_loss": lambda _: math.nan},
    ],
)
def test_a_loss_that_is_not_finite_ends_the_round(run, spoilt):
    with pytest.raises(FloatingPointError, match="not finite"):
        run(replace(Objective(start(), squares), **spoilt), THIRDS)


def test_each_step_has_its_rate_its_ramp_and_a_clipped_gradient(backbone, monkeypatch):
    values = {"train.epochs": 2, "train.epochs_per_round": 2, "train.clip_norm": 0.01}
    method, cases = make_method(backbone, "dk-ddil", **values), make_cases(backbone, 0, [0, 1] * 4)
    ramps, rates, norms, losses = [], [], [], AdapterLoss._losses

    def record_ramp(self, parameters, batch):
        ramps.append(batch.progress)
        return losses(self, parameters, batch)

    def record_step(optimiser, rate, step=Optimiser.step):
        rates.append(rate)
        gradients = [each.grad.flatten() for each in optimiser._parameters.values()]
        norms.append(float(torch.cat(gradients).norm()))
        step(optimiser, rate)

    monkeypatch.setattr(AdapterLoss, "_losses", record_ramp)
    monkeypatch.setattr(Optimiser, "step", record_step)
    method.train(first_turn(1), backbone, cases, cases, method.send(first_turn(1), [], {}), {})
    assert ramps == [0, 0.25, 0.5, 0.75]
    assert rates == pytest.approx([0.02, 0.01707107, 0.01, 0.00292893])
    assert norms == pytest.approx([0.01] * 4, rel=1e-3)


def test_a_batch_that_does_not_fit_is_taken_in_parts_and_gives_the_same_step(run, caplog):
    def trained(most):
        def losses(parameters, batch):
            if len(batch.targets) > most:
                raise torch.OutOfMemoryError("CUDA out of memory")
            answers = batch.inputs.final[:, :2] @ parameters["weight"] * parameters["rows"]
            return {"loss": (answers - batch.targets).square().mean()}

        return run(Objective(start(), losses), THIRDS)

    whole, in_parts = trained(4), trained(1)
    assert_close(in_parts.state, whole.state)
    assert_close(in_parts.reply, whole.reply)
    assert in_parts.figures == pytest.approx(whole.figures)
    assert [record.args for record in caplog.records] == [(4, 2), (2, 1)]
    with pytest.raises(MemoryError):
        trained(0)


def test_with_a_momentum_the_optimiser_is_torchs_sgd_across_rounds():
    ours = {"adapter.w": torch.ones(3), "readout.w": torch.ones(3)}
    theirs = [torch.ones(3, requires_grad=True) for _ in ours]
    groups = [{"params": [w], "lr": rate} for w, rate in zip(theirs, (0.1, 0.01), strict=True)]
    reference, state = torch.optim.SGD(groups, momentum=0.9, weight_decay=0.05), {}

    def loss(first, second):
        return (torch.arange(3) * first * second.square()).sum()

    for _ in range(3):
        optimiser = Optimiser(ours, state, 0.05, momentum=0.9, rate_factors={"readout": 0.1})
        batches = [Batch(None, torch.zeros(1), 0.0)]
        optimiser.descend(lambda own, _: {"loss": loss(*own.values())}, batches, lambda _: 0.1)
        state = optimiser.state()
        reference.zero_grad()
        loss(*theirs).backward()
        reference.step()
    torch.testing.assert_close([*ours.values()], theirs)
