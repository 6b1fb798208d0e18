"""From a scan to the tensors that a method sees."""

__all__ = ["dataset", "frozen", "head_start", "preprocessing"]
