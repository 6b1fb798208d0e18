"""Erase a patient from a site's cache, and mark what the model must learn again."""

__all__ = ["patients"]
