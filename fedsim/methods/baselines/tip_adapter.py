"""Tip-Adapter (Zhang et al., 2022): nothing is trained, and a few cases of each class are kept.

    logits = 100 f W + alpha * exp(-beta (1 - f K')) V

K holds the kept cases' unit features and V their labels. The first term is CLIP's zero-shot answer
for the class names, and is there only with `zero_shot.model`. Ours: K is in the backbone's space,
and as each site adds its shots, a class's votes are scaled to count as `shots` cases.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import product

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from fedsim.backbone import Backbone, Cases, Clip, Frozen
from fedsim.methods.base import (
    Candidate,
    Contribution,
    Method,
    Model,
    Prediction,
    Predictor,
    Turn,
    grid_tensors,
    label_space,
    places_of,
)
from fedsim.settings.sections import Idle, Section, Settings, ZeroShotSettings, idle_if
from fedsim.statistics.alignment import align
from fedsim.statistics.prototypes import check_prototypes, cosine
from fedsim.tensors import Shapes, Tensors, moved, section
from fedsim.training.loop import RoundResult

_KEYS, _CLIP_SCALE = "cases.keys", 100.0


class CacheSettings(Section):
    shots: int = Field(16, ge=1)
    prompt: str = Field("a photo of {}", pattern=r"\{\}")


class TipSettings(Settings):
    tip: CacheSettings = CacheSettings()


class TipAdapter(Method[TipSettings]):
    settings_type, inherits, rounds = TipSettings, "nothing", 1

    @classmethod
    def idle_settings(cls, settings: TipSettings) -> Idle:
        untrained = ("backbone.top_blocks", "train.*")
        idle = dict.fromkeys(untrained, "the method 'tip-adapter' trains nothing")
        return idle | idle_if(
            not settings.zero_shot.model, "zero_shot.model is not set", "tip.prompt"
        )

    def train(
        self,
        turn: Turn,
        backbone: Backbone,
        cases: Cases,
        validation: Cases,
        received: Tensors,
        state: Tensors,
    ) -> RoundResult:
        order = torch.randperm(len(cases), generator=self.generator(turn.site, "shots"))
        each = enumerate(self._shots(turn.counts))
        chosen = torch.cat([order[cases.labels[order] == label][:shots] for label, shots in each])
        keys = normalize(cases.load(chosen.tolist()).final[:, : self.shape.width])
        return RoundResult({_KEYS: keys.cpu()}, {}, {})

    def reply_shapes(self, turn: Turn) -> Shapes:
        return {_KEYS: (sum(self._shots(turn.counts)), self.shape.width)}

    def check_reply(self, reply: Tensors) -> None:
        check_prototypes(reply[_KEYS])

    def candidates(self) -> list[Candidate]:
        """The paper's first alpha and beta, and its ranges."""
        grid = product((1.17, 0.1, 0.5, 3.0), (1.0, 3.0, 5.5, 7.0), (1.0, 0.25, 4.0))
        return [dict(zip(("alpha", "beta", "temperature"), row, strict=True)) for row in grid]

    def assemble(self, contributions: Sequence[Contribution], grid: Sequence[Candidate]) -> Tensors:
        classes, tip = label_space(contributions), self.settings.tip
        labels = [
            places_of(part.classes, classes).repeat_interleave(
                torch.tensor(self._shots(part.counts))
            )
            for part in contributions
        ]
        members = one_hot(torch.cat(labels), len(classes))
        keys = torch.cat([part.tensors[_KEYS] for part in contributions])
        tensors = grid_tensors(grid) | {"keys": keys, "votes": tip.shots * members / members.sum(0)}
        if self.settings.zero_shot.model:
            prompts = tuple(tip.prompt.replace("{}", name) for name in classes)
            tensors["texts"] = _embedded(self.settings.zero_shot, prompts)
        return tensors

    def predictor(self, backbone: Backbone, model: Model) -> Predictor:
        tensors = moved(model.tensors, backbone.device)
        grid = {name: each[:, None, None] for name, each in section("grid", tensors).items()}

        def predict(frozen: Frozen) -> Prediction:
            distances = 1 - cosine(frozen.final[:, : self.shape.width], tensors["keys"])
            logits = grid["alpha"] * ((-grid["beta"] * distances).exp() @ tensors["votes"])
            if "texts" in tensors:
                mapped = align(section("zero_shot", tensors), frozen.final)
                logits = logits + _CLIP_SCALE * cosine(mapped, tensors["texts"])
            return Prediction((logits / grid["temperature"]).softmax(-1))

        return predict

    def _shots(self, counts: Sequence[int]) -> list[int]:
        return [min(count, self.settings.tip.shots) for count in counts]


@lru_cache(maxsize=1)
@torch.no_grad()
def _embedded(settings: ZeroShotSettings, prompts: tuple[str, ...]) -> Tensor:
    """On the server, which in a simulation has the same files as the sites."""
    return Clip(settings, torch.device("cpu")).embed_texts(prompts)
