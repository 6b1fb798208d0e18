"""Sums that add up across sites, and what is solved from them in closed form."""

__all__ = [
    "alignment",
    "bins",
    "discriminant",
    "drift",
    "effects",
    "familiarity",
    "moments",
    "prototypes",
    "sides",
]
