"""The largest scan that is read. Sizes are checked from headers, before anything is decoded."""

from pathlib import Path

from fedsim.errors import InputError

MAX_PIXELS = 150_000_000
"""In one picture, frame or slice. A mammogram has up to about 30 million."""
MAX_FRAMES = 20_000
"""Frames or slices in one scan."""
MAX_VOXELS = 1_000_000_000
"""In one scan, each colour channel counted. As float32 they take 4 GB."""


def check_size(path: Path, rows: int, columns: int, frames: int = 1, channels: int = 1) -> None:
    if min(rows, columns, frames, channels) < 1:
        raise InputError(
            f"{path} is damaged: its header gives no size. Replace it, or leave it out."
        )
    for count, limit, unit in (
        (rows * columns, MAX_PIXELS, "pixels in a frame"),
        (frames, MAX_FRAMES, "frames or slices"),
        (rows * columns * frames * channels, MAX_VOXELS, "voxels"),
    ):
        if count > limit:
            raise InputError(
                f"{path} is too large: it has {count:,} {unit}, and the limit is {limit:,}. "
                "Crop or downsample it, or leave it out."
            )
