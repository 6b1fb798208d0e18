"""The readout of a run's task."""

from fedsim.tasks.classification.readout import ClassReadout
from fedsim.tasks.readout import Readout
from fedsim.tasks.segmentation.readout import MaskReadout


def readout_type(task: str) -> type[Readout]:
    return MaskReadout if task == "segmentation" else ClassReadout
