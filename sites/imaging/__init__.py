"""Read an image file as a person would see it."""

from os import PathLike
from pathlib import Path

from fedsim.errors import InputError
from sites.imaging.pictures import read_picture
from sites.imaging.scan import Scan

__all__ = ["Scan", "read_scan"]


def read_scan(path: str | PathLike[str]) -> Scan:
    """Read a PNG or JPEG file, or raise `fedsim.errors.InputError` with the cause and the fix."""
    path = Path(path)
    if not path.is_file():
        raise InputError(f"{path} does not exist. Restore the file, or correct its name.")
    return read_picture(path)
