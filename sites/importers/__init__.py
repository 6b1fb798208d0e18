"""`fedsim import`: a download in its native layout becomes a federation that points at it."""

__all__ = ["catalogue", "frames", "summary", "writing"]
