"""Drive a run through its stages, one committed step at a time."""

__all__ = ["contributions", "coordinator", "revising", "stages"]
