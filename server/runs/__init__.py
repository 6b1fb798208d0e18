"""Start, resume and repeat runs, and make new ones of finished ones."""

__all__ = ["descent", "holders", "launch", "membership", "repeat"]
