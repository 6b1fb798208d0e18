"""What a process need not work out twice, when it plays many sites that are sent the same.

All of it is found by its content and never changed, so no reply depends on what is kept. A user's
own method shares nothing: its file may change, and it may write to its tensors or keep state.
"""

from collections.abc import Mapping
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
from flwr.app import Array, ArrayRecord

from fedsim import protocol
from fedsim.methods.own import own_method
from fedsim.methods.resolving import read_settings
from fedsim.settings.sections import Settings

if TYPE_CHECKING:  # They load torch, and a failure must leave without it.
    from fedsim.backbone import Backbone
    from fedsim.methods.base import Method, Model, Predictor
    from fedsim.tensors import Tensors

_Content = tuple[tuple[str, str, bytes], ...]

_settings: dict[str, Settings] = {}
_predictors: "dict[Backbone, tuple[Tensors, object, Predictor]]" = {}


class Received:
    """A request's tensors. Raises ValueError, TypeError or EOFError unless they are numbers."""

    def __init__(self, content: _Content) -> None:
        self._arrays = {name: Array("", (), stype, data).numpy() for name, stype, data in content}
        if any(a.dtype.kind not in "biuf" or np.isnan(a).any() for a in self._arrays.values()):
            raise ValueError("its tensors hold something other than numbers")

    def tensors(self, request: protocol.Request, settings: Settings) -> "Tensors":
        """A built-in method only reads a model that it scores. All others get copies."""
        scored = isinstance(request, protocol.Calibrate | protocol.Evaluate)
        if scored and not own_method(settings.method):
            return self._shared
        return {name: tensor.clone() for name, tensor in self._shared.items()}

    @cached_property
    def _shared(self) -> "Tensors":
        import torch

        return {name: torch.from_numpy(array) for name, array in self._arrays.items()}


_received = lru_cache(maxsize=1)(Received)


def received(arrays: ArrayRecord) -> Received:
    return _received(tuple((name, array.stype, array.data) for name, array in arrays.items()))


def settings_of(record: Mapping[str, Any]) -> Settings:
    if own_method(record.get("method")):
        return read_settings(record)
    if (settings := _settings.get(key := repr(record))) is None:
        _settings.clear()
        _settings[key] = settings = read_settings(record)
    return settings


def predictor(method: "Method[Any]", backbone: "Backbone", model: "Model") -> "Predictor":
    """The last one on this backbone, if it was made of the very same tensors."""
    key = method.settings, method.shape, model.scope, model.site
    last = _predictors.get(backbone)
    if not (last and last[0] is model.tensors and last[1] == key):
        _predictors.pop(backbone, None)  # So that a card never holds two models.
        del last
        _predictors[backbone] = last = model.tensors, key, method.predictor(backbone, model)
    return last[2]


def forget() -> None:
    _received.cache_clear()
    _settings.clear()
    _predictors.clear()
