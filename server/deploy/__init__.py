"""The server on Flower's deployment runtime: set-up, the public port, and submitting runs."""

__all__ = ["attempt", "link", "runtime", "setup"]
