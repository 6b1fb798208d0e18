"""Blocks as files: HTML and CSV."""
