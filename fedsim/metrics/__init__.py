"""Scores, computed from counts that sites can send. What is undefined is None."""

__all__ = [
    "changes",
    "comparison",
    "continual",
    "intervals",
    "ranking",
    "reliability",
    "screening",
    "shares",
    "subgroups",
]
