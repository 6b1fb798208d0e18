"""`fedsim check`: what a federation holds, and all that is wrong with it, before any training."""

__all__ = ["backbones", "federation", "page", "printing", "splits"]
