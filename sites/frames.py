"""Which frame stands for a cine loop."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from fedsim.config import ImageSettings
from sites.imaging import Scan


def one_frame(frames: NDArray[np.float32], settings: ImageSettings) -> NDArray[np.float32]:
    """One image stands for a cine loop."""
    if settings.frame == "mean":
        return np.asarray(frames.mean(0))
    return np.asarray(frames[_frame_index(len(frames), settings)])


def standing(scan: Scan, settings: ImageSettings) -> Scan:
    """The frames that `one_frame` draws on."""
    return scan if settings.frame == "mean" else frame_of(scan, _frame_index(scan.frames, settings))


def frame_of(scan: Scan, index: int) -> Scan:
    """Without a copy. A volume is its own one frame."""
    if scan.frames == 1:
        return scan
    cut = slice(index, index + 1)
    padding = None if scan.padding is None else scan.padding[cut]
    return replace(scan, pixels=scan.pixels[cut], padding=padding)


def _frame_index(frames: int, settings: ImageSettings) -> int:
    return {"first": 0, "last": frames - 1}.get(settings.frame, frames // 2)
