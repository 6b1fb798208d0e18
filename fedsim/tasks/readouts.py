"""The readout of a run's task."""

from fedsim.heads.readout import Readout
from fedsim.protocol import BackboneShape
from fedsim.settings.sections import Settings
from fedsim.tasks.classification.readout import ClassReadout
from fedsim.tasks.segmentation.readout import MaskReadout


def readout_for(settings: Settings, shape: BackboneShape) -> Readout:
    return (MaskReadout if settings.task == "segmentation" else ClassReadout)(settings, shape)
