"""What a method of your own builds on. docs/own-method.md shows one."""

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
from fedsim.settings.sections import Section, Settings
from fedsim.training.loop import RoundResult

__all__ = [
    "Backbone",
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
