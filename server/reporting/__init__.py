"""What is read from a stored run: its report, its export and its model card."""

__all__ = [
    "caveats",
    "export",
    "hospitals",
    "monitoring",
    "reports",
    "results",
    "scores",
    "wording",
]
