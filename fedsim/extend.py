"""What a method of your own builds on. docs/own-method.md shows one."""

from fedsim.config import Section, Settings
from fedsim.learning.cases import Cases
from fedsim.methods.base import (
    Contribution,
    Method,
    Model,
    Prediction,
    Returns,
    RoundResult,
    Turn,
    grid_tensors,
    label_space,
    places_of,
)
from fedsim.model.backbone import Backbone, BlockDelta, Frozen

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
    "places_of",
]
