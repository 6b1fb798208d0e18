"""`fedsim compare` and `fedsim validate`: many runs, and what they say together."""

__all__ = ["comparison", "design", "results", "validation"]
