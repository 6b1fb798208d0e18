"""Layers that steer the top of the backbone. They hold no training code."""
