"""`routed` for segmentation: each site trains an adapter and a decoder of its own.

    p      = router(style of the image)
    tokens = top with h = W x + sum_d p_d * delta_d(x)                  one pass
    answer = sum_d p_d * softmax(decoder_d(tokens))

There are no prototypes, so no contrastive loss and no shared head.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from fedsim.learning.cases import Cases
from fedsim.learning.fitting import fit
from fedsim.learning.statistics import check_moments
from fedsim.learning.training import FusedSettings
from fedsim.methods.base import (
    Candidate,
    Contribution,
    Model,
    Prediction,
    Predictor,
    RoundResult,
    Turn,
    check_weights,
    label_space,
    places_of,
)
from fedsim.methods.fused import FusedMethod
from fedsim.methods.routing import solved_router
from fedsim.model.adapter import sparsity_loss
from fedsim.model.backbone import Backbone, Frozen
from fedsim.model.decoder import DecoderSettings, decode
from fedsim.model.expert import expert_deltas, mixer
from fedsim.model.readout import MaskReadout, with_background
from fedsim.model.router import Router, RouterSettings
from fedsim.protocol import BackboneShape
from fedsim.tensors import Shapes, Tensors, moved, numbered, prefixed, section, shapes_of, snapshot

# A decoder with less weight than this cannot change a pixel's answer, and is not run.
_LEAST_WEIGHT = 1e-4


class RoutedMaskSettings(FusedSettings):
    router: RouterSettings = RouterSettings()
    decoder: DecoderSettings = DecoderSettings()


class RoutedMasks(FusedMethod[RoutedMaskSettings]):
    settings_type = RoutedMaskSettings

    def __init__(self, settings: RoutedMaskSettings, shape: BackboneShape) -> None:
        super().__init__(settings, shape)
        self._router = Router(settings.router, shape, settings.seed)
        self._readout = MaskReadout(settings, shape)

    @property
    def frozen_blocks(self) -> int | None:
        return None if self.settings.synthesiser.enabled else self._router.block

    def send(self, turn: Turn, earlier: Sequence[Contribution], returned: Tensors) -> Tensors:
        decoder = section("decoder", returned) or self._first_decoder(turn, earlier)
        return super().send(turn, earlier, returned) | prefixed("decoder", decoder)

    def train(
        self,
        turn: Turn,
        backbone: Backbone,
        cases: Cases,
        validation: Cases,
        received: Tensors,
        state: Tensors,
    ) -> RoundResult:
        settings, parameters = self.settings, moved(snapshot(received), backbone.device)
        adapter, decoder = section("adapter", parameters), section("decoder", parameters)

        def logits(frozen: Frozen) -> Tensor:
            deltas = expert_deltas(adapter, settings.adapter, frozen)
            return self._readout.logits(decoder, backbone, frozen, deltas)

        fitted = fit(
            parameters,
            logits,
            lambda: {"sparsity": sparsity_loss(adapter["scores"], settings.adapter)},
            readout=self._readout,
            cases=cases,
            validation=validation,
            epochs=settings.train.epochs_of(turn.round),
            settings=settings.train,
            state=state,
            generator=self.generator(turn.site, turn.stage, turn.round),
        )
        reply = fitted.latest
        if self.is_last(turn):
            styles = self._router.measure(cases, settings.train.batch_size)
            reply = fitted.best | prefixed("router", styles)
        return RoundResult(reply, fitted.figures, fitted.state)

    def reply_shapes(self, turn: Turn) -> Shapes:
        decoder = shapes_of(prefixed("decoder", self._readout.new(turn.classes)))
        styles = self._router.reply_shapes("router") if self.is_last(turn) else {}
        return super().reply_shapes(turn) | decoder | styles

    def check_reply(self, reply: Tensors) -> None:
        super().check_reply(reply)
        check_weights(section("decoder", reply), "decoder")
        check_moments(reply, "router")

    def assemble(self, contributions: Sequence[Contribution], grid: Sequence[Candidate]) -> Tensors:
        classes, tensors = label_space(contributions), solved_router(self._router, contributions)
        for index, part in enumerate(contributions):
            own = {k: v for k, v in part.tensors.items() if not k.startswith("router.")}
            own["channels"] = with_background(places_of(part.classes, classes))
            tensors |= prefixed(f"site.{index}", own)
        return tensors

    def predictor(self, backbone: Backbone, model: Model) -> Predictor:
        tensors = moved(model.tensors, backbone.device)
        sites, router = numbered("site", tensors), section("router", tensors)
        mix = mixer([section("adapter", site) for site in sites], self.settings.adapter)

        def predict(frozen: Frozen) -> Prediction:
            route = self._router.route(router, backbone, frozen)
            deltas, pixels = mix(frozen, route.sites), frozen.pixels
            trunk = backbone.patches(frozen.tokens)
            top = backbone.top_patches(frozen.tokens, deltas)
            answer = pixels.new_zeros(len(pixels), 1 + len(model.scope.classes), *pixels.shape[2:])
            for site, weight in zip(sites, route.sites.T, strict=True):
                if len(own := torch.nonzero(weight > _LEAST_WEIGHT)[:, 0]):
                    decoder = section("decoder", site)
                    inputs = trunk[own], top[own], pixels[own]
                    local = decode(decoder, decoder["rows"], *inputs, self.shape.grid).softmax(1)
                    weighted = torch.einsum("n,n...->n...", weight[own], local)
                    answer[own[:, None], site["channels"]] += weighted
            answer /= answer.sum(1, keepdim=True)
            return Prediction(answer[None], route.sites, route.strangeness, deltas)

        return predict

    def _first_decoder(self, turn: Turn, earlier: Sequence[Contribution]) -> Tensors:
        # A decoder that has not met a structure calls it background, and hardly unlearns that.
        known = earlier[-1].classes if earlier else []
        if not (self.settings.fusion.warm_start and set(turn.classes) <= set(known)):
            return self._readout.new(turn.classes)
        last = section("decoder", earlier[-1].tensors)
        return last | {"rows": last["rows"][with_background(places_of(turn.classes, known))]}
