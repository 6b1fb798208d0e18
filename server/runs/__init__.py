"""Start, resume and repeat runs, and let sites join or withdraw."""

__all__ = ["launch", "membership", "repeat"]
