"""The ceiling, which breaks the rules: `routed` at one virtual site that holds all training data.

It takes over whatever `routed` does at a single site. Fusion and routing have nothing to act on.
"""

from fedsim.backbone.vit import Backbone
from fedsim.methods.base import Model, Predictor
from fedsim.methods.routed.classes import Routed
from fedsim.methods.routed.masks import RoutedMasks
from fedsim.settings.sections import Idle, Settings

# `router.block` still says which images are unfamiliar.
_IDLE = dict.fromkeys(
    ("fusion.*", "router.kind", "router.by", "router.shrinkage", "contrast.negative_cross"),
    "the method 'pooled' trains as one site",
)


class Pooled(Routed):
    sequential, joint, pools = False, True, True

    @classmethod
    def idle_settings(cls, settings: Settings) -> Idle:
        return _IDLE

    def predictor(self, backbone: Backbone, model: Model) -> Predictor:
        return _unrouted(super().predictor(backbone, model))


class PooledMasks(RoutedMasks):
    sequential, joint, pools = False, True, True

    @classmethod
    def idle_settings(cls, settings: Settings) -> Idle:
        return _IDLE

    def predictor(self, backbone: Backbone, model: Model) -> Predictor:
        return _unrouted(super().predictor(backbone, model))


def _unrouted(predict: Predictor) -> Predictor:
    return lambda frozen: predict(frozen)._replace(site_weights=None)
