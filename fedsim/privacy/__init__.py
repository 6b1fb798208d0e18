"""Differential privacy for each patient, counts that show no small group, and secure sums."""

__all__ = [
    "accountant",
    "curator",
    "guarantee",
    "masking",
    "membership",
    "patients",
    "rounding",
    "separation",
]
