"""Layers that steer the top of the backbone. They hold no training code."""

__all__ = ["expert", "modulation", "rank_masked"]
