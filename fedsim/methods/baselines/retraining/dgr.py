"""Gradient reweighting (He, 2024): the whole backbone learns from new and stored images.

    L = CE(logits + log(each output's share of the cases)) + old / new outputs * KD(old outputs)

G_c sums the norms of the gradients that CE has given row c of the head. That gradient is scaled by
min(G) / G_c, among old and new outputs apart; and then by min(1, r) if old and by
min(1, r exp(-old / all)) if new, with r = mean new G / mean old G. KD's gradient on the head is
scaled to the norm of the result.

An image is stored as the trunk's tokens. The store is divided evenly among the stages, and within
one among its classes, which herding fills.
"""

import math
from dataclasses import replace
from functools import partial
from itertools import zip_longest

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize, one_hot, pad

from fedsim.backbone import Backbone, Cases, Frozen, joined, upload
from fedsim.errors import InputError
from fedsim.methods.base import Turn
from fedsim.methods.baselines.full import changed_weights, no_changes
from fedsim.methods.baselines.parts import KD_HEAT, distilled, features_of, linear_logits
from fedsim.methods.baselines.staged import MOMENTUM, NO_SCALE, OneRound, Past, Scorer, recipe
from fedsim.protocol import MAX_MESSAGE_BYTES, BackboneShape
from fedsim.settings.sections import Idle, Section, Settings
from fedsim.tensors import Shapes, Tensors, prefixed
from fedsim.training.loop import Lesson, Objective
from fedsim.training.optimiser import Batch

_TOKENS, _LABELS = "cases.tokens", "cases.labels"


class StoreSettings(Section):
    stored: int = Field(2000, ge=1)


class DgrSettings(Settings):
    dgr: StoreSettings = StoreSettings()


class Dgr(OneRound[DgrSettings]):
    settings_type, handed_on, for_training = DgrSettings, ("adapter.",), ("cases.",)
    recipe = recipe(0.001, 128, 20) | {"backbone.top_blocks": "all"}

    def __init__(self, settings: DgrSettings, shape: BackboneShape) -> None:
        super().__init__(settings, shape)
        sequences = shape.grid[0] if shape.tokens < math.prod(shape.grid) else 1
        self._one = (sequences, shape.tokens, shape.width)
        weights = 13 * shape.top_blocks * shape.width**2  # A message holds them twice.
        most = max(MAX_MESSAGE_BYTES // 4 - 2 * weights, 0) // math.prod(self._one)
        if settings.dgr.stored > most:
            raise InputError(
                f"With this backbone, only {most} of dgr's stored images fit in a message. "
                "Lower dgr.stored, image.size or backbone.top_blocks."
            )

    @classmethod
    def idle_settings(cls, settings: DgrSettings) -> Idle:
        evened = {"train.balance_classes": "'dgr' evens out the classes in its own way"}
        return super().idle_settings(settings) | NO_SCALE | evened

    def begin(self, turn: Turn, past: Past) -> Tensors:
        """The head has all outputs so far, and then zeros up to the most that there could be."""
        head = torch.cat([*past.each("readout.head"), self.linear_head(turn)["readout.head"]])
        spare = turn.stage * len(turn.scope.classes) - len(head)
        adapter = prefixed("adapter", no_changes(self.shape))
        return adapter | {"readout.head": pad(head, (0, 0, 0, spare))}

    def widened(self, lesson: Lesson, past: Past) -> Lesson:
        """Labels become outputs."""
        parts, first = [], 0
        for stage in past.stages:
            load = partial(_stored, stage[_TOKENS])
            parts.append(Cases(first + stage[_LABELS].long().cpu(), load))
            first += len(stage["classes"])
        own = Cases(first + lesson.cases.labels, lambda rows: _bare(lesson.cases.load(rows).tokens))
        return replace(lesson, cases=joined([*parts, own]))

    def objective(self, turn: Turn, lesson: Lesson, own: Tensors, past: Past) -> Objective:
        backbone, counts = lesson.backbone, lesson.cases.labels.bincount()
        log_shares = upload((counts.clamp(min=1) / counts.sum()).log(), backbone.device)
        old, every = len(counts) - len(turn.classes), len(counts)
        teacher, sums = own["readout.head"][:old].clone(), torch.zeros_like(log_shares)

        def losses(own: Tensors, batch: Batch[Frozen]) -> Tensors:
            tokens, head = batch.inputs.tokens, own["readout.head"][:every]
            features = backbone.top(tokens, changed_weights(own))
            logits = linear_logits(features, head.detach())
            loss = cross_entropy(logits + log_shares, batch.targets)
            with torch.no_grad():
                inputs = pad(features, (0, 1), value=1.0) / len(features)
                errors = (logits + log_shares).softmax(1) - one_hot(batch.targets, every)
                slope = errors.T @ inputs
                slope = slope * row_weights(sums.add_(slope.norm(dim=1)), old)[:, None]
                if old:
                    earlier = backbone.top(tokens, changed_weights(past.shared))
                    before = linear_logits(earlier, teacher)
                    now, then = ((z / KD_HEAT).softmax(1) for z in (logits[:, :old], before))
                    held = pad((now - then).T @ inputs, (0, 0, 0, every - old))
                    slope = slope + held * slope.norm() / held.norm().clamp(min=1e-4)
            if old:
                loss = loss + old / (every - old) * distilled(logits[:, :old], before)
            return {"loss": loss + (slope * (head - head.detach())).sum()}

        return Objective(own, losses, momentum=MOMENTUM)

    def concluded(self, turn: Turn, lesson: Lesson, own: Tensors, past: Past) -> Tensors:
        cases, deltas, quota = lesson.cases, changed_weights(own), self._quota(turn.stage)
        features = features_of(cases, lambda f: lesson.backbone.top(f.tokens, deltas)).cpu()
        members = [(cases.labels == label).nonzero()[:, 0] for label in range(len(turn.classes))]
        orders = (rows[herded(normalize(features[rows]), quota)].tolist() for rows in members)
        chosen = [row for rank in zip_longest(*orders) for row in rank if row is not None][:quota]
        return {_TOKENS: cases.load(chosen).tokens, _LABELS: cases.labels[chosen].float()}

    def reply_shapes(self, turn: Turn) -> Shapes:
        kept = min(turn.cases, self._quota(turn.stage))
        return super().reply_shapes(turn) | {_TOKENS: (kept, *self._one), _LABELS: (kept,)}

    def extended(self, past: Past, reply: Tensors) -> Past:
        shared, stages = super().extended(past, reply)
        sizes, quota = [len(stage["classes"]) for stage in stages], self._quota(len(stages))
        heads = reply["readout.head"][: sum(sizes)].split(sizes)
        trimmed = ({name: own[name][:quota] for name in (_TOKENS, _LABELS)} for own in stages)
        each = zip(stages, trimmed, heads, strict=True)
        return Past(shared, [own | cases | {"readout.head": head} for own, cases, head in each])

    def scorer(self, backbone: Backbone, past: Past) -> Scorer:
        deltas, head = changed_weights(past.shared), torch.cat(past.each("readout.head"))
        return lambda frozen: (linear_logits(backbone.top(frozen.tokens, deltas), head), deltas)

    def _quota(self, stages: int) -> int:
        return max(1, self.settings.dgr.stored // stages)


def row_weights(sums: Tensor, old: int) -> Tensor:
    """From G, whose first rows are the `old` outputs'."""
    before, new = sums.clamp(min=1e-12).split([old, len(sums) - old])
    if not old:
        return torch.div(new.min(), new)
    ratio = new.mean() / before.mean()
    damped = ratio * math.exp(-old / len(sums))
    return torch.cat(
        [before.min() / before * ratio.clamp(max=1), new.min() / new * damped.clamp(max=1)]
    )


def herded(features: Tensor, count: int) -> Tensor:
    """Rows in such an order that the mean of the first few stays near the mean of all."""
    centred, order = features - features.mean(0), list[int]()
    total, costs = torch.zeros_like(centred[0]), centred.square().sum(1)
    for _ in range(min(count, len(features))):
        order.append(row := int((costs + 2 * centred @ total).argmin()))
        total, costs[row] = total + centred[row], math.inf
    return torch.tensor(order)


def _stored(tokens: Tensor, rows: list[int]) -> Frozen:
    return _bare(torch.stack([tokens[row] for row in rows]))


def _bare(tokens: Tensor) -> Frozen:
    return Frozen(tokens, *[tokens.new_empty(len(tokens), 0)] * (len(Frozen._fields) - 1))
