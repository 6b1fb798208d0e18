"""Layers that read the backbone: router, shared head and decoder. They hold no training code."""

__all__ = ["decoder", "router", "shared"]
