"""The server's side of methods in which each site trains an adapter of its own, under MKI."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, TypeVar

from fedsim.adapters.expert import ExpertSettings, new_expert
from fedsim.adapters.rank_masked import rank_mask
from fedsim.methods.base import Contribution, Inheritance, Turn, check_weights
from fedsim.methods.returning import averaged, into_own, own_part, summed
from fedsim.methods.trained import TrainedMethod
from fedsim.settings.sections import Idle, idle_if
from fedsim.tensors import Shapes, Tensors, prefixed, section, shapes_of
from fedsim.training.fusion import FusionSettings, fuse, fusion_alpha


class FusedSettings(ExpertSettings):
    """The settings of a method that gives each site a DK-DDIL adapter."""

    fusion: FusionSettings = FusionSettings()

    def idle_keys(self) -> Idle:
        reason = "alpha moves between rounds, and train.epochs makes only one"
        return idle_if(self.train.rounds == 1, reason, "fusion.schedule") | super().idle_keys()


FusedT = TypeVar("FusedT", bound=FusedSettings)


class FusedMethod(TrainedMethod[FusedT]):
    inherits: ClassVar[Inheritance] = "influence"
    adds_up = True

    def send(self, turn: Turn, earlier: Sequence[Contribution], returned: Tensors) -> Tensors:
        settings = self.settings
        inherited = [section("adapter", part.tensors) for part in earlier]
        adapter = section("adapter", returned)
        if own := own_part(turn, earlier):  # Fusion would pull it from what its sums describe.
            return prefixed("adapter", adapter or section("adapter", own.tensors))
        if not adapter:
            adapter = self._new_adapter()
            if settings.fusion.warm_start and inherited:
                adapter = inherited[-1]
        epoch = self.epochs_of(turn).start
        alpha = fusion_alpha(epoch, settings.train.epochs, settings.fusion)
        return prefixed("adapter", fuse(adapter, inherited, alpha, settings.fusion))

    def reply_shapes(self, turn: Turn) -> Shapes:
        return shapes_of(prefixed("adapter", self._new_adapter()))

    def check_reply(self, reply: Tensors) -> None:
        check_weights({name: reply[f"adapter.{name}"] for name in "AB"}, "adapter")
        check_weights(section("adapter", reply), "adapter")

    def absorb(self, earlier: Sequence[Contribution], new: Contribution) -> list[Contribution]:
        return into_own(earlier, new, self.combined)

    def combined(self, old: Contribution, new: Contribution) -> Contribution:
        """The sums of each batch were measured under the adapter of its day. To first order, their
        mean is what the mean of those adapters would have given."""
        both = summed(old, new)
        return replace(both, tensors=both.tensors | averaged(old, new, "adapter"))

    def summarise(self, contribution: Contribution) -> dict[str, Any]:
        adapter = section("adapter", contribution.tensors)
        ranks = rank_mask(adapter["scores"], self.settings.adapter).sum(-1).long()
        sizes = {name: tensor.numel() for name, tensor in adapter.items()}
        always_on = sum(size for name, size in sizes.items() if name not in ("A", "B", "scores"))
        return {
            "ranks": ranks.tolist(),
            "trainable_parameters": sum(sizes.values()),
            "active_parameters": int(ranks.sum()) * 2 * self.shape.width + always_on,
        }

    def _new_adapter(self) -> Tensors:
        # Every site starts from the same draw, or averaging their factors would mean nothing.
        return new_expert(self.shape, self.settings, self.generator("adapter"))
