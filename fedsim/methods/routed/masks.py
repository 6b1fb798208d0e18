"""`routed` for segmentation: each site trains an adapter and a decoder of its own.

    p      = router(style of the image)
    tokens = top with h = W x + sum_d p_d * delta_d(x)                  one pass
    answer = sum_d p_d * softmax(decoder_d(tokens))

A decoder has no say on a structure that its site did not teach: see `mix_masks`.
There are no prototypes, so no contrastive loss and no shared head.
"""

from collections.abc import Sequence

from torch import Tensor

from fedsim.adapters.expert import expert_deltas, mixer
from fedsim.adapters.rank_masked import sparsity_loss
from fedsim.backbone import Backbone, Cases, Frozen
from fedsim.heads.decoder import DecoderSettings, decode, mix_masks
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
from fedsim.protocol import BackboneShape
from fedsim.statistics.moments import check_moments
from fedsim.tasks.segmentation.readout import MaskReadout, with_background
from fedsim.tensors import Shapes, Tensors, moved, numbered, prefixed, section, shapes_of
from fedsim.training.loop import Lesson, Objective, RoundResult, fit
from fedsim.training.optimiser import Batch
from fedsim.training.routing import solve_router


class RoutedMaskSettings(FusedSettings):
    router: RouterSettings = RouterSettings()
    decoder: DecoderSettings = DecoderSettings()


class RoutedMasks(FusedMethod[RoutedMaskSettings]):
    settings_type = RoutedMaskSettings

    def __init__(self, settings: RoutedMaskSettings, shape: BackboneShape) -> None:
        super().__init__(settings, shape)
        self._router = Router(settings.router, shape)
        self._readout = MaskReadout(settings, shape)

    @property
    def frozen_blocks(self) -> int | None:
        return None if self.settings.synthesiser.enabled else self._router.block

    def send(self, turn: Turn, earlier: Sequence[Contribution], returned: Tensors) -> Tensors:
        # A site that has not met a structure has learnt to overlook it, and that is hard to undo.
        # So a warm start takes the latest site that has met all of this one's.
        donors = [part for part in earlier if set(turn.classes) <= set(part.classes)][-1:]
        others = [part for part in earlier if not any(part is donor for donor in donors)]
        decoder = section("decoder", returned) or self._first_decoder(turn, donors)
        return super().send(turn, others + donors, returned) | prefixed("decoder", decoder)

    def teach(self, turn: Turn, lesson: Lesson) -> RoundResult:
        settings, backbone, trained = self.settings, lesson.backbone, lesson.start()
        loss, size = self._readout.loss(lesson.cases), settings.train.batch_size

        def logits(tensors: Tensors, frozen: Frozen) -> Tensor:
            deltas = expert_deltas(section("adapter", tensors), settings.adapter, frozen)
            return self._readout.logits(section("decoder", tensors), backbone, frozen, deltas)

        def losses(parameters: Tensors, batch: Batch[Frozen]) -> Tensors:
            task = loss(logits(parameters, batch.inputs), batch.targets)
            sparsity = sparsity_loss(parameters["adapter.scores"], settings.adapter)
            return {"loss": task + sparsity, "task": task, "sparsity": sparsity}

        def validation_loss(held: Cases) -> float:
            loss, batches = self._readout.loss(held), held.batches(size)
            total = sum(len(masks) * loss(logits(trained, each), masks) for each, masks in batches)
            return float(total) / len(held)

        result = fit(Objective(trained, losses, validation_loss), lesson)
        if self.is_last(turn):
            result.reply.update(prefixed("router", self._router.measure(lesson.cases, size)))
        return result

    def reply_shapes(self, turn: Turn) -> Shapes:
        decoder = shapes_of(prefixed("decoder", self._readout.new(turn.classes)))
        styles = self._router.reply_shapes("router") if self.is_last(turn) else {}
        return super().reply_shapes(turn) | decoder | styles

    def check_reply(self, reply: Tensors) -> None:
        super().check_reply(reply)
        check_weights(section("decoder", reply), "decoder")
        check_moments(reply, "router")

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
        return tensors

    def predictor(self, backbone: Backbone, model: Model) -> Predictor:
        tensors = moved(model.tensors, backbone.device)
        sites, router = numbered("site", tensors), section("router", tensors)
        mix = mixer([section("adapter", site) for site in sites], self.settings.adapter)
        channels = [site["channels"] for site in sites]
        # A model that was stored without `unknown` lets every decoder vote on every structure.
        unknown = [site.get("unknown", site["channels"][:0]) for site in sites]

        def predict(frozen: Frozen) -> Prediction:
            route = self._router.route(router, backbone, frozen)
            deltas, pixels = mix(frozen, route.sites), frozen.pixels
            trunk = backbone.patches(frozen.tokens)
            top = backbone.top_patches(frozen.tokens, deltas)

            def decoded(index: int, own: Tensor) -> Tensor:
                decoder = section("decoder", sites[index])
                inputs = trunk[own], top[own], pixels[own]
                return decode(decoder, decoder["rows"], *inputs, self.shape.grid).softmax(1)

            shape = (1 + len(model.scope.classes), *pixels.shape[2:])
            answer = mix_masks(decoded, route.sites, channels, unknown, shape)
            return Prediction(answer[None], route.sites, route.strangeness, deltas)

        return predict

    def _first_decoder(self, turn: Turn, donors: Sequence[Contribution]) -> Tensors:
        if not (self.settings.fusion.warm_start and donors):
            return self._readout.new(turn.classes)
        last = section("decoder", donors[0].tensors)
        places = places_of(turn.classes, donors[0].classes)
        return last | {"rows": last["rows"][with_background(places)]}
