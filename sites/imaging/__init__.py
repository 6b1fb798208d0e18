"""Read an image file as a person would see it."""

from sites.imaging.opening import read_scan
from sites.imaging.scan import Scan

__all__ = ["Scan", "read_scan"]
