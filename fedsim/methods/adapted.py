"""What `routed` and `dk-ddil` share: each site trains an adapter and leaves its prototypes."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from fedsim.fingerprints import derive_seed
from fedsim.learning.cases import Cases
from fedsim.learning.fusion import fuse, fusion_alpha
from fedsim.learning.prototypes import Memory
from fedsim.learning.training import AdaptedSettings, AdapterTrainer
from fedsim.methods.base import Candidate, Contribution, Method, RoundResult, Turn, label_space
from fedsim.model.adapter import adapter_shapes, new_adapter, rank_mask
from fedsim.model.backbone import Backbone
from fedsim.tensors import Shapes, Tensors, prefixed, section, snapshot

AdaptedT = TypeVar("AdaptedT", bound=AdaptedSettings)

# Trained factors stay near 1. Ones this large would overflow the top at every other site.
_LARGEST_FACTOR = 1e4


class Expert(NamedTuple):
    """One site's adapter, its prototypes [c, d], and their places [c] in the label space."""

    adapter: Tensors
    prototypes: Tensor
    labels: Tensor


def experts_of(tensors: Tensors, sites: int) -> list[Expert]:
    parts = [section(f"site.{index}", tensors) for index in range(sites)]
    return [Expert(section("adapter", part), part["prototypes"], part["labels"]) for part in parts]


class AdaptedMethod(Method[AdaptedT]):
    def is_last(self, turn: Turn) -> bool:
        return turn.round == self.settings.train.rounds

    def send(self, turn: Turn, earlier: Sequence[Contribution], returned: Tensors) -> Tensors:
        settings = self.settings
        # Every site starts from the same draw, or averaging their factors would mean nothing.
        generator = torch.Generator().manual_seed(derive_seed(settings.seed, "adapter"))
        adapter = section("adapter", returned) or new_adapter(
            self.shape, settings.adapter, generator
        )
        epoch = settings.train.epochs_of(turn.round).start
        alpha = fusion_alpha(epoch, settings.train.epochs, settings.fusion)
        inherited = [section("adapter", part.tensors) for part in earlier]
        place = {label: index for index, label in enumerate(turn.classes)}
        labels = [place.get(label, -1) for part in earlier for label in part.classes]
        prototypes = [part.tensors["prototypes"] for part in earlier]
        return prefixed("adapter", fuse(adapter, inherited, alpha, settings.fusion)) | {
            "memory.prototypes": torch.cat([torch.empty(0, self.shape.width), *prototypes]),
            "memory.labels": torch.tensor(labels, dtype=torch.long),
        }

    def train(
        self,
        turn: Turn,
        backbone: Backbone,
        cases: Cases,
        validation: Cases,
        received: Tensors,
        state: Tensors,
    ) -> RoundResult:
        settings = self.settings
        memory = Memory(**section("memory", received))
        adapter = section("adapter", received)
        trainer = AdapterTrainer(backbone, settings, cases, adapter, memory, state)
        seed = derive_seed(settings.seed, turn.site, turn.stage, turn.round)
        generator = torch.Generator().manual_seed(seed)
        figures: dict[str, float] = {}
        for epoch in settings.train.epochs_of(turn.round):
            figures = trainer.train_epoch(epoch, generator) | trainer.keep_if_best(validation)
        if self.is_last(turn):
            reply = prefixed("adapter", trainer.best)
            reply["prototypes"] = trainer.prototypes_under(trainer.best)
        else:
            reply = prefixed("adapter", trainer.adapter)
        return RoundResult(snapshot(reply), figures, trainer.state())

    def reply_shapes(self, turn: Turn) -> Shapes:
        adapter = adapter_shapes(self.shape, self.settings.adapter)
        shapes = {f"adapter.{name}": shape for name, shape in adapter.items()}
        if self.is_last(turn):
            shapes["prototypes"] = (len(turn.classes), self.shape.width)
        return shapes

    def check_reply(self, reply: Tensors) -> None:
        adapter = section("adapter", reply)
        if not (adapter["A"].any() or adapter["B"].any()):
            raise ValueError("its adapter is all zeros")
        if any(tensor.abs().max() > _LARGEST_FACTOR for tensor in adapter.values()):
            raise ValueError("its adapter has blown up")
        if "prototypes" in reply:
            lengths = reply["prototypes"].norm(dim=1)
            if lengths.min() == 0 or lengths.max() > 1.001:
                raise ValueError("its prototypes are not means of unit vectors")

    def summarise(self, contribution: Contribution) -> dict[str, Any]:
        adapter = section("adapter", contribution.tensors)
        ranks = rank_mask(adapter["scores"], self.settings.adapter).sum(-1).long()
        return {
            "ranks": ranks.tolist(),
            "trainable_parameters": sum(tensor.numel() for tensor in adapter.values()),
            "active_parameters": int(ranks.sum()) * 2 * self.shape.width,
        }

    def assemble(self, contributions: Sequence[Contribution], grid: Sequence[Candidate]) -> Tensors:
        classes = label_space(contributions)
        tensors = {f"grid.{name}": torch.tensor([row[name] for row in grid]) for name in grid[0]}
        for index, part in enumerate(contributions):
            expert = prefixed("adapter", section("adapter", part.tensors)) | {
                "prototypes": part.tensors["prototypes"],
                "labels": torch.tensor([classes.index(label) for label in part.classes]),
            }
            tensors |= prefixed(f"site.{index}", expert)
        return tensors
