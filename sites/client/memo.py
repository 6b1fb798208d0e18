"""What a process need not work out twice, when it plays many sites that are sent the same.

All of it is found by its content and never changed, so no reply depends on what is kept. A user's
own method shares nothing: its file may change, and it may write to its tensors or keep state.
"""

import hashlib
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from fedsim import protocol
from fedsim.methods.own import own_method
from fedsim.methods.resolving import read_settings
from fedsim.settings.sections import Settings
from sites.cases.manifest import Manifest
from sites.cases.state import RunState
from sites.catalogue.spec import SiteSpec

if TYPE_CHECKING:  # They load torch, and a failure must leave without it.
    from fedsim.backbone import Backbone
    from fedsim.methods.base import Method, Model, Predictor
    from fedsim.tensors import Tensors

T = TypeVar("T")

_MANIFEST_BYTES = 2**23

_slots: dict[object, tuple[object, object] | None] = {}
_listings: dict[tuple[Path, bytes], "Listed"] = {}
_admitting = threading.Lock()


class _Packed(Protocol):
    stype: str
    data: bytes

    def numpy(self) -> NDArray[Any]: ...


class Received:
    """A request's tensors. Raises ValueError, TypeError or EOFError unless they are numbers."""

    def __init__(self, arrays: Mapping[str, _Packed]) -> None:
        self._arrays = {name: array.numpy() for name, array in arrays.items()}
        if any(a.dtype.kind not in "biuf" or np.isnan(a).any() for a in self._arrays.values()):
            raise ValueError("its tensors hold something other than numbers")

    def tensors(self, request: protocol.Request, settings: Settings) -> "Tensors":
        """A built-in method only reads a model that it scores. All others get copies."""
        scored = isinstance(request, protocol.Calibrate | protocol.Evaluate | protocol.Review)
        if scored and not own_method(settings.method):
            return self._shared
        return {name: tensor.clone() for name, tensor in self._shared.items()}

    @cached_property
    def _shared(self) -> "Tensors":
        import torch

        return {name: torch.from_numpy(array) for name, array in self._arrays.items()}


def received(arrays: Mapping[str, _Packed]) -> Received:
    content = [(name, array.stype, array.data) for name, array in arrays.items()]
    return _last("received", content, lambda: Received(arrays))


def settings_of(record: Mapping[str, Any]) -> Settings:
    if own_method(record.get("method")):
        return read_settings(record)
    return _last("settings", repr(record), lambda: read_settings(record))


def candidates(method: "Method[Any]") -> int:
    """How many it has."""
    key = type(method), method.settings, method.shape
    return _last("candidates", key, lambda: len(method.candidates()))


def predictor(method: "Method[Any]", backbone: "Backbone", model: "Model") -> "Predictor":
    """The last one on this backbone, if it was made of the very same tensors."""
    key = id(model.tensors), method.settings, method.shape, model.scope, model.site
    # The model is kept too, so that no other can get its id.
    return _last(backbone, key, lambda: (method.predictor(backbone, model), model))[0]


@dataclass(frozen=True)
class Listed:
    manifest: Manifest
    size: int = 0
    """Of its file, in bytes."""
    _told: dict[tuple[str, int], protocol.Holdings] = field(default_factory=dict)

    def holdings(self, spec: SiteSpec, settings: Settings) -> protocol.Holdings:
        key = spec.model_dump_json(exclude={"peers"}), settings.min_class_size
        if key not in self._told:
            self._told[key] = self.manifest.holdings(spec, settings)
        return self._told[key]


def listed(state: RunState) -> Listed | None:
    """The site's manifest, if it has a sound one. The file is read each time, and parsed once."""
    try:
        content = state.manifest_path.read_bytes()
    except FileNotFoundError:
        return None
    key = state.manifest_path, hashlib.sha256(content).digest()
    if (known := _listings.get(key)) is None and (manifest := state.manifest()):
        with _admitting:
            # The newest goes first: sites are asked in a circle, and the oldest is wanted next.
            while sum(each.size for each in _listings.values()) > _MANIFEST_BYTES:
                _listings.popitem()
            _listings[key] = known = Listed(manifest, len(content))
    return known


def forget() -> None:
    _slots.clear()
    _listings.clear()


def _last(slot: object, key: object, make: Callable[[], T]) -> T:
    """What `make` gave last time in this slot, if the key is still the same."""
    kept = _slots.get(slot)
    if kept is None or kept[0] != key:
        _slots[slot] = kept = None  # So that a card never holds two models.
        kept = key, make()
    _slots[slot] = key, kept[1]  # Comparing with the very same bytes takes no time.
    return cast(T, kept[1])
