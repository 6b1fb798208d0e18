"""Altair charts. Users' names enter them only as data, never as fields or expressions."""

__all__ = ["curves", "diagnostics", "dots", "grids", "oversight", "risks", "training"]
