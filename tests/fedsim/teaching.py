"""Drive a method by hand through two sites, as the server would."""

from dataclasses import replace
from types import SimpleNamespace

import torch
from torch.nn.functional import pad

from fedsim.backbone.cases import Cases, joined
from fedsim.methods.base import Contribution, Model, Returns, Turn, pooled_turn
from fedsim.methods.baselines.staged import Past
from fedsim.methods.registry import build_method
from fedsim.methods.resolving import acting, resolve_settings
from fedsim.protocol import Scope
from fedsim.tensors import check_tensors, from_bytes, section, to_bytes
from fedsim.training.loop import Lesson
from fedsim.training.optimiser import Batch
from server.transport.averaging import average
from tests.helpers import SIDE

SITES = {"first": ["a", "b"], "second": ["b", "c"]}


def scope_of(sites):
    names = list(SITES)[:sites]
    return Scope(sites=names, groups=names, classes=list("abc"[: sites + 1]))


def first_turn(number):
    return Turn("first", 1, number, SITES["first"], [6, 3], 9, scope_of(1))


def make_cases(backbone, seed, labels, task="classification"):
    labels = torch.tensor(labels, dtype=torch.long)
    images = torch.rand(len(labels), 3, SIDE, SIDE, generator=torch.Generator().manual_seed(seed))
    frozen = backbone.encode(images * 0.7 + 0.1 * (labels + seed).view(-1, 1, 1, 1))
    if task == "segmentation":
        masks = (3 * images[:, 0]).long()
        return Cases(torch.zeros_like(labels), frozen.select, masks.__getitem__)
    if task == "multilabel":
        return Cases(torch.stack([1 - labels, labels], dim=1), frozen.select)
    return Cases(labels, frozen.select)


def everything(cases):
    return cases.load(list(range(len(cases))))


def make_method(backbone, name="routed", **values):
    base = {"method": name, "train.epochs": 3, "train.batch_size": 4, "train.learning_rate": 0.02}
    accepted = acting(base | values)
    base = {key: value for key, value in base.items() if key in accepted}
    return build_method(resolve_settings(base | values), backbone.shape)


def make_lesson(backbone, method, cases):
    """The first site's first round, without validation cases."""
    sent, train = method.send(first_turn(1), [], {}), method.settings.train
    none = cases.subset(torch.arange(0))
    return Lesson(backbone, cases, none, sent, {}, train, [(0, 1)], False, torch.Generator())


def through_bytes(tensors):
    return from_bytes(to_bytes(tensors))


def teach(backbone, method, held_out=(0, 1)):
    """Two sites, the second with a new class. Everything passes through bytes, as in a run."""
    task, labels = method.settings.task, [0] * 6 + [1] * 3
    data = {site: make_cases(backbone, n, labels, task) for n, site in enumerate(SITES, 1)}
    validation = make_cases(backbone, 9, [0, 1], task).subset(torch.tensor(held_out).long())
    joint = method.settings.schedule == "joint"
    if method.pools:
        return _teach_pooled(backbone, method, list(data.values()), validation)
    parts, sent, replies, states = [], [], [], {site: {} for site in SITES}
    for stage, sites in enumerate([list(SITES)] if joint else [[site] for site in SITES], start=1):
        returned, scope = {}, scope_of(len(parts) + len(sites))
        for number in range(1, method.rounds + 1):
            turns = [Turn(site, stage, number, SITES[site], [6, 3], 9, scope) for site in sites]
            sent.append(through_bytes(method.send(turns[0], parts, returned)))
            for turn in turns:
                inputs = data[turn.site], validation, sent[-1], states[turn.site]
                reply, _, state = method.train(turn, backbone, *inputs)
                reply, states[turn.site] = through_bytes(reply), through_bytes(state)
                check_tensors(reply, method.reply_shapes(turn))
                method.check_reply(reply)
                replies.append(reply)
            returns = Returns(turns, replies[-len(turns) :], average)
            returned = through_bytes(method.merge(returns, parts, returned))
        parts += [Contribution(site, site, SITES[site], [6, 3], 9, returned) for site in sites]
    return SimpleNamespace(parts=parts, sent=sent, replies=replies, data=list(data.values()))


def _teach_pooled(backbone, method, data, validation):
    labels = [data[0].labels, data[1].labels + 1]
    if method.settings.task == "multilabel":  # Each site leaves the other's own finding unknown.
        labels = [
            pad(own.labels, ends, value=-1)
            for own, ends in zip(data, [(0, 1), (1, 0)], strict=True)
        ]
        validation = replace(validation, labels=pad(validation.labels, (0, 1), value=-1))
    cases = joined([replace(own, labels=each) for own, each in zip(data, labels, strict=True)])
    returned, state = {}, {}
    for number in range(1, method.rounds + 1):
        turn = pooled_turn([Turn(s, 1, number, SITES[s], [6, 3], 9, scope_of(2)) for s in SITES])
        sent = method.send(turn, [], returned)
        returned, _, state = method.train(turn, backbone, cases, validation, sent, state)
        check_tensors(returned, method.reply_shapes(turn))
        method.check_reply(returned)
    part = Contribution(turn.site, turn.site, turn.classes, turn.counts, turn.cases, returned)
    return SimpleNamespace(parts=[part], data=data)


def past_of(part):
    """A `Staged` method's model after this contribution."""
    return Past.of(section("model", part.tensors))


def slopes_at(backbone, method, stage, cases=range(9), edit=lambda sent: None):
    """A `Staged` method's gradients in the first step of a stage."""
    taught, site = teach(backbone, method), list(SITES)[stage - 1]
    sent, data = taught.sent[(stage - 1) * method.rounds], taught.data[stage - 1]
    edit(sent)
    turn = Turn(site, stage, 1, SITES[site], [6, 3], 9, scope_of(stage))
    own = {name: t.requires_grad_() for name, t in sent.items() if not name.startswith("past.")}
    past, lesson = Past.of(section("past", sent)), make_lesson(backbone, method, data)
    batch = Batch(data.load([*cases]), data.labels[[*cases]], 0.0)
    method.objective(turn, lesson, own, past).losses(own, batch)["loss"].backward()
    slopes = {name: tensor.grad for name, tensor in own.items()}
    found = {"frozen": batch.inputs, "labels": batch.targets, "slopes": slopes}
    return SimpleNamespace(taught=taught, own=own, past=past, **found)


def predict(backbone, method, parts, grid, frozen):
    model = Model(
        scope_of(2 if method.pools else len(parts)), through_bytes(method.assemble(parts, grid))
    )
    with torch.no_grad():
        return method.predictor(backbone, model)(frozen)
