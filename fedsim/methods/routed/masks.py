"""`routed` for segmentation: each site trains an adapter and a decoder of its own.

    p      = router(style of the image)
    tokens = top with h = W x + sum_d p_d * delta_d(x)                  one pass
    answer = sum_d p_d * softmax(decoder_d(tokens))

A decoder has no say on a structure that its site did not teach: see `mix_masks`.
There are no prototypes, so no contrastive loss and no shared head.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import cast

import torch
from pydantic import Field
from torch import Tensor

from fedsim.adapters.expert import expert_deltas, mixer
from fedsim.adapters.rank_masked import sparsity_loss
from fedsim.backbone import Backbone, BlockDelta, Cases, Frozen, upload
from fedsim.heads.decoder import DecoderSettings, decode, dropped, mix_masks
from fedsim.heads.router import Router, RouterSettings
from fedsim.methods.base import (
    Candidate,
    Contribution,
    Model,
    Prediction,
    Predictor,
    Turn,
    check_weights,
    label_space,
    moments_by_site,
    places_of,
)
from fedsim.methods.dk_ddil.fused import FusedMethod, FusedSettings
from fedsim.methods.returning import averaged, by_site, into_alike, own_part, owners_of, summed
from fedsim.protocol import BackboneShape
from fedsim.settings.sections import TrainSettings
from fedsim.statistics.moments import check_moments
from fedsim.tasks.segmentation.readout import MaskReadout, with_background
from fedsim.tensors import Shapes, Tensors, moved, numbered, prefixed, section, shapes_of
from fedsim.training.loop import Lesson, Objective, RoundResult, Span, fit
from fedsim.training.optimiser import Batch
from fedsim.training.routing import solve_router

# An epoch with fewer cases than this has too few steps for a decoder.
_ENOUGH_CASES = 1400
_KEPT_BYTES = 2**30
_SHARES = [(0.0, 0.0), (0.0, 0.6), (1.0, 0.0)]


class MaskTraining(TrainSettings):
    epochs: int = Field(4, ge=1)
    repeats: int = Field(1, ge=1)
    """How often a site may go over its cases in one epoch. The adapter learns the first time."""
    dropout: float = Field(0.0, ge=0, lt=1)
    """Of the tokens that the decoder reads."""


class RoutedMaskSettings(FusedSettings):
    train: MaskTraining = MaskTraining()
    router: RouterSettings = RouterSettings()
    decoder: DecoderSettings = DecoderSettings()


class _Tops:
    """The top's tokens for training cases, computed in the first of each epoch's `repeats` passes.

    The way through the top and back costs several times what the decoder does, and it is the
    decoder that needs the steps. So the other passes read the same tokens, if they all fit.
    """

    def __init__(self, backbone: Backbone, repeats: int, cases: int) -> None:
        self._backbone, self._repeats, self._cases, self._passes = backbone, repeats, cases, 0
        self._kept: Tensor | None = None

    @property
    def is_fresh(self) -> bool:
        """Whether the adapter learns in this pass."""
        return self._passes % self._repeats == 0

    def of(self, numbers: Tensor, frozen: Frozen, deltas: Sequence[BlockDelta]) -> Tensor:
        """[n, patches, d] for the cases with these numbers."""
        if self._kept is not None and not self.is_fresh:
            return self._kept[numbers]
        with torch.set_grad_enabled(self.is_fresh):
            top = self._backbone.top_patches(frozen.tokens, deltas)
        if self._repeats > 1 and self._cases * top[0].nbytes <= _KEPT_BYTES:
            if self._kept is None:
                self._kept = top.new_empty(self._cases, *top.shape[1:])
            self._kept[numbers] = top.detach()
        return top

    def end_pass(self) -> None:
        self._passes += 1


def _numbered(cases: Cases) -> Cases:
    """A case's target is its number followed by its flat mask, so both reach the device at once."""
    masks = cast("Callable[[list[int]], Tensor]", cases.masks)

    def targets(numbers: list[int]) -> Tensor:
        flat = masks(numbers).flatten(1)
        return torch.cat([upload(torch.tensor(numbers), flat.device)[:, None], flat], dim=1)

    return replace(cases, masks=targets)


class RoutedMasks(FusedMethod[RoutedMaskSettings]):
    settings_type = RoutedMaskSettings

    def __init__(self, settings: RoutedMaskSettings, shape: BackboneShape) -> None:
        super().__init__(settings, shape)
        self._router = Router(settings.router, shape)
        self._readout = MaskReadout(settings, shape)

    @property
    def frozen_blocks(self) -> int | None:
        return None if self.settings.synthesiser.enabled else self._router.block

    def passes(self, turn: Turn) -> Sequence[Span]:
        times = self._repeats(turn)
        return [
            (start + (end - start) * done / times, start + (end - start) * (done + 1) / times)
            for start, end in super().passes(turn)
            for done in range(times)
        ]

    def send(self, turn: Turn, earlier: Sequence[Contribution], returned: Tensors) -> Tensors:
        # A site that has not met a structure has learnt to overlook it, and that is hard to undo.
        # So a warm start takes the latest site that has met all of this one's.
        donors = [part for part in earlier if set(turn.classes) <= set(part.classes)][-1:]
        if (own := own_part(turn, earlier)) and own.classes == turn.classes:
            decoder = section("decoder", returned or own.tensors)
            return super().send(turn, earlier, returned) | prefixed("decoder", decoder)
        others = [part for part in earlier if not any(part is donor for donor in donors)]
        decoder = section("decoder", returned) or self._first_decoder(turn, donors)
        return super().send(turn, others + donors, returned) | prefixed("decoder", decoder)

    def teach(self, turn: Turn, lesson: Lesson) -> RoundResult:
        settings, backbone, cases = self.settings, lesson.backbone, lesson.cases
        loss, tops = self._readout.loss(cases), _Tops(backbone, self._repeats(turn), len(cases))
        share = settings.train.dropout
        dropout = partial(dropped, share=share, generator=lesson.generator) if share else None

        def losses(parameters: Tensors, batch: Batch[Frozen]) -> Tensors:
            frozen, numbers, masks = batch.inputs, batch.targets[:, 0], batch.targets[:, 1:]
            deltas = expert_deltas(section("adapter", parameters), settings.adapter, frozen)
            trunk, top = backbone.patches(frozen.tokens), tops.of(numbers, frozen, deltas)
            decoder = section("decoder", parameters)
            logits = decode(decoder, trunk, top, frozen.pixels, self.shape.grid, dropout)
            task = loss(logits, masks.unflatten(1, logits.shape[2:]))
            sparsity = sparsity_loss(parameters["adapter.scores"], settings.adapter)
            sparsity = sparsity if tops.is_fresh else sparsity.detach()
            return {"loss": task + sparsity, "task": task, "sparsity": sparsity}

        # The last checkpoint is kept: a few false outlines sway the loss on validation cases,
        # and the gate is there to remove those.
        objective = Objective(lesson.start(), losses, after_pass=tops.end_pass)
        result = fit(objective, replace(lesson, cases=_numbered(cases)))
        if self.is_last(turn):
            styles = self._router.measure(cases, settings.train.batch_size)
            result.reply.update(prefixed("router", styles))
        return result

    def summed_features(
        self, backbone: Backbone, sent: Tensors, model: Tensors, frozen: Frozen
    ) -> Tensors:
        return {"router": self._router.style(frozen)}

    def reply_shapes(self, turn: Turn) -> Shapes:
        decoder = shapes_of(prefixed("decoder", self._readout.new(turn.classes)))
        styles = self._router.reply_shapes("router") if self.is_last(turn) else {}
        return super().reply_shapes(turn) | decoder | styles

    def check_reply(self, reply: Tensors) -> None:
        super().check_reply(reply)
        check_weights(section("decoder", reply), "decoder")
        check_moments(reply, "router")

    def absorb(self, earlier: Sequence[Contribution], new: Contribution) -> list[Contribution]:
        return into_alike(earlier, new, self.combined)

    def combined(self, old: Contribution, new: Contribution) -> Contribution:
        """A batch teaches every structure of its site, so the new decoder knows them all."""
        alike = old.classes == new.classes
        weights = averaged(old, new, "adapter", "decoder") if alike else {}
        both = summed(old, new)
        counts = [both.counts[both.classes.index(name)] for name in new.classes]
        return replace(both, classes=new.classes, counts=counts, tensors=both.tensors | weights)

    def candidates(self) -> list[Candidate]:
        """The weight that the router hands to the latest site, and to all alike."""
        shares = [(0.0, 0.0)] if self.told_site or self.pools else _SHARES
        return [{"latest": latest, "everyone": everyone} for latest, everyone in shares]

    def assemble(self, contributions: Sequence[Contribution], grid: Sequence[Candidate]) -> Tensors:
        styles, groups = moments_by_site(contributions, "router"), [c.group for c in contributions]
        tensors = prefixed("router", solve_router(self._router, styles, groups, self.settings.seed))
        classes = label_space(contributions)
        for index, part in enumerate(contributions):
            own = {k: v for k, v in part.tensors.items() if not k.startswith("router.")}
            own["channels"] = with_background(places_of(part.classes, classes))
            if unknown := [name for name in classes if name not in part.classes]:
                own["unknown"] = 1 + places_of(unknown, classes)
            tensors |= prefixed(f"site.{index}", own)
        last = len({part.site for part in contributions}) - 1  # The last to join.
        latest = torch.eye(len(contributions))[last]
        shares = [row["latest"] * latest + row["everyone"] / len(latest) for row in grid]
        return tensors | owners_of(contributions) | {"shared": torch.stack(shares)}

    def predictor(self, backbone: Backbone, model: Model) -> Predictor:
        tensors = moved(model.tensors, backbone.device)
        sites, router = numbered("site", tensors), section("router", tensors)
        mix = mixer([section("adapter", site) for site in sites], self.settings.adapter)
        channels = [site["channels"] for site in sites]
        # A model that was stored without `unknown` lets every decoder vote on every structure.
        unknown = [site.get("unknown", site["channels"][:0]) for site in sites]
        # And one without `shared` leaves all to the router.
        shared = tensors.get("shared", torch.zeros(1, len(sites), device=backbone.device))

        def answered(frozen: Frozen, weights: Tensor, deltas: Sequence[BlockDelta]) -> Tensor:
            trunk, pixels = backbone.patches(frozen.tokens), frozen.pixels
            top = backbone.top_patches(frozen.tokens, deltas)

            def decoded(index: int, own: Tensor) -> Tensor:
                decoder = section("decoder", sites[index])
                return decode(decoder, trunk[own], top[own], pixels[own], self.shape.grid).softmax(
                    1
                )

            shape = (1 + len(model.scope.classes), *pixels.shape[2:])
            return mix_masks(decoded, weights, channels, unknown, shape)

        def predict(frozen: Frozen) -> Prediction:
            route = self._router.route(router, backbone, frozen)
            each = [(1 - row.sum()) * route.sites + row for row in shared]
            each = each if sites[1:] else each[:1]
            deltas = [mix(frozen, weights) for weights in each]
            answers = torch.stack(
                [answered(frozen, *own) for own in zip(each, deltas, strict=True)]
            )
            answers = answers.expand(len(shared), *answers.shape[1:])
            weights = by_site(route.sites, tensors, len(model.scope.sites))
            return Prediction(answers, weights, route.strangeness, deltas[0])

        return predict

    def _repeats(self, turn: Turn) -> int:
        # Pooled cases get as many passes as they would at the sites.
        cases = turn.cases / (len(turn.scope.sites) if self.pools else 1)
        return min(max(round(_ENOUGH_CASES / cases), 1), self.settings.train.repeats)

    def _first_decoder(self, turn: Turn, donors: Sequence[Contribution]) -> Tensors:
        if not (self.settings.fusion.warm_start and donors):
            return self._readout.new(turn.classes)
        last = section("decoder", donors[0].tensors)
        places = places_of(turn.classes, donors[0].classes)
        return last | {"rows": last["rows"][with_background(places)]}
