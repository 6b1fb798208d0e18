"""Every setting with its default, and the files and flags that people give them in."""

__all__ = ["files", "sections", "spelling"]
