"""Decode a case's files by the run's rules, without judging what they show."""

from pathlib import Path

from fedsim.settings.sections import ImageSettings
from sites.catalogue.case import Case
from sites.imaging import Scan, read_scan
from sites.imaging.formats import detect_format
from sites.imaging.guard import reading
from sites.imaging.opening import read_series
from sites.imaging.pictures import read_picture
from sites.imaging.volumes import as_picture, is_flat


def open_case(root: Path, case: Case, settings: ImageSettings) -> Scan:
    use_window = settings.use_file_window and settings.window is None
    if case.parts:
        files = [root / part for part in case.parts]
        return read_series(files, volume=settings.volume, use_window=use_window)
    path = root / case.file
    if settings.version == 1 and (format := detect_format(path)) in ("PNG", "TIFF"):
        with reading(path):
            return read_picture(path, format, version=1)
    scan = read_scan(path, volume=settings.volume, use_window=use_window)
    return as_picture(scan) if settings.version > 1 and is_flat(scan) else scan
