"""A hospital's privacy policy, the account of its budget, and its counts as they may leave."""

__all__ = ["account", "cohorts", "describing", "outlook", "policy", "summing", "tallying"]
