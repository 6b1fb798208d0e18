"""A scan as the backbone reads it, while it waits for its batch."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from torch import Tensor

from fedsim.backbone import memory_errors
from fedsim.settings.sections import Settings
from fedsim.tasks import TASKS
from sites.cases.intensities import each_frame
from sites.features.preprocessing import preprocess
from sites.imaging import Scan


@dataclass(frozen=True, eq=False)
class Prepared:
    scan: Scan
    views: dict[int, Tensor]
    """The backbone's input for each frame that is judged, by its place from 0."""
    size: int
    """About how many bytes it and its answer hold."""

    @classmethod
    def of(cls, scan: Scan, settings: Settings, *, every_frame: bool, keep_pixels: bool) -> Self:
        """Unless `keep_pixels`, the scan keeps its shape and all that it says, and shows 0."""
        frames = each_frame(scan, settings.image) if every_frame else [(0, scan)]
        with memory_errors():
            views = {number: preprocess(frame, settings) for number, frame in frames}
        size = sum(view.nbytes for view in views.values())
        if TASKS[settings.task].has_masks:
            size += math.prod(scan.pixels.shape[:3])
        if keep_pixels:
            return cls(scan, views, size + scan.pixels.nbytes)
        nothing = np.broadcast_to(np.float32(0), scan.pixels.shape)
        return cls(replace(scan, pixels=nothing, padding=None), views, size)
