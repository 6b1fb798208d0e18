"""Read an image file as a person would see it."""

from os import PathLike
from pathlib import Path

from sites.imaging.guard import reading
from sites.imaging.scan import Scan
from sites.imaging.series import read_folder
from sites.imaging.single import read_file

__all__ = ["Scan", "read_scan"]


def read_scan(
    path: str | PathLike[str],
    *,
    series: str | None = None,
    volume: int | None = None,
    use_window: bool = True,
) -> Scan:
    """Read a PNG, JPEG, TIFF, BMP, DICOM or NIfTI file, or the folder of a DICOM series.

    `series` picks one series in a folder by its UID, its number or part of its description.
    `volume` picks one volume of 4D data, from 0; data with only one ignores it.
    `use_window=False` leaves out a DICOM window or VOI LUT, but not rescaling or inversion.

    A file that cannot be read raises `fedsim.errors.InputError` with the cause and the fix.
    Too little memory raises a `MemoryError` that is also a `fedsim.errors.RunError`.
    Several threads may read at once.
    """
    path = Path(path)
    with reading(path):
        if path.is_dir():
            return read_folder(path, series, volume, use_window)
        return read_file(path, volume, use_window)
