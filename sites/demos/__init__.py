"""Federations that fedsim makes for you."""
