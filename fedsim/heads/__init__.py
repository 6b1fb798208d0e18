"""Layers that read the backbone: the router, the shared head and the decoder."""
