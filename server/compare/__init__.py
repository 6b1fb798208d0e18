"""`fedsim compare`, `reproduce` and `validate`: many runs, and what they say together."""

__all__ = ["comparison", "design", "reproduction", "results", "validation"]
