"""Blocks as files: HTML and CSV."""

__all__ = ["document", "formats"]
