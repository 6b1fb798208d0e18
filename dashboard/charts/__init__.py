"""Altair charts. Users' names enter them only as data, never as fields or expressions."""
