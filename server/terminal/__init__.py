"""What the commands print. Results go to stdout; progress and errors go to stderr."""

__all__ = ["progress", "tables"]
