"""What a method or a backbone of your own builds on. docs/own-method.md shows one."""

from fedsim.backbone import Backbone, BlockDelta, Cases, Frozen
from fedsim.methods.base import (
    Contribution,
    Method,
    Model,
    Prediction,
    Returns,
    Turn,
    grid_tensors,
    label_space,
    newest,
    places_of,
)
from fedsim.protocol import BackboneShape
from fedsim.settings.sections import BackboneSettings, Section, Settings
from fedsim.training.loop import RoundResult

__all__ = [
    "Backbone",
    "BackboneSettings",
    "BackboneShape",
    "BlockDelta",
    "Cases",
    "Contribution",
    "Frozen",
    "Method",
    "Model",
    "Prediction",
    "Returns",
    "RoundResult",
    "Section",
    "Settings",
    "Turn",
    "grid_tensors",
    "label_space",
    "newest",
    "places_of",
]
