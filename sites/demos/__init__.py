"""Federations that fedsim makes for you."""

__all__ = ["catalogue"]
