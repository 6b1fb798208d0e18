"""Elastic weight consolidation (Kirkpatrick et al., 2017), on `finetune`'s model.

    L = CE + weight / 2 * sum_i F_i (w_i - w_i as received)^2

F is the sum over the earlier stages of the diagonal Fisher information: the mean squared gradient
of a case's log probability, for a class drawn from the model's answer. One anchor serves for all
stages (Huszar, 2018), so the cost does not grow with them.
"""

from collections.abc import Sequence
from functools import partial

import torch
from pydantic import Field
from torch import Tensor

from fedsim.backbone import Frozen, upload
from fedsim.methods.base import Contribution, Returns, Turn, newest
from fedsim.methods.baselines.lora import Finetune, LoraSettings
from fedsim.methods.baselines.single import model_in
from fedsim.methods.trained import grown
from fedsim.settings.sections import Section
from fedsim.tensors import Shapes, Tensors, moved, prefixed, section, snapshot
from fedsim.training.loop import Lesson, RoundResult
from fedsim.training.optimiser import gradients

_FISHER = "gradient"
_MOST_CASES = 128


class ConsolidationSettings(Section):
    weight: float = Field(400.0, ge=0)


class EwcSettings(LoraSettings):
    ewc: ConsolidationSettings = ConsolidationSettings()


class Ewc(Finetune[EwcSettings]):
    settings_type = EwcSettings

    def send(self, turn: Turn, earlier: Sequence[Contribution], returned: Tensors) -> Tensors:
        own = super().send(turn, earlier, returned)
        if not earlier:
            return own
        anchor = prefixed("earlier.model", super().send(turn, earlier, {}))
        return own | anchor | prefixed("earlier.fisher", self._so_far(turn, earlier))

    def penalties(self, trained: Tensors, received: Tensors) -> Tensors:
        anchor, fisher = section("earlier.model", received), section("earlier.fisher", received)
        if not anchor:
            return {}
        terms = [(fisher[k] * (trained[k] - anchor[k]).square()).sum() for k in sorted(anchor)]
        return {"consolidation": self.settings.ewc.weight / 2 * torch.stack(terms).sum()}

    def teach(self, turn: Turn, lesson: Lesson) -> RoundResult:
        result = super().teach(turn, lesson)
        if self.is_last(turn):
            result.reply.update(prefixed(_FISHER, self.fisher(turn, lesson, result.reply)))
        return result

    def fisher(self, turn: Turn, lesson: Lesson, model: Tensors) -> Tensors:
        backbone, draws = lesson.backbone, lesson.generator
        model = {k: v.requires_grad_() for k, v in moved(snapshot(model), backbone.device).items()}
        total = {name: torch.zeros_like(tensor) for name, tensor in model.items()}
        chosen = torch.randperm(len(lesson.cases), generator=draws)[:_MOST_CASES].tolist()

        def log_probability(frozen: Frozen) -> Tensor:
            logs = self._logits(backbone, model, frozen, turn.places).log_softmax(1)
            waits = upload(torch.empty(logs.shape).exponential_(generator=draws), logs.device)
            return logs.gather(1, (logs - waits.log()).argmax(1, keepdim=True)).sum()

        for index in chosen:
            slopes = gradients(partial(log_probability, lesson.cases.load([index])), model)
            for own, slope in zip(total.values(), slopes, strict=True):
                own.addcmul_(slope, slope, value=1 / len(chosen))
        return snapshot(total)

    def reply_shapes(self, turn: Turn) -> Shapes:
        shapes = super().reply_shapes(turn)
        fisher = {f"{_FISHER}.{name}": shape for name, shape in shapes.items()}
        return shapes | fisher if self.is_last(turn) else shapes

    def check_reply(self, reply: Tensors) -> None:
        super().check_reply(model_in(reply))
        if any(squares.min() < 0 for squares in section(_FISHER, reply).values()):
            raise ValueError("its squared gradients are negative")

    def merge(
        self, returns: Returns, earlier: Sequence[Contribution], returned: Tensors
    ) -> Tensors:
        reply, before = returns.replies[0], self._so_far(returns.turns[0], earlier)
        summed = {name: own + before[name] for name, own in section(_FISHER, reply).items()}
        return reply | prefixed(_FISHER, summed)

    def _so_far(self, turn: Turn, earlier: Sequence[Contribution]) -> Tensors:
        zeros = {k: torch.zeros_like(v) for k, v in self.untrained(turn.scope.classes).items()}
        fisher = section(_FISHER, newest(earlier).tensors) if earlier else {}
        return grown(fisher, zeros)
